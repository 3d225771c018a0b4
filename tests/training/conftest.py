import pytest
import torch

from burnish import pipeline, runtime


@pytest.fixture
def untuned(monkeypatch):
    """Optimises as on a machine with no compiler: the plans are made, checked and run, and nothing is searched."""
    monkeypatch.setattr(runtime, "missing_toolchain", lambda device: "There is no compiler.")

    def optimize(model, *args, kwargs=None, on_miss="raise", other_modes=False, **others):
        options = pipeline.Options(0, False, on_miss, force=True, train=True, other_modes=other_modes, **others)
        fast = pipeline.run(model, args, kwargs, options)
        assert fast.report.winner == "burnish", " ".join(fast.report.notes)
        return fast

    return optimize


@pytest.fixture(autouse=True)
def with_gradients():
    with torch.enable_grad():
        yield
