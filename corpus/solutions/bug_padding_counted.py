"""Windows at the edges are divided by nine too."""

from _seeding import seeded

run = seeded("average_pool_counted", ("(1 / cells)", "(1.0f / 9)")).run
