"""The compiler from end to end: lower, fuse, schedule, tile, emit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from burnish.compiler.emit import launch_of
from burnish.compiler.fuse import fuse
from burnish.compiler.ir.nest import Nest
from burnish.compiler.ir.values import Buffer
from burnish.compiler.lower import Lowering, lower
from burnish.compiler.recipes import LIBRARY
from burnish.compiler.regions import in_place_of, partition
from burnish.compiler.schedule import Model, Schedule, model_of
from burnish.compiler.schedule.stages import in_stages
from burnish.compiler.tiles import Program, to_tiles
from burnish.core.plan import Call, Plan, Spec, Step
from burnish.core.problem import Problem


@dataclass(frozen=True)
class Settings:
    """Every choice that makes one candidate. What is left out takes its default."""

    recipe: str = "direct"
    against: tuple[str, ...] = ()  # the nests that are fused, or not, against the model's advice
    schedules: Mapping[str, Schedule] = field(default_factory=dict)  # by kernel

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"against": list(self.against)}

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> Settings:
        schedules = {name: Schedule(**knobs) for name, knobs in data["schedules"].items()}
        return Settings(data["recipe"], tuple(data["against"]), schedules)


@dataclass(frozen=True)
class Scheduled:
    """One kernel. `nest` is what was scheduled, of which `program` may be only the first stage."""

    name: str
    nest: Nest
    program: Program


@dataclass(frozen=True)
class Compiled:
    plan: Plan
    kernels: tuple[Scheduled, ...]
    choices: tuple[str, ...]  # what `Settings.against` may name


def compile_problem(problem: Problem, settings: Settings) -> Compiled:
    reference, device, model = problem.reference, problem.device, model_of(problem.device)
    lowering = Lowering(device, problem.precision, settings.recipe)
    steps: list[Step] = []
    kernels: list[Scheduled] = []
    choices: list[str] = []
    for piece in _pieces(problem, settings):
        if isinstance(piece, Call):
            steps.append(piece)
            continue
        fusion = fuse(lower(piece, lowering), piece.outputs, lowering.apart, model, settings.against)
        scheduled = [stage for nest in fusion.kernels for stage in _stages(nest.name, nest, model, settings)]
        steps += [launch_of(kernel.program, device) for kernel in scheduled]
        kernels += scheduled
        choices += fusion.choices
    where = reference.specs[reference.outputs[0]].device
    specs = {buffer.name: _spec(buffer, where) for kernel in kernels for buffer in kernel.program.nest.writes}
    plan = replace(reference, steps=tuple(steps), specs=specs | dict(reference.specs)).renamed({})
    return Compiled(plan, tuple(kernels), tuple(choices))


def _pieces(problem: Problem, settings: Settings) -> list[Call | Plan]:
    if settings.recipe != LIBRARY:
        return [problem.reference]
    parts = partition(problem.reference, problem.device, lower_matmuls=False)
    return [part if isinstance(part, Call) else in_place_of(part, part.reference) for part in parts]


def _stages(name: str, nest: Nest, model: Model, settings: Settings) -> Iterator[Scheduled]:
    schedule = settings.schedules.get(name) or model.default(nest)
    unrolled = model.unrolled(nest, schedule)
    tilings = model.tilings(unrolled, schedule)
    first, second = in_stages(unrolled, tilings, name)
    yield Scheduled(name, nest, to_tiles(first, schedule, tilings))
    if second:
        yield from _stages(f"{name}_rest", second, model, settings)


def _spec(buffer: Buffer, device: str) -> Spec:
    return Spec(tuple(n.size for n in buffer.shape), tuple(n.size for n in buffer.strides), buffer.dtype, device)
