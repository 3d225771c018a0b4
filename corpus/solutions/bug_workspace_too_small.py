"""The last partial sum lies past the end of the workspace, and is read back from there."""

from _seeding import seeded

run = seeded("row_sum_two_stages", ("len(x) * 50", "len(x) * 50 - 1")).run
