import random
from types import SimpleNamespace

import pytest
import torch

from burnish.core.device import Device
from burnish.core.verdict import Timing
from burnish.judge import interleave, speedup, timing
from burnish.judge.timing import rounds, rounds_without_losers


def test_every_side_has_one_turn_a_round_in_varied_order():
    turns = []

    def clock(work, repeats):
        turns.append(work())
        return turns[-1]

    timings = rounds([lambda: 1.0, lambda: 2.0, lambda: 3.0], clock, 0.0)
    assert [each.samples for each in timings] == [(1.0,) * 7, (2.0,) * 7, (3.0,) * 7]
    orders = [tuple(turns[start : start + 3]) for start in range(len(turns) - 21, len(turns), 3)]
    assert all(sorted(order) == [1, 2, 3] for order in orders) and len(set(orders)) > 2


def test_interleave_times_every_side_equally_often(device):
    x = torch.randn(64, device=device)
    timings = interleave({"exp": x.exp, "sum": x.sum}, device, 0.01)
    assert list(timings) == ["exp", "sum"]
    assert len(timings["exp"].samples) == len(timings["sum"].samples) >= 7
    assert min(timings["exp"].samples) > 0


@pytest.mark.parametrize("count", [7, 30, 200])
def test_the_interval_holds_the_true_ratio_despite_drift(count):
    noise, hits = random.Random(0), 0
    for _ in range(200):
        slow, fast = (
            Timing(tuple(base * (1 + turn / count) * noise.lognormvariate(0, 0.05) for turn in range(count)))
            for base in (2, 1)
        )
        result = speedup(slow, fast)
        assert 1.5 < result.low <= result.value <= result.high < 2.7
        hits += result.low <= 2 <= result.high
    assert hits >= 185


def test_a_side_that_is_twice_far_behind_gets_no_more_turns():
    readings = {"anchor": [9.0] * 99, "best": [1.0] * 99, "slow": [5.0, 4.0], "unlucky": [5.0] + [1.1] * 99}
    timings = rounds_without_losers(list(readings), lambda side, repeats: readings[side].pop(0), 0.0)
    assert [(each.seconds, len(each.samples)) for each in timings] == [(9.0, 7), (1.0, 7), (4.0, 1), (1.1, 7)]


def test_a_sentry_waits_for_a_quiet_card_until_its_patience_ends(monkeypatch):
    now, evictions = [0.0], [1, 1.5, 9, 9, 1, 9, 9, 9, 9, 9]
    monkeypatch.setattr(timing, "_quickest_evictions", {})
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(now), sleep=lambda _: None))
    sentry, left = timing.Sentry(Device.of("cpu"), lambda: now.append(evictions.pop(0)), patience=30), []
    for _ in range(5):
        sentry()
        left.append(len(evictions))
    assert left == [9, 8, 5, 2, 1]
