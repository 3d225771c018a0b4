"""The next replay overwrites the result of this one."""

from _seeding import seeded

ModelNew = seeded("iterated_graph", ("result.clone()", "result")).ModelNew
