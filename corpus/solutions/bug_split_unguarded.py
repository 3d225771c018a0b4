"""The small columns of a row underflow, though large weights may make up for them."""

from _seeding import seeded

ModelNew = seeded(
    "linear_split_float16", ("not (fits(a) and fits(b))", "not (a.isfinite().all() and b.isfinite().all())")
).ModelNew
