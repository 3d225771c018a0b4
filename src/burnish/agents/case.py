"""One assignment before the judge: a solution goes in, and a node of the assignment's tree comes out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

from burnish.agents.tuner import Tuner
from burnish.compiler import amend
from burnish.core.assignment import Assignment
from burnish.core.codec import decode, encode
from burnish.core.errors import BuildError, BurnishError
from burnish.core.plan import Plan, op_names
from burnish.core.solution import Judgement, Solution
from burnish.core.verdict import Finding, Timing, Verdict
from burnish.exchange.problem_file import problem_source
from burnish.exchange.recording import Original, Unrecordable
from burnish.exchange.solution_file import solution_of
from burnish.exchange.tunable import tunables
from burnish.judge import hold
from burnish.judge.counters import Counters, counters
from burnish.search import Lineage, Node, Task, ceilings, least_work, search
from burnish.search.history import History
from burnish.search.node import BUILT_IN
from burnish.search.tree import Tree, speedup

if TYPE_CHECKING:
    from burnish.agents.desk import Desk

_SECONDS_A_PLAN = {"cpu": 0.1, "cuda": 0.05}
TUNING_SECONDS = 20
_WORTH_TUNING = 0.5  # of the best speed so far
_SKIPPED = "It was not run: the cost model is sure that it is far slower than the best so far."


class Case:
    def __init__(self, assignment: Assignment, desk: Desk) -> None:
        self.assignment, self.problem, self.ops = assignment, assignment.problem, op_names(assignment.problem.reference)
        self._desk, self.store = desk, desk.store
        self._trial = desk.judge.trial(self.problem, assignment.inputs)
        self._counters = cache(self._count)
        self.ceilings = ceilings(desk.device, desk.store)
        self.floor_seconds = self.ceilings.floor(least_work(self.problem))
        self.tree = Tree(self.store.nodes(self.problem))
        self._plant()
        while not _is_root(self.tree.best) and self._checked_again(self.tree.best).status == "rejected":
            pass

    @cached_property
    def problem_source(self) -> str:
        return problem_source(self.problem, self.assignment.inputs)

    @property
    def seconds(self) -> float:
        return self.tree.best.judgement.seconds or 0.0

    @property
    def room(self) -> float:
        """The most that the model could still gain here."""
        return self.assignment.count * max(0.0, self.seconds - self.floor_seconds)

    def check(self, solution: Solution) -> Judgement:
        try:
            return self._judged(self._desk.record(solution, self.problem), self.tree.best)
        except (Unrecordable, BuildError) as error:
            return unbuilt(error)

    def submit(
        self,
        solution: Solution,
        lineage: Lineage,
        may_skip: bool = False,
        original: Original | None = None,
        tuning_seconds: float = TUNING_SECONDS,
    ) -> Node:
        """The node is stored whatever the verdict. Its solution has the constants that tuning chose."""
        node, rival = self._recorded(solution, lineage, original), self.tree.best
        if node.plan is None:
            return self._add(node)
        if repeat := self._repeat(node.plan):
            return self._add(replace(node, judgement=repeat))
        if may_skip and self._is_hopeless(node.plan):
            return self._add(replace(node, judgement=Judgement(Verdict("inconclusive", _SKIPPED))))
        node = self._add(replace(node, judgement=self._judged(node.plan, rival)))  # kept even if tuning is interrupted
        if (node.judgement.gain or 0.0) > _WORTH_TUNING and tunables(solution) and tuning_seconds > 0:
            self._revise(node := self._tuned(node, rival, tuning_seconds))
        return node

    def schedule(self, node: Node) -> dict[str, Any] | None:
        try:
            return amend.spelled_out(self.problem, node.settings) if node.settings else None
        except (KeyError, TypeError):  # they are those of another version of the compiler
            return None

    def reschedule(self, node: Node, change: Mapping[str, Any], lineage: Lineage) -> Node:
        if not node.settings:
            raise BurnishError("This candidate is not the compiler's, so it has no schedule. Edit its source.")
        new = amend.amended(self.problem, node.settings, change)
        judgement = self._repeat(new.plan) or self._judged(new.plan, self.tree.best)
        return self._add(Node(lineage, solution_of(new.plan), judgement, new.plan, new.settings))

    def counters(self, node: Node) -> tuple[Counters, ...] | str:
        return self._counters(node.number)

    def close(self) -> None:
        """Frees the device's memory. The case may still be used."""
        self._trial.close()

    def _plant(self) -> None:
        """The root is what Burnish has without agents. Another version of Burnish may add another."""
        incumbent = self.assignment.incumbent
        plan = incumbent.plan if incumbent else self.problem.reference
        if any(_is_root(node) and node.plan and node.plan.key == plan.key for node in self.tree.passed):
            return
        with hold(self._desk.device):
            judgement = self._described(self._timed(plan, None), plan)
        if not judgement.verdict.passed:
            raise BurnishError(f"{self.assignment.name} cannot be timed. {judgement.verdict.reason}")
        lineage = Lineage("compiler" if incumbent else "pytorch", kind="start")
        self._add(Node(lineage, solution_of(plan), judgement, plan, incumbent.settings or None if incumbent else None))

    def _recorded(self, solution: Solution, lineage: Lineage, original: Original | None) -> Node:
        """What descends from a solution to the user's own problem file may answer that file, or the region's."""
        parent = next((node for node in self.tree.nodes if node.number == lineage.parent), None)
        ways = [original] if original else [_original_of(parent), None] if parent and parent.original else [None]
        failures = []
        for way in ways:
            node = Node(lineage, solution, Judgement(Verdict("inconclusive")), original=encode(way))
            try:
                return replace(node, plan=self._desk.record(solution, self.problem, way))
            except (Unrecordable, BuildError) as error:
                failures.append(replace(node, judgement=unbuilt(error)))
        return failures[0]

    def _judged(self, plan: Plan, rival: Node) -> Judgement:
        """It is timed first, so that the check can look at the very call that was timed."""
        try:
            self._desk.judge.build(plan)
        except BuildError as error:
            return unbuilt(error)
        with hold(self._desk.device):
            judgement = self._timed(plan, rival.plan)
            verdict = self._trial.check(plan) if judgement.verdict.passed else judgement.verdict
            if verdict.passed:
                return self._described(replace(judgement, verdict=verdict), plan)
            self._trial.close()  # it may have spoilt the inputs that later timings would use
        return Judgement(verdict, floor_seconds=self.floor_seconds)

    def _timed(self, plan: Plan, best: Plan | None) -> Judgement:
        reference = self.problem.reference
        field = {each.key: each for each in (reference, best or reference, plan)}
        seconds = _SECONDS_A_PLAN[self._desk.device.kind] * len(field)
        results = dict(zip(field, self._trial.time(list(field.values()), seconds), strict=True))
        for result in (results[plan.key], results[reference.key]):
            if isinstance(result, Verdict):
                return Judgement(result)
        times = {key: result.seconds for key, result in results.items() if isinstance(result, Timing)}
        best_seconds = times.get(best.key) if best else None
        return Judgement(Verdict("passed"), times[plan.key], times[reference.key], best_seconds, self.floor_seconds)

    def _described(self, judgement: Judgement, plan: Plan) -> Judgement:
        activity = self._trial.activity(plan) if judgement.verdict.passed else None
        return replace(judgement, kernels=activity.kernels if activity else ())

    def _repeat(self, plan: Plan) -> Judgement | None:
        """It is not timed again, lest noise pass for a gain."""
        twin = next((node for node in self.tree.passed if node.plan and node.plan.key == plan.key), None)
        if twin is None:
            return None
        if not _is_root(twin) and not (verdict := self._checked_again(twin)).passed:
            return Judgement(verdict)
        best_seconds = (twin.judgement.seconds or 0.0) * speedup(twin) / speedup(self.tree.best)
        note = f"It does just what candidate {twin.number} does, and was not timed again."
        return replace(twin.judgement, best_seconds=best_seconds, notes=(note,))

    def _checked_again(self, node: Node) -> Verdict:
        """It may have passed on other inputs, or under another judge. A rejection takes the place of that pass."""
        assert node.plan
        with hold(self._desk.device):
            verdict = self._trial.check(node.plan)
        if verdict.status == "rejected":
            self._revise(replace(node, judgement=Judgement(verdict)))
        return verdict

    def _is_hopeless(self, plan: Plan, scope: str | None = None) -> bool:
        """In view of the tree, and of the tuning that goes on in that scope."""
        known = [(node.plan, node.speedup) for node in self.tree.nodes if node.plan and node.speedup]
        if scope:
            history = History(self.problem, self.store, False, scope)
            base = history.seconds(history.reference)
            known += [(one.candidate.plan, base / one.seconds) for one in history.standing() if base and one.seconds]
        return self._desk.cost_model.is_hopeless(self.problem, plan, known)

    def _tuned(self, node: Node, rival: Node, seconds: float) -> Node:
        assert node.plan
        record = partial(self._desk.record, problem=self.problem, original=_original_of(node))
        task = Task(self.problem, self.assignment.inputs, scope=f"candidate {node.solution.key} {node.number}")
        tuner = Tuner(node.solution, node.plan, record, partial(self._is_hopeless, scope=task.scope), seconds)
        history = History(self.problem, self.store, False, task.scope)  # it need not judge the start again
        history.add_time(history.reference, node.judgement.reference_seconds or 0.0)
        history.add_time(tuner.start, node.judgement.seconds or 0.0)
        history.add_verdict(tuner.start, node.judgement.verdict)
        (outcome,) = search([task], [tuner], self._desk.judge, self.store, seconds).values()
        winner, notes = outcome.winner or tuner.start, [f"Settings of its constants that were tried: {outcome.tried}."]
        notes += [f"With some of them it is rejected: {reason}" for reason in outcome.rejections[:1]]
        judgement = node.judgement if winner.plan.key == node.plan.key else self._judged(winner.plan, rival)
        if (judgement.gain or 0.0) > (node.judgement.gain or 0.0):
            node = replace(node, solution=tuner.solution(winner.settings), judgement=judgement, plan=winner.plan)
            notes[0] += f" The best was {', '.join(f'{name} = {value!r}' for name, value in winner.settings.items())}."
        return replace(node, judgement=replace(node.judgement, notes=tuple(notes)))

    def _count(self, number: int) -> tuple[Counters, ...] | str:
        node = next(node for node in self.tree.nodes if node.number == number)
        if not (node.plan and node.speedup):
            return "Only a candidate that passed is profiled."
        with hold(self._desk.device):
            return counters(self.problem, node.plan, self.assignment.inputs)

    def _add(self, node: Node) -> Node:
        rival = self.tree.best.speedup if node.judgement.gain else None
        node = self.store.add_node(self.problem, replace(node, rival_speedup=rival))
        self.tree = Tree([*self.tree.nodes, node])
        return node

    def _revise(self, node: Node) -> None:
        self.store.revise_node(node)
        self.tree = Tree([node if old.number == node.number else old for old in self.tree.nodes])


def unbuilt(error: Unrecordable | BuildError) -> Judgement:
    if isinstance(error, Unrecordable):
        return Judgement(error.verdict)
    return Judgement(Verdict("rejected", str(error), finding=Finding("build")))


def _is_root(node: Node) -> bool:
    return node.lineage.author in BUILT_IN


def _original_of(node: Node) -> Original | None:
    return decode(node.original, Original) if node.original else None
