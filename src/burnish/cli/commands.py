"""`burnish optimize` and `burnish profile`."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torch import nn

from burnish import pipeline
from burnish.cli import output, targets
from burnish.cli.failures import STATUSES, Status
from burnish.core.codec import encode
from burnish.core.report import Progress
from burnish.exchange.folder import read_solution
from burnish.report import profile_table, progress_display, summary
from burnish.runtime.bundle import check_destination
from burnish.runtime.optimized import Optimized

_PROFILE_FORMAT = "burnish profile 1"


def optimize(
    request: targets.Request, options: pipeline.Options, start_from: Path | None, out: Path | None, as_json: bool
) -> Status:
    check_bundle(out)
    if start_from:
        options = replace(options, start_from=read_solution(start_from), problem_source=targets.problem_text(request))
    with output.prints_aside():
        model, args, kwargs = loaded("Optimising", request, options.frozen)
        if options.train and isinstance(model, nn.Module):
            with suppress(NotImplementedError):  # an export keeps the mode that it was made in
                model.train()
        with progress_display() as listener:
            fast = pipeline.run(model, args, kwargs, options, listener)
    answer = concluded(fast, out)
    output.show(answer.data, answer.shown, as_json)
    return answer.status


def profile(request: targets.Request, frozen: bool, out: Path | None, as_json: bool, precision: str = "match") -> None:
    pipeline.Options(precision=precision)  # which refuses a bad name before the model is loaded
    if out:
        output.check_replaceable(out, _PROFILE_FORMAT)
    with output.prints_aside():
        model, args, kwargs = loaded("Profiling", request, frozen)
        with progress_display() as listener:
            listener(Progress("profile"))
            found = pipeline.profile(model, args, kwargs, frozen, precision)
    data = {"format": _PROFILE_FORMAT, **encode(found)}
    output.show(data, profile_table(found), as_json)
    if out:
        output.write_json(out, data)


def loaded(doing: str, request: targets.Request, frozen: bool) -> targets.Example:
    example = targets.load(request)
    mode = "frozen (--live lets the weights change)" if frozen else "live"
    output.say(f"{doing} {request.target} on {request.device}, {mode}.")
    return example


def check_bundle(out: Path | None) -> None:
    if out:
        output.check_writable(out)
        check_destination(out)


def concluded(fast: Optimized, out: Path | None) -> output.Answer:
    if out:
        fast.save(out)
        output.say(f"Saved in {out}. Load it with burnish.load({str(out)!r}, model), or see it with `burnish report`.")
    verdict = next((each.verdict for each in fast.report.contenders if each.name == "burnish"), None)
    status = STATUSES[verdict.status] if verdict else Status.DONE
    return output.Answer(encode(fast.report.brief), summary(fast.report), status)
