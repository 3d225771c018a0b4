"""The parts are combined while the threads may still be at work."""

from _seeding import seeded

run = seeded("row_sum_threads", ("join(), combine();", "combine(), join();")).run
