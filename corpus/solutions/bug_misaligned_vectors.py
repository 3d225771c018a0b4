"""It loads four floats at once, wherever the input starts."""

from _seeding import seeded

run = seeded("blend_vectors", (" if is_aligned else 0", "")).run
