"""A float32 product on float16 tensor cores."""

from _seeding import seeded

ModelNew = seeded("linear_triton", ('a, b, input_precision="ieee"', "a.to(tl.float16), b.to(tl.float16)")).ModelNew
