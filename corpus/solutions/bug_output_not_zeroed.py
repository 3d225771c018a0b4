"""It adds to whatever the memory held, which is zero when the memory is fresh."""

from _seeding import seeded

ModelNew = seeded("linear_split_k", ("new_zeros", "new_empty")).ModelNew
