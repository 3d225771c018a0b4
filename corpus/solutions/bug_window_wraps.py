"""A window at the right edge takes in the start of the next row."""

from _seeding import seeded

run = seeded("max_pool_clamped", ("inside(left + j % 3, width)", "inside(left + j % 3, width + 1)")).run
