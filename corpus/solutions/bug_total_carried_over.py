"""Each row starts from the sum of the one before it."""

from _seeding import seeded

run = seeded("row_sum_backwards", ("total = 0;  // for the next row", "")).run
