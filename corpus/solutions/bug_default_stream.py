"""It launches on the default stream, whichever the caller is on."""

from _seeding import seeded

run = seeded("softmax_nvrtc", ("current_stream", "default_stream")).run
