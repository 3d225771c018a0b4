"""One call of a solution under each of compute-sanitizer's tools."""

from __future__ import annotations

from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Literal, get_args

from burnish.checker.instance import Instance
from burnish.checker.sitting import with_verdict
from burnish.checker.solution import FileSolution
from burnish.core.assessment import Assessment, Limits
from burnish.judge.fault import Fault
from burnish.judge.reference import weights_of
from burnish.judge.solutions import Conditions, Decided, Guest, Host, Stage, rejection, sanitizer, weights

Tool = Literal["memcheck", "racecheck"]


def sanitized(assessment: Assessment, instance: Instance, given: FileSolution, limits: Limits) -> Assessment:
    notes = []
    for tool in get_args(Tool):
        printed, has_run = _run(tool, instance, given, limits)
        if complaint := sanitizer.complaint(printed):
            return with_verdict(assessment, rejection("sanitizer", f"compute-sanitizer found {complaint}."))
        if (refusal := sanitizer.refusal(printed)) or not has_run:
            notes.append(f"compute-sanitizer's {tool} did not finish{f': {refusal}' if refusal else ''}.")
        else:
            notes.append(f"compute-sanitizer's {tool} found nothing.")
    return replace(assessment, notes=(*assessment.notes, *notes))


def _run(tool: Tool, instance: Instance, given: FileSolution, limits: Limits) -> tuple[str, bool]:
    example, has_run = instance.example, False
    prefix, environment = sanitizer.sanitizer(tool) or ([], {})
    new_guest = partial(Guest, example.device, limits, environment, prefix)
    with (
        closing(FileSolution(given.path, new_guest, given.problem)) as solution,
        example.borrowed(),
        suppress(Decided, Fault),
    ):
        names = weights.match(weights_of(example.model), solution.built(instance.construction)).names
        step = instance.rehearsal.step_for(names) if instance.rehearsal else None
        stage = Stage(instance.reference(step), names if step else {}, Conditions(step=step), example.device, limits)
        stage.admit(solution.entrant)
        stage.offer_arguments()
        stage.ask(solution.entrant, Host.run_apart, may_compile=True)
        has_run = True
    return solution.entrant.printed, has_run
