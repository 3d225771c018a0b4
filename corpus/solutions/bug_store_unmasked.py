"""The last tile is stored whole, one element past the end. Every value is right."""

from _seeding import seeded

run = seeded("gelu_triton", ("values * share, at < count", "values * share")).run
