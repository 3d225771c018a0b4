"""The tables of a benchmark suite."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from burnish.report import text
from burnish.report.suite import CAP, CLEARLY_FASTER, Result, Scores, Settings, Suite, score

_FURTHEST = 10


def bench_table(suite: Suite) -> RenderableType:
    settings, rows, scores = suite.settings, suite.rows(), score(suite)
    forced = "; Burnish's kernels are forced on" if settings.force else ""
    terms = mode(settings) + forced + "; rewrites are off" * (not settings.rewrites)
    parts = [
        Text(f"{settings.suite} on {settings.device}, {terms}", style="bold"),
        _problems([row for row in rows if row.depends_on_input]),
    ]
    if scores.independent:
        parts.append(Text("The output of these does not depend on the input, so they are outside the means:"))
        parts.append(_problems([row for row in rows if not row.depends_on_input]))
    sampled = [each for each in suite.results if each.frozen != settings.frozen or each.variant]
    if failures := [each for each in rows + sampled if each.failure]:
        parts.append(Text("Errors, each counted as 1.00x:"))
        parts += [Text(f"  {label(each, settings.frozen)}: {each.failure}") for each in failures]
    # Such as a baseline that did not compile, which flatters the speed-up.
    noted = [each for each in rows + sampled if not each.failure]
    if notes := [f"  {label(each, settings.frozen)}: {note}" for each in noted for note in each.notes]:
        parts += map(Text, ["Notes:", *notes])
    if resized := [
        f"  {each.problem}: {text.times(each.figure)} with {_sizes(each)}" for each in sampled if each.sizes
    ]:
        parts += map(Text, ["At odd sizes:", *resized])
    if furthest := [f"  {name}: {text.times(ratio)}" for name, ratio in scores.over_floor.items()][:_FURTHEST]:
        parts += map(Text, ["Furthest above their floors:", *furthest])
    parts.append(text.table(("", ">"), figures(scores)))
    search = text.duration(sum(each.search_seconds for each in suite.results))
    walls = " + ".join(text.duration(run.seconds) for run in suite.runs) or "none"
    parts.append(Text(f"Wall time: {walls}. Search, summed over the problems: {search}."))
    if held := sum((Counter(each.card_seconds) for each in suite.results), Counter[str]()):
        parts.append(Text(f"The card was held for: {', '.join(f'{stage} {held[stage]:.0f} s' for stage in held)}."))
    return Group(*parts)


def mode(settings: Settings) -> str:
    return text.mode(settings.frozen, settings.precision) + "; forward and backward" * settings.train


def result_line(result: Result, suite_frozen: bool) -> str:
    name = label(result, suite_frozen)
    if result.failure:
        return f"{name}: error: {result.failure}"
    sides = dict.fromkeys(("eager", result.best_pytorch, "burnish"))
    times = ", ".join(f"{name} {text.duration(result.times[name])}" for name in sides)
    apart = "" if result.depends_on_input else "; independent of its input"
    floor = f"; {text.times(result.over_floor)} its floor" if result.over_floor else ""
    card = f", {sum(result.card_seconds.values()):.1f} s on the card" if result.card_seconds else ""
    return (
        f"{name}: {text.times(result.figure)} ({times}); {text.counted(result.kernels, 'kernel')}, "
        f"{result.kernel_share:.0%} of the time; search {result.search_seconds:.0f} s of {result.wall_seconds:.0f} s"
        f"{card}{floor}{apart}"
    )


def label(result: Result, suite_frozen: bool) -> str:
    variant = result.variant if result.frozen == suite_frozen else "live"
    return f"{result.problem} ({variant})" if variant else result.problem


def _sizes(result: Result) -> str:
    return ", ".join(f"{name} {old} to {new}" for name, (old, new) in result.sizes.items())


def _problems(results: Sequence[Result]) -> RenderableType:
    headers = ["problem", ">eager", ">best PyTorch", ">Burnish", ">speed-up", ">95%", ">error", ">ours", ">search"]
    optional = {
        ">over floor": [text.times(each.over_floor) for each in results],
        ">of copy": [f"{each.copy_share:.0%}" if each.copy_share else text.ABSENT for each in results],
        ">peak": [_peak(each, "burnish") for each in results],
        ">eager's": [_peak(each, "eager") for each in results],
        ">TF32": [text.duration(each.tf32_seconds) for each in results],
    }
    shown = {header: cells for header, cells in optional.items() if set(cells) - {text.ABSENT}}
    rows = ([*_row(result), *(cells[at] for cells in shown.values())] for at, result in enumerate(results))
    return text.table([*headers, *shown], rows)


def _peak(result: Result, name: str) -> str:
    return text.size(result.peak_bytes[name]) if name in result.peak_bytes else text.ABSENT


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


def figures(scores: Scores) -> Iterator[tuple[str, str]]:
    yield f"Geometric mean over best PyTorch, {text.counted(scores.counted, 'problem')}", text.times(scores.mean)
    yield f"  with each capped at {CAP:g}x", text.times(scores.capped)
    yield "  over eager", text.times(scores.over_eager)
    if scores.tf32_count:
        yield f"  over eager with TF32 on, {text.counted(scores.tf32_count, 'problem')}", text.times(scores.over_tf32)
    if scores.live_count:
        frozen = text.times(scores.live_sample_frozen)
        yield f"  live, on a sample of {scores.live_count} that gave {frozen} frozen", text.times(scores.live)
    if scores.not_run:
        yield f"  of the {scores.counted - scores.not_run} that have been run", text.times(scores.so_far)
    of_those = " (of those)" * bool(scores.not_run)
    if scores.without_rewrites:
        yield f"  with rewrites off{of_those}", text.times(scores.without_rewrites)
    if scores.with_defaults and scores.so_far:
        part = f"{scores.with_defaults / scores.so_far:.0%} of the figure"
        yield f"  with default schedules{of_those}, estimated: {part}", text.times(scores.with_defaults)
    if rerun := scores.max_autotune:
        yield (
            f"  with max-autotune, on a sample of {rerun.count} that gave {text.times(rerun.usual)}",
            text.times(rerun.mean),
        )
    if rerun := scores.odd_sizes:
        kept = "" if rerun.gain_kept is None else f": {rerun.gain_kept:.0%} of the gain"
        yield (
            f"  at odd sizes, on a sample of {rerun.count} that gave {text.times(rerun.usual)}{kept}",
            text.times(rerun.mean),
        )
    yield f"More than {CLEARLY_FASTER - 1:.0%} faster", f"{scores.clearly_faster} of {scores.counted}"
    yield "Lowest", text.times(scores.lowest)
    for threshold, share in scores.fast_p.items():
        yield f"fast_{threshold}: right, and over {threshold}x", f"{share:.0%}"
