"""The first warp reads shared memory that the others may not have written yet."""

from _seeding import seeded

run = seeded("softmax_nvrtc", ("__syncthreads();  // every warp has stored", "")).run
