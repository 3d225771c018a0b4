import io

import pytest
from rich.console import Console

from burnish.core.report import Floor
from burnish.report import bench_table
from burnish.report.suite import MAX_AUTOTUNE, ODD, Result, Settings, Suite, score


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


def test_the_figures_beside_the_mean():
    floor = Floor(seconds=1 / 16, bytes=100, flops=0, bandwidth=1600)
    results = (
        raced("a", 1 / 4, without_rewrites=2.0, with_defaults=3.0, floor=floor),
        raced("b", 1 / 1.04, without_rewrites=1.0, with_defaults=1.0, floor=floor),
        Result("broken", "", True, failure="It raised."),
        raced("a", 1 / 2.5, variant=ODD, sizes={"rows": (8, 7)}),
        Result("b", "", True, failure="It hung.", variant=MAX_AUTOTUNE),
    )
    suite = Suite(SUITE.settings, ("a", "b", "broken", "waiting"), (), results)
    scores = score(suite)
    assert (scores.clearly_faster, scores.not_run, scores.live_count) == (1, 1, 0)
    assert (scores.mean, scores.so_far) == pytest.approx((4.16 ** (1 / 4), 4.16 ** (1 / 3)))
    assert (scores.without_rewrites, scores.with_defaults) == pytest.approx((2 ** (1 / 3), 3 ** (1 / 3)))
    assert (scores.odd_sizes.gain_kept, scores.max_autotune.mean) == pytest.approx((0.5, 1))
    assert list(scores.over_floor) == ["b", "a"] and (results[0].over_floor, results[0].copy_share) == (4, 0.25)
    assert score(SUITE).without_rewrites is None, "it is not known for every problem"
    console = Console(file=io.StringIO(), width=160)
    console.print(bench_table(suite))
    shown = console.file.getvalue()
    assert all(part in shown for part in ("rows 8 to 7", "50% of the gain", "b (max-autotune): It hung.", "1 of 4"))


def test_peaks_have_columns_where_they_are_known():
    def shown(**known):
        console = Console(file=io.StringIO(), width=160)
        console.print(bench_table(Suite(SUITE.settings, ("a",), (), (raced("a", 0.5, **known),))))
        return " ".join(console.file.getvalue().split())

    assert "3 kB 5 MB" in shown(peak_bytes={"eager": 5_000_000, "burnish": 3000})
    assert "peak" not in shown()
