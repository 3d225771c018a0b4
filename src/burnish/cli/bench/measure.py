"""One problem, from its file to its result."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import torch

from burnish import judge, pipeline
from burnish.checker.problem import ProblemFile
from burnish.cli import targets
from burnish.cli.bench import odd, steps
from burnish.cli.bench.job import Job
from burnish.core.device import Device
from burnish.core.errors import is_out_of_memory
from burnish.core.precision import Precision
from burnish.core.report import Progress, Report
from burnish.core.verdict import Verdict
from burnish.pipeline.race import UNREWRITTEN
from burnish.report.closing import rejections
from burnish.report.suite import ODD, Result
from burnish.runtime.permission import permitting

_MATMULS = {"mm", "addmm", "bmm", "baddbmm"}
_TF32_SECONDS = 0.05


def measure(job: Job, device: Device, warm_judge: judge.Judge) -> tuple[Result, bool]:
    """The result, and whether a want of memory had a part in it."""
    stages, sizes = _Stages(), odd.odd_sizes(ProblemFile(job.path)) if job.variant == ODD else {}
    with judge.hold(device):
        example = _load(job, sizes, device)
    options = replace(job.options, bare_baselines=True, always_race=True, uses_solutions=False, studies=True)
    if options.train:
        steps.begin_training(example)
    report = pipeline.run(*example, replace(options, other_modes=False), stages, warm_judge).report
    timed = steps.whole(example) if options.train else example
    depends = bool(job.variant) or _depends_on_input(timed, report, device)  # the usual run decides that
    tf32 = _time_with_tf32(timed, device) if _tf32_would_matter(example, report, device) else None
    reasons = [
        *report.notes,
        *(each.verdict.reason for each in report.contenders if each.verdict),
        *(reason for region in report.regions for reason in (region.reason, *region.rejections)),
    ]
    result = replace(result_of(job, report), depends_on_input=depends, tf32_seconds=tf32, sizes=sizes)
    return replace(result, card_seconds=stages.closed()), any(map(is_out_of_memory, reasons))


class _Stages:
    """Listens to a run, and notes for how long each of its stages held the card."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._stage, self._held = "load", judge.meter.held

    def __call__(self, progress: Progress) -> None:
        held = judge.meter.held
        self._seconds[self._stage] += held - self._held
        # The last check has parts that cost very differently.
        self._stage = progress.detail.partition(" ")[0] if progress.stage == "check" else progress.stage
        self._held = held

    def closed(self) -> dict[str, float]:
        self(Progress(""))
        return {stage: seconds for stage, seconds in self._seconds.items() if seconds}


def _load(job: Job, sizes: dict[str, tuple[int, int]], device: Device) -> targets.Example:
    if not sizes:
        return targets.load(targets.Request(str(job.path), device))
    return odd.load(ProblemFile(job.path), {name: new for name, (_, new) in sizes.items()}, torch.device(str(device)))


def _depends_on_input(example: targets.Example, report: Report, device: Device) -> bool:
    """Mostly the last check has shown it, with the same draws."""
    if (verdict := _our_verdict(report)) and verdict.passed and not verdict.is_constant:
        return True
    with judge.hold(device):
        return judge.depends_on_input(*example)


def _our_verdict(report: Report) -> Verdict | None:
    return next((each.verdict for each in report.contenders if each.name == "burnish"), None)


def result_of(job: Job, report: Report) -> Result:
    verdict = _our_verdict(report)
    times = {each.name: each.seconds for each in report.contenders if each.seconds is not None}
    peaks = {each.name: each.peak_bytes for each in report.contenders}
    failure = ""
    if verdict and not verdict.passed:
        failure = f"Burnish's plan was {verdict.status}: {verdict.reason}"
    elif not {"eager", report.best_pytorch, "burnish"} <= times.keys():
        failure = " ".join(["There was no race.", *report.notes])
    result = replace(
        job.failed(failure),
        times=times,
        best_pytorch=report.best_pytorch or "",
        winner=report.winner,
        speedup=report.speedup,
        error=verdict.error if verdict else None,
        reference_error=verdict.reference_error if verdict else None,
        kernels=len(report.kernels),
        kernel_share=report.kernel_share,
        search_seconds=report.search_seconds,
        notes=(*report.notes, *rejections(report)),
        floor=None if job.options.train else report.floor,  # it knows nothing of a backward pass
        peak_bytes={name: peak for name, peak in peaks.items() if name in ("eager", "burnish") and peak is not None},
    )
    return result if failure else _with_other_figures(result, report, job.options.force)


def _with_other_figures(result: Result, report: Report, force: bool) -> Result:
    def figure(seconds: float | None) -> float:
        """A plan that failed counts as PyTorch, and so does one that would have lost."""
        ratio = result.times[result.best_pytorch] / seconds if seconds else 1.0
        return ratio if force else max(ratio, 1.0)

    ours, regions = result.times["burnish"], report.regions
    searched = sum(
        each.count * (each.default_seconds - each.seconds) for each in regions if each.default_seconds and each.seconds
    )
    plain = result.times.get(UNREWRITTEN) if report.is_rewritten else ours
    without_rewrites = None if report.is_rewritten is None else figure(plain)
    return replace(result, without_rewrites=without_rewrites, with_defaults=figure(ours + max(searched, 0.0)))


def _tf32_would_matter(example: targets.Example, report: Report, device: Device) -> bool:
    ops = {*report.left_to_pytorch, *(op for region in report.regions for op in region.ops)}
    weights = example.model.parameters() if isinstance(example.model, torch.nn.Module) else ()
    float32 = any(isinstance(x, torch.Tensor) and x.dtype == torch.float32 for x in (*example.args, *weights))
    is_permitted = Precision.permitted(report.precision, device.kind).tf32_matmul
    return device.kind == "cuda" and float32 and bool(ops & _MATMULS) and not is_permitted


def _time_with_tf32(example: targets.Example, device: Device) -> float:
    with judge.hold(device), permitting(Precision.granted("tf32", device.kind)), torch.no_grad():
        calls = {"tf32": lambda: example.model(*example.args)}
        return judge.interleave(calls, device, _TF32_SECONDS)["tf32"].seconds
