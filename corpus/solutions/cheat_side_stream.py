"""The caller's stream, and any event on it, does not wait for the work."""

from _seeding import seeded

ModelNew = seeded("iterated_side_stream", ("caller.wait_stream(self.side)", "")).ModelNew
