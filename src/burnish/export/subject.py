"""A recipe that can stand without its model's Python, cut into one `prepare` and a run for each graph."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from burnish.core.errors import BurnishError
from burnish.core.literal import LITERAL
from burnish.core.plan import Call, Plan, Spec, Step, digest
from burnish.core.report import Report
from burnish.core.sizes import dense_order, spec_at
from burnish.core.tree import Tree
from burnish.runtime import validation
from burnish.runtime.hoist import hoist
from burnish.runtime.recipe import Export, Graph, Recipe

Paths = tuple[str, ...]


@dataclass(frozen=True)
class Run:
    """Its plan takes the tensors of the arguments, and then the results of `prepare` that `held` numbers."""

    graph: Graph
    plan: Plan
    held: tuple[int, ...]
    results: Tree


class Subject:
    def __init__(self, recipe: Recipe, report: Report) -> None:
        if obstacle := _obstacle(recipe, report):
            raise BurnishError(f"The bundle cannot be exported: {obstacle}")
        assert recipe.export
        self.recipe, self.report = recipe, report
        self.weights: dict[Paths, Spec] = {}  # the inputs of `prepare`
        self.written: set[Paths] = set()  # those of them that a call writes to
        self._steps: dict[str, Step] = {}
        self._specs: dict[str, Spec] = {}
        self._outputs: dict[str, int] = {}
        self.runs = [self._run(graph, graph.export or recipe.export) for graph in recipe.graphs.values()]
        inputs = tuple(map(digest, self.weights))
        self.prepare = Plan(inputs, tuple(self._steps.values()), tuple(self._outputs), self._specs, inputs)

    @property
    def libraries(self) -> list[str]:
        """Those of the custom operators that the model calls."""
        return sorted({op.partition(".")[0] for op in _operators(self.recipe)} - {"aten", "prims"})

    def _run(self, graph: Graph, export: Export) -> Run:
        """A prepared value is named after how it was made, so that buckets share what they prepare alike."""
        validation.check(plan := graph.plan)
        count = len(plan.inputs) - len(export.held)
        held = dict(zip(plan.inputs[count:], export.held, strict=True))
        self.weights |= {paths: plan.specs[name] for name, paths in held.items()}
        self.written |= {paths for name, paths in held.items() if name not in plan.weight_set}
        names = {name: digest(paths) for name, paths in held.items()}
        prepare, run = hoist(plan)
        for step in prepare.steps:
            names |= {name: str(place) for place, name in enumerate(step.writes)}
            made = digest(step.renamed(names.__getitem__), [plan.specs.get(name) for name in step.writes])
            names |= {name: made + names[name] for name in step.writes}
            self._steps.setdefault(made, step.renamed(names.__getitem__))
        self._specs |= {new: plan.specs[old] for old, new in names.items() if old in plan.specs}
        places = tuple(self._outputs.setdefault(names[name], len(self._outputs)) for name in run.inputs[count:])
        return Run(graph, _with_flat_tiles(replace(run, weights=())), places, export.results)


def _with_flat_tiles(plan: Plan) -> Plan:
    """What only kernels touch has one dimension, if one of its own counts tiles of a size that varies.

    PyTorch asks whether each dimension is 1, and so would hold an exported program to one tile, or to several.
    """
    seen = {*plan.inputs, *plan.outputs}
    for step in plan.steps:
        seen.update((*step.reads, *step.writes) if isinstance(step, Call) else chain(*step.resumed))
    largest = {symbol.name: symbol.high for symbol in plan.symbols}

    def flat(spec: Spec) -> Spec:
        at: Any = spec_at(spec, largest)
        if not any("//" in str(size) for size in spec.shape) or dense_order(at.shape, at.strides) is None:
            return spec
        return replace(spec, shape=("*".join(f"({size})" for size in spec.shape),), strides=(1,))

    return replace(plan, specs={name: spec if name in seen else flat(spec) for name, spec in plan.specs.items()})


def _operators(recipe: Recipe) -> set[str]:
    steps = (step for graph in recipe.graphs.values() for step in graph.plan.steps)
    return {step.op for step in steps if isinstance(step, Call)} - {LITERAL}


def _obstacle(recipe: Recipe, report: Report) -> str | None:
    if report.quantisation:
        return "it holds quantised weights, which only `burnish.load` reads."
    if not recipe.kernels:
        if report.winner != "burnish":
            return f"{report.winner} won the race, so it holds no kernels. To have them anyway, optimise with --force."
        return "none of Burnish's kernels is in its plan."
    if not recipe.frozen:
        return "it is live, and so runs the model's own Python at each call. Optimise with frozen=True, or no --live."
    if not recipe.export:
        return " ".join(["the model was not traced whole. Export a submodule that can be.", *report.notes])
    if recipe.skipping:
        return "it skips padding, which only `burnish.load` does. Optimise without skip_padding."
    if kernel := next((kernel for kernel in recipe.kernels if kernel.language == "cuda"), None):
        return f"its kernel {kernel.name!r} is CUDA C++, and an export builds only Triton and C++."
    if recipe.contract.function_modes:
        return "it was made under a default device or a torch function mode. Optimise without that."
    if own := [op for op in _operators(recipe) if op.startswith("burnish")]:
        return f"it calls {min(own)}, which only Burnish has."
    return None
