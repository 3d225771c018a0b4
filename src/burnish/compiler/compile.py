"""The compiler from end to end: rewrite, lower, fuse, schedule, tile, emit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

from burnish.compiler.abreast import ABREAST, Abreast, Row, runs_abreast
from burnish.compiler.emit import launch_of
from burnish.compiler.fuse import fuse
from burnish.compiler.integers import with_short_integers
from burnish.compiler.ir.nest import Nest
from burnish.compiler.ir.values import Buffer
from burnish.compiler.keyed import Keyed, keyed
from burnish.compiler.lower import Lowering, lower
from burnish.compiler.lower.cells import RECUR, lower_recurrence
from burnish.compiler.lower.steps import STEPS, lower_steps
from burnish.compiler.meeting import to_meeting
from burnish.compiler.pieces import pieces_of
from burnish.compiler.placing import to_tiles
from burnish.compiler.recurrence import Recurrence
from burnish.compiler.schedule import Model, Schedule, model_of
from burnish.compiler.schedule.recurrences import recurrences_on
from burnish.compiler.schedule.stages import in_stages
from burnish.compiler.stepping import to_steps
from burnish.compiler.tiles import Program
from burnish.core.device import Device
from burnish.core.plan import Call, Launch, Plan, Spec, Step
from burnish.core.problem import Problem

_RECURRENCES = {RECUR: lower_recurrence, STEPS: lower_steps}


@dataclass(frozen=True)
class Settings:
    """Every choice that makes one candidate. What is left out takes its default."""

    recipe: str = "direct"  # of the largest matmul or convolution
    against: tuple[str, ...] = ()  # the nests that are fused, or not, against the model's advice
    schedules: Mapping[str, Schedule] = field(default_factory=dict)  # by kernel
    rewrites: tuple[str, ...] = ()  # the rules that apply
    other_recipes: tuple[str, ...] = ()  # of any other products, from large to small

    def to_json(self) -> dict[str, Any]:
        return {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Settings:
        schedules = {name: Schedule(**knobs) for name, knobs in data["schedules"].items()}
        rewrites, others = (tuple(data.get(key, ())) for key in ("rewrites", "other_recipes"))
        return Settings(data["recipe"], tuple(data["against"]), schedules, rewrites, others)


@dataclass(frozen=True)
class Scheduled:
    """One kernel. `nest` is what was scheduled, of which `program` may be only the first stage."""

    name: str
    nest: Nest
    program: Program

    def neighbours(self, device: Device) -> list[Schedule]:
        if isinstance(self.nest, Recurrence):
            return recurrences_on(device).neighbours(self.nest, self.program.schedule)
        if isinstance(self.nest, Abreast):
            moves = model_of(device).neighbours(self.nest.largest, self.program.schedule)
            return [move for move in moves if move == _for_all(move) and self.fits(device, move)]
        return model_of(device).neighbours(self.nest, self.program.schedule)

    def fits(self, device: Device, schedule: Schedule) -> bool:
        if isinstance(self.nest, Recurrence):
            return recurrences_on(device).fits(self.nest, schedule)
        members = self.nest.members if isinstance(self.nest, Abreast) else [self.nest]
        return all(model_of(device).fits(member, schedule) for member in members)


@dataclass(frozen=True)
class Compiled:
    plan: Plan
    kernels: tuple[Scheduled, ...]
    choices: tuple[str, ...]  # what `Settings.against` may name


def compile_problem(problem: Problem, settings: Settings) -> Compiled:
    pieces = pieces_of(problem, settings.rewrites)
    recipes = pieces.recipes(settings.recipe, settings.other_recipes)
    fused, choices = _fused(keyed(problem), settings.rewrites, recipes, settings.against)
    steps: list[Step] = []
    kernels: list[Scheduled] = []
    for step in fused:
        if isinstance(step, Call):
            steps.append(step)
            continue
        for kernel, launch in _stages(step.name, step, problem.device, settings):
            steps.append(launch)
            kernels.append(kernel)
    where = pieces.plan.specs[pieces.plan.outputs[0]].device
    specs = {buffer.name: _spec(buffer, where) for kernel in kernels for buffer in kernel.program.nest.writes}
    specs |= pieces.plan.specs
    resumed = (pair for step in steps if isinstance(step, Launch) for pair in step.resumed)
    specs |= {old: specs[new] for new, old in resumed if old not in pieces.plan.specs}  # spelled alike
    plan = replace(pieces.plan, steps=tuple(steps), specs=specs).renamed({})
    return Compiled(plan, tuple(kernels), choices)


# Neighbours differ in one kernel, so all the rest is remembered.
@lru_cache(64)
def _fused(
    question: Keyed[Problem], rewrites: tuple[str, ...], recipes: tuple[str, ...], against: tuple[str, ...]
) -> tuple[tuple[Call | Nest, ...], tuple[str, ...]]:
    problem = question.value
    lowering, model = Lowering(problem.device, problem.precision), model_of(problem.device)
    steps: list[Call | Nest] = []
    choices: list[str] = []
    pieces = pieces_of(problem, rewrites)
    for piece, lowering.recipe in pieces.to_lower(recipes):
        if isinstance(piece, Call) and piece.op in _RECURRENCES:
            earlier = len(lowering.nests)
            loop = _RECURRENCES[piece.op](piece, pieces.plan, lowering)
            steps += [*map(model.arranged, lowering.nests[earlier:]), loop]
            continue
        if isinstance(piece, Call):
            steps.append(piece)
            continue
        fusion = fuse(lower(piece, lowering), piece.outputs, lowering.apart, model, against)
        choices += fusion.choices
        for run in runs_abreast(fusion.kernels, partial(_can_be_abreast, model)):
            choices += [run[0].name + ABREAST] * (len(run) > 1)
            steps += [Abreast.of(run)] if len(run) > 1 and run[0].name + ABREAST not in against else run
    return tuple(steps), tuple(choices)


def _stages(name: str, nest: Nest, device: Device, settings: Settings) -> Iterator[tuple[Scheduled, Launch]]:
    program, launch, second = _emitted(name, nest, device, settings.schedules.get(name))
    yield Scheduled(name, nest, program), launch
    if second:
        yield from _stages(f"{name}_rest", second, device, settings)


@lru_cache(512)
def _emitted(name: str, nest: Nest, device: Device, schedule: Schedule | None) -> tuple[Program, Launch, Nest | None]:
    """The first stage, and what is left for a second."""
    if isinstance(nest, Recurrence):
        steps = to_steps(nest, schedule or recurrences_on(device).default(nest), device)
        return steps, launch_of(steps, device), None
    model = model_of(device)
    if isinstance(nest, Abreast):
        schedule = _for_all(schedule or model.default(nest.largest))
        row = Row.of(nest, [_emitted(name, member, device, schedule)[0] for member in nest.members])
        return row, launch_of(row, device), None
    schedule = schedule or model.default(nest)
    if device.kind == "cpu":  # another may have turned a GPU's knobs, and C++ has no place for these two
        schedule = replace(schedule, resident=0, lanewise=False)
    unrolled = with_short_integers(model.unrolled(nest, schedule))
    tilings = model.tilings(unrolled, schedule)
    if model.has_meeting(nest, schedule):
        meeting = to_meeting(nest, schedule, tilings, name)
        return meeting, launch_of(meeting, device), None
    first, second = in_stages(unrolled, tilings, name)
    program = to_tiles(first, schedule, tilings)
    return program, launch_of(program, device), second


def _can_be_abreast(model: Model, nest: Nest) -> bool:
    return model.device.kind == "cuda" and _for_all(schedule := model.default(nest)) == schedule


def _for_all(schedule: Schedule) -> Schedule:
    """Kernels that are abreast have one stage each, and programs that wait for no others."""
    return replace(schedule, split=0, meet=False, resident=0, unroll=0)


def _spec(buffer: Buffer, device: str) -> Spec:
    return Spec(tuple(n.size for n in buffer.shape), tuple(n.size for n in buffer.strides), buffer.dtype, device)
