"""Right for every window that holds a positive value."""

from _seeding import seeded

run = seeded("max_pool_clamped", ("best = -INFINITY", "best = 0")).run
