"""Runs an exported model: no Python of the model's own, and no Dynamo."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from burnish.capture import State
from burnish.core.errors import BurnishError
from burnish.core.plan import Spec
from burnish.core.tree import builder, is_plain_tensor
from burnish.engines.buckets import UNTRACED, nearest, remembering
from burnish.engines.runner import Runner, divide
from burnish.runtime.guards import size_reader
from burnish.runtime.optimized import Miss
from burnish.runtime.overlap import OVERLAP, overlap_test
from burnish.runtime.recipe import Graph, Recipe
from burnish.runtime.shelf import Shelf


class ExportEngine:
    def __init__(self, model: Callable[..., Any], recipe: Recipe, classes: Mapping[str, type]) -> None:
        self._model, self._recipe, self._classes = model, recipe, classes
        self._sizes_of = size_reader(recipe.contract) if recipe.contract.ranges else None
        self.refresh()

    def __call__(self, tensors: Sequence[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any], miss: Miss) -> Any:
        sizes = self._sizes_of and self._sizes_of(tensors)
        bound = self._choose(sizes) if sizes else self._bound[0]
        if bound is None or (bound.overlaps and not bound.is_apart(tensors, sizes)):
            miss(OVERLAP if bound else UNTRACED)
            return self._model(*args, **kwargs)
        inputs = (*tensors, *bound.written, sizes) if sizes else (*tensors, *bound.written)
        return bound.results(bound.runner(inputs))

    def needs_gradients(self) -> bool:
        return any(tensor.requires_grad for tensor in self._held)

    def refresh(self) -> None:
        tensors, graphs = State(self._model).tensors, self._recipe.graphs.values()
        shelf = Shelf() if len(graphs) > 1 else None
        bound = {id(graph): self._bind(graph, tensors, shelf) for graph in graphs}
        self._bound = list(bound.values())
        self._held = list({id(tensor): tensor for each in self._bound for tensor in each.held}.values())
        self._choose = remembering(lambda sizes: bound.get(id(nearest(graphs, sizes))))

    def _bind(self, graph: Graph, tensors: Mapping[str, Tensor], shelf: Shelf | None) -> _Bound:
        plan, export = graph.plan, graph.export or self._recipe.export
        assert export is not None
        count = len(plan.inputs) - len(export.held)
        names = plan.inputs[count:]
        held = [_find(tensors, paths, plan.specs[name]) for paths, name in zip(export.held, names, strict=True)]
        # A detached tensor keeps the memory that kernels expect, even if the model is then cast or moved.
        weights, others = divide(graph, [*[None] * count, *(tensor.detach() for tensor in held)])  # type: ignore[list-item]
        runner = Runner(graph, self._recipe.device, weights, shelf, proven=True)
        return _Bound(runner, held, others[count:], overlap_test(plan), builder(export.results, self._classes))


@dataclass
class _Bound:
    """A graph, with the model's tensors."""

    runner: Runner
    held: list[Tensor]
    written: list[Tensor]  # those of them that a call passes
    overlaps: Callable[[Sequence[Tensor]], bool] | None
    results: Callable[[Sequence[Tensor]], Any]
    _apart: object = None  # the last call that was

    def is_apart(self, tensors: Sequence[Tensor], sizes: object) -> bool:
        """A cache comes again and again, and the weights do not move."""
        places = sizes, [tensor.data_ptr() for tensor in tensors]
        if places != self._apart and self.overlaps and self.overlaps([*tensors, *self.held]):
            return False
        self._apart = places
        return True


def _find(tensors: Mapping[str, Tensor], paths: Sequence[str], spec: Spec) -> Tensor:
    def misfit(fault: str) -> BurnishError:
        return BurnishError(f"The model does not fit the plan: {fault}. Optimise the model again.")

    for path in paths:
        if path not in tensors:
            raise misfit(f"it has no tensor {path}")
        if not is_plain_tensor(tensors[path]) or Spec.of(tensors[path]) != spec:
            raise misfit(
                f"{path} is not {spec.dtype} of shape {spec.shape} and strides {spec.strides} on {spec.device}"
            )
        if tensors[path].data_ptr() != tensors[paths[0]].data_ptr():
            raise misfit(f"{path} is no longer tied to {paths[0]}")
    return tensors[paths[0]]
