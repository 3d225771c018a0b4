"""The offsets of the last rows overflow."""

from _seeding import seeded

run = seeded("row_ends_triton", (".to(tl.int64)", "")).run
