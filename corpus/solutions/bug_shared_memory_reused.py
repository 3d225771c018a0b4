"""The sums overwrite the maximum with no barrier between. Every warp has nearly always read it by then."""

from _seeding import seeded

run = seeded("softmax_nvrtc", ("reduce(total, totals, true)", "reduce(total, tops, true)")).run
