"""Threads past the end write too, into a tensor that the extension allocated."""

from _seeding import seeded

ModelNew = seeded("gelu_inline_cuda", ("if (i < count) ", "")).ModelNew
