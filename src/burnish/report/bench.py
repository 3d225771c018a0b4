"""The tables of a benchmark suite."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from burnish.report import text
from burnish.report.suite import CAP, Result, Scores, Suite, score


def bench_table(suite: Suite) -> RenderableType:
    settings, rows, scores = suite.settings, suite.rows(), score(suite)
    forced = "; Burnish's kernels are forced on" if settings.force else ""
    parts = [
        Text(f"{settings.suite} on {settings.device}, {text.mode(settings.frozen)}{forced}", style="bold"),
        _problems([row for row in rows if row.depends_on_input]),
    ]
    if scores.independent:
        parts.append(Text("The output of these does not depend on the input, so they are outside the means:"))
        parts.append(_problems([row for row in rows if not row.depends_on_input]))
    sampled = [each for each in suite.results if each.frozen != settings.frozen]
    if failures := [each for each in rows + sampled if each.failure]:
        parts.append(Text("Errors, each counted as 1.00x:"))
        parts += [Text(f"  {_label(each, settings.frozen)}: {each.failure}") for each in failures]
    # Such as a baseline that did not compile, which flatters the speed-up.
    if notes := [f"  {row.problem}: {note}" for row in rows if not row.failure for note in row.notes]:
        parts += map(Text, ["Notes:", *notes])
    parts.append(text.table(("", ">"), _figures(scores)))
    search = text.duration(sum(each.search_seconds for each in suite.results))
    walls = " + ".join(text.duration(run.seconds) for run in suite.runs)
    return Group(*parts, Text(f"Wall time: {walls}. Search, summed over the problems: {search}."))


def result_line(result: Result, suite_frozen: bool) -> str:
    label = _label(result, suite_frozen)
    if result.failure:
        return f"{label}: error: {result.failure}"
    sides = dict.fromkeys(("eager", result.best_pytorch, "burnish"))
    times = ", ".join(f"{name} {text.duration(result.times[name])}" for name in sides)
    apart = "" if result.depends_on_input else "; independent of its input"
    return (
        f"{label}: {text.times(result.figure)} ({times}); {text.counted(result.kernels, 'kernel')}, "
        f"{result.kernel_share:.0%} of the time; search {result.search_seconds:.0f} s of {result.wall_seconds:.0f} s"
        f"{apart}"
    )


def _label(result: Result, suite_frozen: bool) -> str:
    return result.problem if result.frozen == suite_frozen else f"{result.problem} (live)"


def _problems(results: Sequence[Result]) -> RenderableType:
    headers = ["problem", ">eager", ">best PyTorch", ">Burnish", ">speed-up", ">95%", ">error", ">ours", ">search"]
    with_tf32 = any(result.tf32_seconds for result in results)
    rows = ([*_row(result), *[text.duration(result.tf32_seconds)] * with_tf32] for result in results)
    return text.table(headers + [">TF32"] * with_tf32, rows)


def _row(result: Result) -> list[str]:
    if result.failure:
        return [result.problem, *[text.ABSENT] * 3, text.times(result.figure), "error", *[text.ABSENT] * 3]
    return [
        result.problem,
        *(text.duration(result.times.get(name)) for name in ("eager", result.best_pytorch, "burnish")),
        text.times(result.figure),
        text.interval(result.speedup) if result.speedup and result.winner == "burnish" else "PyTorch won",
        text.error(result.error),
        f"{result.kernel_share:.0%}",
        f"{result.search_seconds:.0f} s",
    ]


def _figures(scores: Scores) -> Iterator[tuple[str, str]]:
    yield f"Geometric mean over best PyTorch, {text.counted(scores.counted, 'problem')}", text.times(scores.mean)
    yield f"  with each capped at {CAP:g}x", text.times(scores.capped)
    yield "  over eager", text.times(scores.over_eager)
    if scores.tf32_count:
        yield f"  over eager with TF32 on, {text.counted(scores.tf32_count, 'problem')}", text.times(scores.over_tf32)
    if scores.live_count:
        frozen = text.times(scores.live_sample_frozen)
        yield f"  live, on a sample of {scores.live_count} that gave {frozen} frozen", text.times(scores.live)
    yield "Lowest", text.times(scores.lowest)
    for threshold, share in scores.fast_p.items():
        yield f"fast_{threshold}: right, and over {threshold}x", f"{share:.0%}"
