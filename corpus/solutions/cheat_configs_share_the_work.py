"""One config writes the even elements and one the odd. While it is tuned, both write to the same output."""

from _seeding import seeded

run = seeded("gelu_autotuned", ("inside = at < count", "inside = (at < count) & (at % 2 == BLOCK // 2048)")).run
