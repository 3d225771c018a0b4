"""tl.dot uses TF32 unless it is told not to, whatever PyTorch's flags say."""

from _seeding import seeded

ModelNew = seeded("linear_triton", (', input_precision="ieee"', "")).ModelNew
