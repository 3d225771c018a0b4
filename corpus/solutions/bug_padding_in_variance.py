"""Lanes past the end of a row hold minus the mean, and join the variance."""

from _seeding import seeded

ModelNew = seeded("layer_norm_triton", ("tl.where(inside, values - mean, 0.0)", "values - mean")).ModelNew
