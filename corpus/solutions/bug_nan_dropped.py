"""fmaxf returns the other operand."""

from _seeding import seeded

run = seeded("max_pool_clamped", ("value > best || value != value ? value : best", "fmaxf(best, value)")).run
