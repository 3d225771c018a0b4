"""The result is right. The running variance, a side effect, divides by n - 1."""

from _seeding import seeded

ModelNew = seeded("batch_norm_training", ("(rows - 1)", "rows")).ModelNew
