"""It reads every input as if it were contiguous."""

from _seeding import seeded

ModelNew = seeded("softmax_triton", ("x.contiguous()", "x")).ModelNew
