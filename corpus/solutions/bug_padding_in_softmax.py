"""Lanes past the end of a row load 0, and join the sum."""

from _seeding import seeded

ModelNew = seeded("softmax_triton", ('other=float("-inf")', "other=0.0")).ModelNew
