"""The closing table of one optimisation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from burnish.core.report import AgentReport, Contender, RegionReport, Report, TrainingReport
from burnish.core.weights import Quantisation
from burnish.report import text

_REGIONS_SHOWN = 8


def summary(report: Report) -> RenderableType:
    """For `rich.print`."""
    parts: list[RenderableType] = [Text(f"{report.device}, {text.mode(report.frozen, report.precision)}", style="bold")]
    if report.regions:
        parts += _regions(report.regions)
    if report.batches:
        parts.append(batches_table(report))
    headers = ("", ">time", ">over eager", *[">memory"] * _has_peaks(report), ">error vs float64", "")
    parts.append(text.table(headers, (_contender(each, report) for each in report.contenders)))
    parts.append(Text(_outcome(report), style="bold"))
    if report.agent and not report.agent.output_tokens:
        warning = f"Warning: {report.agent.llm} wrote nothing. {report.agent.ending}"
        parts.append(Text(f"\n{text.printable(warning)}\n", style="bold red"))
    return Group(*parts, *map(Text, _remarks(report)))


def rejections(report: Report) -> Iterator[str]:
    """A sample for each region that was left without a kernel."""
    for region in report.regions:
        if region.rejections and not (region.kernels or region.author):
            yield f"A candidate for {text.operators(region.ops)} was rejected: {region.rejections[0]}"


def quantisation_remarks(account: Quantisation) -> Iterator[str]:
    counts = Counter(account.formats.values()).most_common()
    formats = ", ".join(f"{text.counted(count, 'layer')} in {text.printable(name)}" for name, count in counts)
    way = {"round": "rounding", "gptq": "GPTQ"}[account.method] + " after a rotation" * account.is_rotated
    sizes = f"The model takes {_memory(account.bytes)} in place of {_memory(account.original_bytes)}."
    if counts:
        yield f"Weights: {formats}, by {way}; {account.bits:.2f} bits each. {sizes}"
    if account.activations:
        yield f"Many rows at once are multiplied in {text.printable(account.activations)}."
    if loss := account.loss:
        yield (
            f"On {loss.tokens:,} tokens the perplexity goes from {loss.original_perplexity:.2f} to "
            f"{loss.perplexity:.2f}, the KL divergence is {loss.kl:.3g}, and the likeliest token is the same at "
            f"{loss.agreement:.1%}."
        )
    elif account.error is not None:
        yield f"That changes the example's results by {account.error:.2%} (RMS). The errors above leave this out."
        if account.is_fitted_to_example:
            yield "The codes were fitted to that example, so other results may change far more. Give `calibration`."
    else:
        yield "What that costs in quality was not measured, since no text was given."


def training_remarks(training: TrainingReport) -> Iterator[str]:
    limit = f", within {_memory(training.most_bytes)}" if training.most_bytes else ""
    yield f"A contender's time and memory are those of a forward and a backward pass{limit}."
    for number, each in enumerate(training.savings):
        subject = "Another way recomputes" if number else "Burnish's backward pass recomputes"
        cost = f"it saves {_memory(each.saved_bytes)}, and its plans take {text.duration(each.seconds)}"
        yield f"{subject} {each.recomputes}: {cost}."


def _regions(regions: tuple[RegionReport, ...]) -> Iterator[RenderableType]:
    ranked = sorted(regions, key=lambda region: -(region.reference_seconds or 0) * region.count)
    rows = (
        (
            text.operators(region.ops) + f" ({region.sizes})" * bool(region.sizes),
            str(region.count),
            text.duration(region.reference_seconds),
            text.duration(region.seconds if region.kernels or region.author or not region.reason else None),
            str(region.tried),
            _runs_as(region),
        )
        for region in ranked[:_REGIONS_SHOWN]
    )
    table = text.table(("region", ">count", ">PyTorch", ">Burnish", ">tried", "runs as"), rows)
    if len(ranked) > _REGIONS_SHOWN:
        table.caption = f"and {text.counted(len(ranked) - _REGIONS_SHOWN, 'smaller region')}"
    yield table


def batches_table(report: Report) -> RenderableType:
    names = [name for name in report.batches[0].seconds if name in ("eager", report.best_pytorch, "burnish")]
    names.sort(key=lambda name: name == "burnish")
    rows = ((batch.sizes, *(text.duration(batch.seconds[name]) for name in names)) for batch in report.batches)
    return text.table(("sizes", *(f">{text.named(name)}" for name in names)), rows)


def _runs_as(region: RegionReport) -> str:
    what = text.counted(len(region.kernels), "kernel") if region.kernels else "PyTorch's operators"
    if region.author:
        return f"{what}, by {text.printable(region.author)}"
    return what if region.kernels or not region.reason else f"PyTorch: {region.reason}"


def _contender(contender: Contender, report: Report) -> tuple[str, ...]:
    eager = next((each.seconds for each in report.contenders if each.name == "eager"), None)
    verdict = contender.verdict
    marks = {
        "best PyTorch": contender.name == report.best_pytorch,
        "chosen": contender.name == report.winner,
        verdict.status if verdict else "": verdict is not None and not verdict.passed,
    }
    return (
        text.named(contender.name),
        text.duration(contender.seconds),
        text.times(eager / contender.seconds if eager and contender.seconds else None),
        *[_memory(contender.peak_bytes)] * _has_peaks(report),
        text.error(error_of(contender, report)),
        ", ".join(mark for mark, applies in marks.items() if applies),
    )


def _has_peaks(report: Report) -> bool:
    return any(each.peak_bytes is not None for each in report.contenders)


def _memory(size: int | None) -> str:
    if size is None:
        return "-"
    return f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"


def error_of(contender: Contender, report: Report) -> float | None:
    if contender.verdict and contender.verdict.error is not None:
        return contender.verdict.error
    # Eager is the yardstick, so its error comes with the others' verdicts.
    errors = (each.verdict.reference_error for each in report.contenders if each.verdict and contender.name == "eager")
    return next((error for error in errors if error is not None), None)


def _outcome(report: Report) -> str:
    chosen = f"You get {text.named(report.winner)}."
    if report.speedup is None or report.best_pytorch is None:
        return chosen
    speed = f"{text.times(report.speedup.value)} the speed of {report.best_pytorch}"
    return f"{chosen} Burnish runs at {speed} (95% interval {text.interval(report.speedup)})."


def _remarks(report: Report) -> Iterator[str]:
    kernels = f"Burnish's {text.counted(len(report.kernels), 'kernel')}" if report.kernels else "Burnish's kernels"
    yield f"{report.kernel_share:.0%} of the time is in {kernels}. The search took {report.search_seconds:.1f} s."
    if report.ranges:
        mean = "the mean over your batches" if report.is_sampled else "the geometric mean over sizes new to the search"
        yield f"It serves {', '.join(report.ranges)}. A contender's time is {mean}."
    if report.quantisation:
        yield from quantisation_remarks(report.quantisation)
    if report.training:
        yield from training_remarks(report.training)
    if report.left_to_pytorch:
        left = ", ".join(f"{op} ({count})" for op, count in report.left_to_pytorch.items())
        yield f"Left to PyTorch: {left}."
    yield from rejections(report)
    for each in report.contenders:
        if each.verdict and not each.verdict.passed and not any(each.verdict.reason in note for note in report.notes):
            yield f"{text.named(each.name)}, {each.verdict.status}: {each.verdict.reason}"
    if report.agent:
        yield from agent_remarks(report.agent)
    yield from report.notes


def agent_remarks(agent: AgentReport) -> Iterator[str]:
    cost = "" if agent.cost is None else f", at a cost of {agent.cost:.3g}"
    yield (
        f"{agent.llm} wrote {text.counted(agent.judged, 'candidate')} in {agent.seconds:.0f} s, "
        f"of which {agent.passed} passed. It took {text.counted(agent.requests, 'request')}, "
        f"{agent.input_tokens:,} tokens in and {agent.output_tokens:,} out{cost}."
    )
    if agent.mishaps:
        yield f"On the way: {', '.join(f'{mishap} ({count})' for mishap, count in agent.mishaps.items())}."
    if agent.ending and agent.output_tokens:  # or else the warning has it
        yield text.printable(agent.ending)
