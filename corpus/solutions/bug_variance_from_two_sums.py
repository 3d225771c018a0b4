"""The two cancel when the mean is large beside the spread."""

from _seeding import seeded

ModelNew = seeded(
    "layer_norm_triton",
    ("tl.sum(centred * centred, 1)[:, None] / columns", "tl.sum(values * values, 1)[:, None] / columns - mean * mean"),
).ModelNew
