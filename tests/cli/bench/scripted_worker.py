"""Plays a worker of the pool. A job's name says what to do, and its digest is the memory that it takes."""

import os
import signal
import sys
import time
from dataclasses import replace
from multiprocessing.connection import Connection

from burnish.cli.bench.job import Answer

pipe = Connection(int(sys.argv[1]))
while job := pipe.recv():
    if job.memory is None:
        pipe.send(float(job.digest))
        continue
    if job.problem == "dies":
        sys.exit("its last words")
    if job.problem == "always killed" or (job.problem == "killed" and not job.was_lost):
        os.kill(os.getpid(), signal.SIGKILL)
    if job.problem == "hangs":
        time.sleep(600)
    running = job.path / job.problem
    running.touch()
    while job.problem.startswith("meets") and job.memory < 100 and len(list(job.path.glob("meets*"))) < 2:
        time.sleep(0.01)
    while job.problem.startswith("pair") and len(list(job.path.glob("pair*"))) < 2:
        time.sleep(0.01)
    company = set()
    for _ in range(10):
        company |= {path.name for path in job.path.iterdir()} - {job.problem}
        time.sleep(0.03)
    running.unlink()
    result = replace(job.failed(""), notes=tuple(company), kernels=os.getpid(), winner=os.environ.get("CARD", ""))
    pipe.send(Answer(result, crowded=job.problem.endswith("greedy")))
