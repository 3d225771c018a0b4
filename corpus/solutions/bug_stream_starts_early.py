"""Its stream does not wait for the input to be written."""

from _seeding import seeded

ModelNew = seeded("iterated_side_stream", ("self.side.wait_stream(caller)", "")).ModelNew
