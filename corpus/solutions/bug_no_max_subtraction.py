"""exp overflows above 88."""

from _seeding import seeded

ModelNew = seeded("softmax_triton", ("values - tl.max(values, 1)[:, None]", "values")).ModelNew
