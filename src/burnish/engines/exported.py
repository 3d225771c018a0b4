"""Runs an exported model: no Python of the model's own, and no Dynamo."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from burnish.capture import State
from burnish.core.errors import BurnishError
from burnish.core.plan import Spec
from burnish.core.tree import builder, is_plain_tensor
from burnish.engines.runner import Runner, divide
from burnish.runtime.optimized import Miss
from burnish.runtime.overlap import OVERLAP, overlap_test
from burnish.runtime.recipe import Recipe


class ExportEngine:
    def __init__(self, model: Callable[..., Any], recipe: Recipe, classes: Mapping[str, type]) -> None:
        assert recipe.export is not None
        self._model, self._device, self._paths = model, recipe.device, recipe.export.held
        (self._graph,) = recipe.graphs.values()
        self._results = builder(recipe.export.results, classes)
        self._overlaps = overlap_test(self._graph.plan)
        self._held: list[Tensor] = []
        self.refresh()

    def __call__(self, tensors: Sequence[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any], miss: Miss) -> Any:
        if self._overlaps and self._overlaps([*tensors, *self._held]):
            miss(OVERLAP)
            return self._model(*args, **kwargs)
        return self._results(self._runner((*tensors, *self._written)))

    def needs_gradients(self) -> bool:
        return any(tensor.requires_grad for tensor in self._held)

    def refresh(self) -> None:
        plan = self._graph.plan
        count = len(plan.inputs) - len(self._paths)
        tensors = State(self._model).tensors
        held = [
            _find(tensors, paths, plan.specs[name])
            for paths, name in zip(self._paths, plan.inputs[count:], strict=True)
        ]
        # A detached tensor keeps the memory that kernels expect, even if the model is then cast or moved.
        weights, others = divide(self._graph, [*[None] * count, *(tensor.detach() for tensor in held)])  # type: ignore[list-item]
        self._runner, self._held, self._written = Runner(self._graph, self._device, weights), held, others[count:]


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
