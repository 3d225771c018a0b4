import io

import pytest
from rich.console import Console

from burnish.report import bench_table
from burnish.report.suite import Result, Settings, Suite, score


def raced(name, burnish, winner="burnish", frozen=True, **more):
    times = {"eager": 2.0, "torch.compile": 1.0, "burnish": burnish}
    return Result(name, "", frozen, times=times, best_pytorch="torch.compile", winner=winner, **more)


RESULTS = (
    raced("huge", 1 / 40, tf32_seconds=1 / 80),
    raced("lost", 4.0, winner="torch.compile"),
    raced("forced", 1.25),
    raced("constant", 1e-6, depends_on_input=False),
    Result("broken", "", True, failure="It raised [/oops]."),
    raced("huge", 1 / 3, frozen=False),
)
NAMES = ("huge", "lost", "forced", "constant", "broken", "missing")
SUITE = Suite(Settings("level", "card", {}, 1.0, True, False, False), NAMES, (), RESULTS)


def test_every_problem_counts_but_those_that_ignore_their_input():
    scores = score(SUITE)
    assert (scores.counted, scores.failed, scores.independent) == (5, ("broken", "missing"), ("constant",))
    assert scores.mean == pytest.approx((40 * 0.8) ** (1 / 5))
    assert scores.capped == pytest.approx((10 * 0.8) ** (1 / 5))
    assert scores.over_eager == pytest.approx((80 * 2 * 1.6) ** (1 / 5))
    assert scores.fast_p["1"] == 1 / 5
    assert (scores.lowest, scores.over_tf32) == pytest.approx((0.8, 0.5))
    assert (scores.live, scores.live_sample_frozen) == pytest.approx((3, 40))


def test_no_problem_gives_no_mean():
    assert score(SUITE.of([])).mean is None


def test_the_table_lists_errors_and_independent_problems():
    console = Console(file=io.StringIO(), width=160)
    console.print(bench_table(SUITE))
    counted, rest = console.file.getvalue().split("does not depend on the input")
    assert "constant" not in counted
    assert all(part in rest for part in ("constant", "broken: It raised [/oops].", "missing: It has not", "2.00x"))
