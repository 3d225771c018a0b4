"""`burnish optimize` and `burnish profile`."""

from __future__ import annotations

from pathlib import Path

from burnish import pipeline
from burnish.cli import output, targets
from burnish.cli.failures import Status
from burnish.core.codec import encode
from burnish.core.report import Progress
from burnish.report import profile_table, progress_display, summary
from burnish.runtime.bundle import check_destination

_PROFILE_FORMAT = "burnish profile 1"


def optimize(request: targets.Request, options: pipeline.Options, out: Path | None, as_json: bool) -> Status:
    if out:
        output.check_writable(out)
        check_destination(out)
    with output.prints_aside():
        model, args, kwargs = targets.load(request)
        _announce("Optimising", request, options.frozen)
        with progress_display() as listener:
            fast = pipeline.run(model, args, kwargs, options, listener)
    if out:
        fast.save(out)
        output.say(f"Saved in {out}. Load it with burnish.load({str(out)!r}, model).")
    output.show(encode(fast.report), summary(fast.report), as_json)
    verdict = next((each.verdict for each in fast.report.contenders if each.name == "burnish"), None)
    if verdict is None or verdict.passed:
        return Status.DONE
    return Status.REJECTED if verdict.status == "rejected" else Status.INCONCLUSIVE


def profile(request: targets.Request, frozen: bool, out: Path | None, as_json: bool) -> None:
    if out:
        output.check_replaceable(out, _PROFILE_FORMAT)
    with output.prints_aside():
        model, args, kwargs = targets.load(request)
        _announce("Profiling", request, frozen)
        with progress_display() as listener:
            listener(Progress("profile"))
            found = pipeline.profile(model, args, kwargs, frozen)
    data = {"format": _PROFILE_FORMAT, **encode(found)}
    output.show(data, profile_table(found), as_json)
    if out:
        output.write_json(out, data)


def _announce(doing: str, request: targets.Request, frozen: bool) -> None:
    mode = "frozen (--live lets the weights change)" if frozen else "live"
    output.say(f"{doing} {request.target} on {request.device}, {mode}.")
