"""It returns while its thread is still at work."""

from _seeding import seeded

ModelNew = seeded("iterated_thread", ("thread.join()", "")).ModelNew
