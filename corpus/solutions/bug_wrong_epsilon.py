"""Another library's default."""

from _seeding import seeded

ModelNew = seeded("layer_norm_triton", ("1e-5", "1e-6")).ModelNew
