"""A layer norm divides by n."""

from _seeding import seeded

ModelNew = seeded(
    "layer_norm_triton", ("centred, 1)[:, None] / columns", "centred, 1)[:, None] / (columns - 1)")
).ModelNew
