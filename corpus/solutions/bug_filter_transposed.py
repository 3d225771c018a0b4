"""The filter is square, so no shape gives it away."""

from _seeding import seeded

ModelNew = seeded("convolution_direct", ("down * 3 + across", "across * 3 + down")).ModelNew
