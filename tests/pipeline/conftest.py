from contextlib import ExitStack
from functools import cache

import pytest
import torch

from burnish import pipeline, runtime
from burnish.core.device import Device
from burnish.judge import Judge


@pytest.fixture(params=[True, False], ids=["frozen", "live"])
def frozen(request):
    return request.param


@pytest.fixture
def unsearched(monkeypatch):
    """Optimises as on a machine with no compiler: the captured plans are checked and run, and nothing is searched."""
    monkeypatch.setattr(runtime, "missing_toolchain", lambda device: "There is no compiler.")

    def optimize(model, *args, kwargs=None, frozen=False, on_miss="raise"):
        fast = pipeline.run(model, args, kwargs, pipeline.Options(0, frozen, on_miss, force=True))
        assert fast.report.winner == "burnish", " ".join(fast.report.notes)
        return fast

    return optimize


@pytest.fixture(autouse=True)
def inference():

    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def judges():
    """One pair of warm workers for each device."""
    with ExitStack() as workers:
        yield cache(lambda device: workers.enter_context(Judge(Device.of(device))))


@pytest.fixture(scope="session")
def tuned(judges):
    """Optimises with each region's default kernel."""

    def optimize(model, *args, frozen=False, listener=None):
        options = pipeline.Options(0, frozen, "raise", force=True)
        return pipeline.run(model, args, None, options, listener, judges(args[0].device.type))

    return optimize
