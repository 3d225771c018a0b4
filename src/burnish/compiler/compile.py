"""The compiler from end to end: lower, fuse, schedule, tile, emit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from burnish.compiler.emit import launch_of
from burnish.compiler.fuse import fuse
from burnish.compiler.ir.nest import Nest
from burnish.compiler.lower import Lowering, lower
from burnish.compiler.regions import assemble, partition
from burnish.compiler.schedule import Model, Schedule, model_of
from burnish.compiler.schedule.stages import in_stages
from burnish.compiler.tiles import Program, to_tiles
from burnish.core.plan import Plan, Spec
from burnish.core.problem import Problem, Region

LIBRARY = "library"  # the recipe that leaves a matmul to PyTorch, and compiles what lies around it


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
    runs_once: bool  # it reads only frozen weights


@dataclass(frozen=True)
class Compiled:
    plan: Plan
    kernels: tuple[Scheduled, ...]
    choices: tuple[str, ...]  # what `Settings.against` may name


def compile_problem(problem: Problem, settings: Settings) -> Compiled:
    if settings.recipe != LIBRARY:
        return _compile(problem, settings, prefix="")
    parts = partition(problem.reference, problem.device, lower_matmuls=False)
    references = {part.reference.key: part.reference for part in parts if isinstance(part, Region)}
    pieces = {
        key: _compile(replace(problem, reference=reference), settings, prefix=f"{number}/")
        for number, (key, reference) in enumerate(references.items())
    }
    return Compiled(
        assemble(problem.reference, parts, {key: piece.plan for key, piece in pieces.items()}),
        tuple(kernel for piece in pieces.values() for kernel in piece.kernels),
        tuple(choice for piece in pieces.values() for choice in piece.choices),
    )


def _compile(problem: Problem, settings: Settings, prefix: str) -> Compiled:
    reference, device, model = problem.reference, problem.device, model_of(problem.device)
    lowering = lower(reference, Lowering(device, problem.precision, settings.recipe))
    against = [name.removeprefix(prefix) for name in settings.against]
    fusion = fuse(lowering.nests, reference.outputs, lowering.layouts, model.pays, against)

    fixed = set(reference.weights if problem.frozen else ())
    kernels: list[Scheduled] = []
    for nest in fusion.kernels:
        runs_once = problem.frozen and all(buffer.name in fixed for buffer in nest.reads)
        fixed.update(buffer.name for buffer in nest.writes if runs_once)
        kernels += _stages(prefix + nest.name, nest, runs_once, model, settings)

    # Temporaries live where the outputs do.
    where = reference.specs[reference.outputs[0]].device
    specs = {
        buffer.name: Spec(
            tuple(n.size for n in buffer.shape), tuple(n.size for n in buffer.strides), buffer.dtype, where
        )
        for kernel in kernels
        for buffer in kernel.program.nest.writes
    }
    launches = tuple(launch_of(kernel.program, device) for kernel in kernels)
    plan = replace(reference, steps=launches, specs=specs | dict(reference.specs)).renamed({})
    return Compiled(plan, tuple(kernels), tuple(prefix + choice for choice in fusion.choices))


def _stages(name: str, nest: Nest, runs_once: bool, model: Model, settings: Settings) -> Iterator[Scheduled]:
    schedule = settings.schedules.get(name) or model.default(nest)
    tilings = model.tilings(nest, schedule)
    first, second = in_stages(nest, tilings, label=name.rpartition("/")[2])
    yield Scheduled(name, nest, to_tiles(first, schedule, tilings), runs_once)
    if second:
        yield from _stages(f"{name}_rest", second, runs_once, model, settings)
