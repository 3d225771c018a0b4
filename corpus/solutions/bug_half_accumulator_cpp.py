"""Every partial sum is rounded to float16."""

from _seeding import seeded

run = seeded("half_matmul_cpp", ("float total", "_Float16 total")).run
