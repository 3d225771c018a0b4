"""Right for every input that is not negative."""

from _seeding import seeded

run = seeded("floor_divide_triton", (" - (values % 7 < 0).to(tl.int32)", "")).run
