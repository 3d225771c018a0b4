"""The verbs by which any agent works on a model: list its regions, take one as a task, check, submit, assemble."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import torch

from burnish import runtime
from burnish.agents import lessons
from burnish.agents.case import Case
from burnish.agents.desk import Desk
from burnish.agents.prompting import brief
from burnish.core.assignment import Assignment
from burnish.core.device import Device
from burnish.core.errors import BurnishError
from burnish.core.report import Listener, Progress
from burnish.core.solution import Judgement
from burnish.exchange import folder
from burnish.judge import Judge
from burnish.pipeline import line
from burnish.pipeline.capturing import capture
from burnish.pipeline.example import Example
from burnish.pipeline.options import Options
from burnish.pipeline.survey import Listing, Piece, Survey
from burnish.pipeline.tuning import tune
from burnish.runtime.optimized import Optimized
from burnish.search import Lineage, Node, Store
from burnish.search.node import BUILT_IN
from burnish.search.tree import Tree

Model = Callable[..., Any]
Args = Sequence[Any]
Kwargs = Mapping[str, Any] | None
Listings = Callable[[], dict[Piece, Listing]]

_UNAIDED = "No solution is in the result. One is used only for the shapes of its task, and under the same BURNISH_HOME."


class Workshop:
    """Keeps its workers warm from one verb to the next. It is for the thread that made it."""

    def __init__(self, listener: Listener | None = None) -> None:
        self._tell = listener or (lambda _: None)
        self._resources = ExitStack()
        self._store = self._resources.enter_context(Store())
        self._judge = cache(lambda device: self._resources.enter_context(Judge(device)))
        self._desk = cache(lambda device: self._resources.enter_context(Desk(device, self._store)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._resources.close()

    def regions(self, model: Model, args: Args, kwargs: Kwargs, options: Options) -> tuple[Listing, ...]:
        """The largest possible gain first. It runs the compiler's search, or resumes it."""
        with self._surveyed(Example(model, args, kwargs), options) as (_, listings):
            return tuple(listings().values())

    def task(
        self,
        model: Model,
        args: Args,
        kwargs: Kwargs,
        options: Options,
        regions: Sequence[str],
        out: Path,
        with_inputs: bool = True,
    ) -> list[Path]:
        """Regions go by name or by rank. One is written to `out`, and several to folders in it."""
        example, places = Example(model, args, kwargs), []
        desk = self._desk(example.device)
        with self._surveyed(example, options) as (survey, listings):
            named = {piece.name: piece for piece in survey.pieces}  # only a rank needs everything timed
            for piece in dict.fromkeys(named.get(region) or _ranked(region, list(listings())) for region in regions):
                self._tell(Progress("agent", f"writing {piece.name}"))
                places.append(out if len(regions) == 1 else out / piece.name)
                with closing(desk.open(survey.assignment(piece))) as case:
                    folder.write_task(places[-1], case.assignment, case.tree.best, brief(case), with_inputs)
        return places

    def check(self, task: Path, solution: Path) -> Judgement:
        """Keeps nothing. Without the task's device, it goes as far as compiling."""
        offered, assignment = folder.read_solution(solution), folder.read_task(task)
        if not _is_here(assignment.problem.device):
            return self._desk(Device.of("cpu")).compile(offered, assignment.problem)
        with self._opened(task, assignment) as case:
            return case.check(offered)

    def submit(
        self,
        task: Path,
        solution: Path,
        idea: str = "",
        tactic: str = "",
        parent: int | None = None,
        author: str = "agent",
    ) -> Node:
        """Judges it, tunes it, and keeps it. By default its parent is the best so far."""
        offered, assignment = folder.read_solution(solution), folder.read_task(task)
        if not author.strip() or author in BUILT_IN:
            raise BurnishError(f"The author is {author!r}. Give a name of your own.")
        if not _is_here(device := assignment.problem.device):
            raise BurnishError(f"The task is for {device} ({device.name}), which is absent. Submit it on that machine.")
        with self._opened(task, assignment) as case:
            base = _numbered(case.tree, parent)
            lineage = Lineage(author, base.number, "change" if base.speedup else "repair", tactic, idea)
            node = case.submit(offered, lineage)
            lessons.learn(self._store, case, node)
            return node

    def history(self, task: Path) -> tuple[Node, ...]:
        """Oldest first, from this machine's store."""
        return tuple(self._store.nodes(_on_this_machine(folder.read_task(task)).problem))

    def assemble(self, model: Model, args: Args, kwargs: Kwargs, options: Options) -> Optimized:
        judge = self._judge(Example(model, args, kwargs).device)
        fast = line.run(model, args, kwargs, options, self._tell, judge)
        if not any(region.author for region in fast.report.regions):
            fast.report = replace(fast.report, notes=(*fast.report.notes, _UNAIDED))
        return fast

    @contextmanager
    def _surveyed(self, example: Example, options: Options) -> Iterator[tuple[Survey, Listings]]:
        if fault := runtime.missing_toolchain(example.device):
            raise BurnishError(fault)
        judge = self._judge(example.device)
        with example.borrowed(options.precision):
            self._tell(Progress("capture"))
            sites = capture(example, options.frozen).sites.values()
            tuning = tune(sites, example.device, options, judge, self._store, self._tell)
            survey = Survey(tuning, example.device, options.frozen)
            yield survey, cache(partial(survey.listings, judge, self._store, self._tell))

    @contextmanager
    def _opened(self, task: Path, assignment: Assignment) -> Iterator[Case]:
        assignment = _on_this_machine(replace(assignment, inputs=assignment.inputs or folder.drawn_inputs(task)))
        self._tell(Progress("check", assignment.name))
        with closing(self._desk(assignment.problem.device).open(assignment)) as case:
            yield case


def _is_here(device: Device) -> bool:
    return device.kind == "cpu" or device.index < torch.cuda.device_count()


def _on_this_machine(assignment: Assignment) -> Assignment:
    """A task from another card or processor is judged for this one. The compiler's kernels were not made for it."""
    theirs = assignment.problem.device
    if not _is_here(theirs) or (ours := Device.of(str(theirs))) == theirs:
        return assignment
    return replace(assignment, problem=replace(assignment.problem, device=ours), incumbent=None)


def _ranked(region: str, pieces: Sequence[Piece]) -> Piece:
    if region.isdecimal() and 1 <= int(region) <= len(pieces):
        return pieces[int(region) - 1]
    if not pieces:
        raise BurnishError("The model has no region that an agent could replace. See `burnish profile`.")
    names = ", ".join(piece.name for piece in pieces[:8]) + ", ..." * (len(pieces) > 8)
    raise BurnishError(f"The model has no region {region!r}. Give a rank from 1 to {len(pieces)}, or a name: {names}.")


def _numbered(tree: Tree, number: int | None) -> Node:
    if number is None:
        return tree.best
    if found := next((node for node in tree.nodes if node.number == number), None):
        return found
    raise BurnishError(f"The task has no candidate {number}. See its history.")
