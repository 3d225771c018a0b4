"""The tensor cores sum in float16."""

from _seeding import seeded

run = seeded("half_matmul_triton", ("tl.float32", "tl.float16")).run
