"""A grid's second dimension ends at 65,535."""

from _seeding import seeded

run = seeded("softmax_nvrtc", ("blockIdx.x", "blockIdx.y"), ("(rows, 1, 1)", "(1, rows, 1)")).run
