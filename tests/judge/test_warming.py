import torch

from burnish.core.device import Device
from burnish.judge import check_callables, warming


def test_warming_up_reaches_noisy_runs_and_all_draws_and_leaves_no_trace(device, monkeypatch):
    """It would hide any error of its own."""
    verdicts, state = [], torch.get_rng_state()
    monkeypatch.setattr(warming, "check_callables", lambda *args: verdicts.append(check_callables(*args)))
    warming.warm_up_checks(Device.of(device))
    assert [[verdict.status for verdict in each.values()] for each in verdicts] == [["passed", "rejected"]] * 2
    assert torch.equal(state, torch.get_rng_state())
