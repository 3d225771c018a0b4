"""No program is started for the last, partial tile."""

from _seeding import seeded

run = seeded("gelu_triton", ("triton.cdiv(x.numel(), 1024)", "x.numel() // 1024")).run
