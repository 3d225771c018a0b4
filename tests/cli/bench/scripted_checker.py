"""The real worker, with a checker that takes each solution's text for the expression of its assessment."""

import sys
from contextlib import nullcontext
from multiprocessing.connection import Connection
from types import SimpleNamespace

from burnish.cli.bench import worker
from burnish.core import assessment, verdict
from burnish.core.device import Device


def check(problem, solution, options):
    return eval(solution.read_text(), {**vars(assessment), **vars(verdict), "options": options, "problem": problem})


worker.Checker = lambda device: nullcontext(SimpleNamespace(check=check, forget=lambda: None))
worker.serve(Device.of(sys.argv[1]), Connection(int(sys.argv[2])))
