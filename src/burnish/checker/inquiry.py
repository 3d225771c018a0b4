"""The sittings that make up one check: the problem as it stands, its variants, and the sanitizer."""

from __future__ import annotations

from dataclasses import replace

from burnish.checker import sanitizing, variants
from burnish.checker.instance import Instance
from burnish.checker.options import Options
from burnish.checker.sitting import Quiet, Sitting, verdict_of, with_verdict
from burnish.checker.solution import FileSolution, Solution
from burnish.checker.source import Source
from burnish.core.assessment import Assessment, Variant
from burnish.core.errors import BurnishError, is_out_of_memory
from burnish.core.verdict import Verdict
from burnish.judge import TOO_LITTLE_MEMORY
from burnish.judge.examination import EXAMPLE
from burnish.judge.solutions import Conditions


class Inquiry:
    def __init__(self, source: Source | None, solution: Solution, options: Options, quiet: Quiet) -> None:
        self._source, self._solution, self._options, self._quiet = source, solution, options, quiet

    def run(self, instance: Instance) -> Assessment:
        options, solution = self._options, self._solution
        if self._source:
            variants.check_names(self._source, options.shapes, instance.example.device)
        instance, assessment = self._in_its_mode(instance)
        for plan in variants.planned(self._source, instance, options) if assessment.passed else ():
            if found := self._at_variant(plan):
                assessment = _joined(assessment, plan, found)
        if assessment.passed and options.sanitize and isinstance(solution, FileSolution):
            return sanitizing.sanitized(assessment, instance, solution, options.limits)
        return assessment

    def _in_its_mode(self, instance: Instance) -> tuple[Instance, Assessment]:
        """A problem file does not say whether it means eval mode. KernelBench does not, and those who deploy do."""
        first = self._sit(instance)
        if not self._source or self._options.mode != "either" or not _is_wrong_at_once(first):
            return instance, first
        as_built = Instance.build(self._source, {}, instance.example.device, is_eval=False)
        if not as_built.is_training or as_built.gives_what(instance):
            return instance, first
        second = self._sit(as_built)
        if _is_wrong_at_once(second) and not (first.finding and first.finding.check == "inputs"):
            return instance, replace(first, notes=(*first.notes, f"In training mode it fails too. {second.reason}"))
        note = f"This is in training mode, as KernelBench runs a problem. In eval mode it is wrong. {first.reason}"
        return as_built, replace(second, notes=(note, *second.notes))

    def _sit(self, instance: Instance) -> Assessment:
        return Sitting(instance, self._solution, self._options, Conditions(), self._quiet).run(with_activity=True)

    def _at_variant(self, plan: variants.Plan) -> Assessment | None:
        """None if the reference does not run there."""
        options = self._options if plan.is_timed else replace(self._options, against="eager")
        try:
            return Sitting(plan.instance(), self._solution, options, plan.conditions, self._quiet).run(False)
        except (BurnishError, MemoryError, RuntimeError) as error:
            if is_out_of_memory(error):
                return Assessment("inconclusive", TOO_LITTLE_MEMORY)
            if not isinstance(error, BurnishError):
                raise
            if plan.is_named:
                raise BurnishError(f"The problem does not allow {plan.name}. {error}") from None
            return None


def _joined(whole: Assessment, plan: variants.Plan, part: Assessment) -> Assessment:
    """An error is a solution's guard, unless the user named the variant. A wrong result is never excused."""
    declined = not plan.is_named and bool(part.finding and part.finding.check in ("build", "exception"))
    variant = Variant(plan.name, verdict_of(part), part.performance if plan.is_timed else None, declined)
    compile_seconds = whole.compile_seconds + part.compile_seconds
    whole = replace(whole, variants=(*whole.variants, variant), compile_seconds=compile_seconds)
    counts = (part.status == "rejected" and not declined) or (plan.is_named and not part.passed)
    if not counts or whole.status == "rejected":
        return whole
    reason = f"With {plan.name}: {part.reason[0].lower()}{part.reason[1:]}"
    return with_verdict(whole, Verdict(part.status, reason, finding=part.finding))


def _is_wrong_at_once(assessment: Assessment) -> bool:
    finding = assessment.finding
    return bool(finding and finding.check in ("values", "inputs") and finding.draw == EXAMPLE)
