"""Puts agents' solutions into a model. Each time, they are timed and checked again on the model's own values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from burnish.core.assignment import Assignment
from burnish.core.plan import Plan, op_names
from burnish.core.problem import Candidate
from burnish.core.report import RegionReport
from burnish.core.solution import Judgement
from burnish.core.verdict import Timing, Verdict
from burnish.judge import Judge
from burnish.pipeline.describing import anatomy
from burnish.pipeline.spans import replacing
from burnish.pipeline.survey import Piece, Survey
from burnish.pipeline.tuning import Tuning
from burnish.search import Node, Store

_FINALISTS, _MOST_TRIED = 3, 9  # of one piece: at a time, and in all
_SECONDS_A_PLAN = {"cpu": 0.1, "cuda": 0.03}


@dataclass(frozen=True)
class Win:
    candidate: Candidate
    report: RegionReport
    saved_seconds: float
    node: Node


def with_wins(tuning: Tuning, survey: Survey, wins: Mapping[Piece, Win]) -> Tuning:
    chosen = survey.chosen({piece: win.saved_seconds for piece, win in wins.items()})
    cuts = tuple(replace(cut, parts=replacing(cut.plan, cut.parts, spans)) for cut, spans in chosen.items())
    by_key = {piece.problem.reference.key: win for piece, win in wins.items()}
    winners = {**tuning.winners, **{key: win.candidate for key, win in by_key.items()}}
    reports = {**tuning.reports, **{key: win.report for key, win in by_key.items()}}
    return replace(tuning, cuts=cuts, winners=winners, reports=reports)


def contest(assignment: Assignment, nodes: Sequence[Node], judge: Judge, store: Store, force: bool) -> Win | str:
    """The quickest that passes and beats what the compiler has, or else a sentence on why there is none."""
    problem, reference = assignment.problem, assignment.problem.reference
    incumbent = assignment.incumbent.plan if assignment.incumbent else reference
    distinct: dict[str, tuple[Plan, Node]] = {}
    for node in nodes:
        if node.plan:
            distinct.setdefault(node.plan.key, (node.plan, node))
    waiting, reasons = list(distinct.values())[:_MOST_TRIED], list[str]()
    with judge.trial(problem, assignment.inputs) as trial:
        while finalists := waiting[:_FINALISTS]:
            del waiting[:_FINALISTS]
            plans = [reference, incumbent, *(plan for plan, _ in finalists)]
            pytorch, before, *results = trial.time(plans, _SECONDS_A_PLAN[problem.device.kind] * len(plans))
            if isinstance(pytorch, Verdict) or isinstance(before, Verdict):
                return next(result.reason for result in (pytorch, before) if isinstance(result, Verdict))
            for result, (plan, node) in sorted(zip(results, finalists, strict=True), key=lambda pair: _time(pair[0])):
                is_forced = force and bool(plan.kernels) and not assignment.incumbent
                if isinstance(result, Timing) and result.seconds >= before.seconds and not is_forced:
                    slower = (
                        f"The best that is left takes {result.seconds / before.seconds:.2f}x as long as Burnish's own."
                    )
                    return " ".join([*reasons[:1], slower])
                verdict = result if isinstance(result, Verdict) else trial.check(plan)
                if verdict.passed:
                    report = _report(assignment, node, plan, pytorch.seconds, _time(result), len(nodes))
                    saved = max(before.seconds - _time(result), 1e-12)
                    report = replace(report, rejections=tuple(reasons), anatomy=anatomy(problem, plan, verdict))
                    return Win(Candidate(plan, node.lineage.author), report, saved, node)
                reasons.append(verdict.reason)
                if verdict.status == "rejected" and node.number in {own.number for own in store.nodes(problem)}:
                    store.revise_node(replace(node, judgement=Judgement(verdict)))
    return reasons[0]


def _time(result: Timing | Verdict) -> float:
    """One that did not run comes first, so that it is heard of."""
    return result.seconds if isinstance(result, Timing) else 0.0


def _report(
    assignment: Assignment, node: Node, plan: Plan, reference_seconds: float, seconds: float, tried: int
) -> RegionReport:
    return RegionReport(
        ops=op_names(assignment.problem.reference),
        origin=assignment.origin,
        count=assignment.count,
        kernels=tuple(kernel.name for kernel in plan.kernels),
        reason="" if plan.kernels else "Other operators of PyTorch's are faster.",
        reference_seconds=reference_seconds,
        seconds=seconds,
        tried=tried,
        author=node.lineage.author,
    )
