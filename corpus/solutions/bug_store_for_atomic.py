"""The slices of the sum overwrite each other."""

from _seeding import seeded

ModelNew = seeded("linear_split_k", ("tl.atomic_add", "tl.store")).ModelNew
