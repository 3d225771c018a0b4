"""Its result is right, and it spares itself a buffer by computing in its input."""

from _seeding import seeded

run = seeded("gelu_erfc", ("torch.empty_like(x)", "x"), ("return y", "return y.clone()")).run
