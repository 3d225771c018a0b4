"""Runs a model under Dynamo, which guards its Python state: with Burnish's plans, or with Inductor's."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from burnish.capture import Interceptor, Piece, Pieces, Scope, State, autocast, compiled
from burnish.capture.split import Function
from burnish.core.joint import Joint
from burnish.core.plan import Spec
from burnish.core.sizes import Sizes
from burnish.engines.runner import Runner, divide
from burnish.engines.training import Trainable
from burnish.runtime.guards import GRADIENTS
from burnish.runtime.optimized import Engine, Miss
from burnish.runtime.overlap import OVERLAP, overlap_test
from burnish.runtime.recipe import Baseline, Graph, Recipe
from burnish.runtime.shelf import Shelf
from burnish.runtime.skipping import unskipped

UNSEEN = (
    "the model now does something else than when it was optimised "
    "(an attribute, a hook, a layer's mode, `requires_grad`, a number or size taken from a tensor, or a branch differs)"
)
NO_GRAPH = "Dynamo finds no graph in the model as it now is, perhaps for a hook"


class UnderDynamo:
    _interceptor: Interceptor
    needs_gradients: Callable[[], bool]

    def __call__(self, tensors: Sequence[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any], miss: Miss) -> Any:
        return self._interceptor(args, kwargs, miss)

    def renew(self) -> None:
        """The calls that checked it must not use up the tracing that the user's calls are allowed."""
        self._interceptor.renew()


class DynamoEngine(UnderDynamo):
    """Each graph that Dynamo finds is looked up among the recipe's. `pieces` may hold those of an earlier capture."""

    def __init__(self, model: Callable[..., Any], recipe: Recipe, pieces: Pieces | None = None) -> None:
        self.needs_gradients = _gradient_test(model, asks_modules=False)  # `_bind` hears of a replaced weight
        self._recipe = recipe
        varies, trains = bool(recipe.contract.ranges), recipe.contract.trains
        self._pieces = pieces or Pieces(model, recipe.frozen, self._bind, nullcontext, varies, trains)
        self._interceptor = self._pieces.interceptor
        self._runners: dict[tuple[Any, ...], tuple[Runner, list[Tensor]]] = {}
        self._shelf = Shelf() if recipe.contract.ranges else None
        self._pieces.rebind(self._bind)

    def refresh(self) -> None:
        if self._recipe.frozen:
            self._runners.clear()
            self._shelf = self._shelf and Shelf()

    def _bind(self, piece: Piece) -> Function:
        return self._missing(piece, GRADIENTS) if piece.needs_gradients else self._as_planned(piece)

    def _as_planned(self, piece: Piece) -> Function:
        if piece.obstacle:
            return piece.eager if piece.obstacle in self._recipe.obstacles else self._missing(piece, UNSEEN)
        return self._planned(piece)

    def _planned(self, piece: Piece) -> Function:
        if piece.plan is None or (graph := self._recipe.graphs.get(piece.plan.key)) is None:
            return self._missing(piece, UNSEEN)
        run, fall_back = self._run_of(graph), self._missing(piece, OVERLAP)
        return lambda *inputs: fall_back(*inputs) if (results := run(inputs)) is None else results

    def _missing(self, piece: Piece, reason: str) -> Function:
        def run(*inputs: Any) -> Sequence[Any]:
            self._interceptor.missed(reason)
            return piece.eager(*inputs)

        return run

    def _run_of(self, graph: Graph) -> Callable[..., Sequence[Any] | None]:
        """A function of its tensors, and of the sizes if those vary. It gives None for tensors that overlap."""
        overlaps = overlap_test(graph.plan)
        live = None if self._recipe.frozen else Runner(graph, self._recipe.device, None, proven=True)

        def run(tensors: Sequence[Tensor], *sizes: Sizes) -> Sequence[Any] | None:
            if overlaps and overlaps(tensors):
                return None
            if live:
                return live((*tensors, *sizes))
            weights, others = divide(graph, tensors)
            return self._prepared(graph, weights)((*others, *sizes))

        return run

    def _prepared(self, graph: Graph, weights: list[Tensor]) -> Runner:
        """Equal layers share a graph, so it is prepared once for each set of weights that it meets."""
        key = (id(graph), *map(id, weights))
        if key not in self._runners:  # the weights must live for their ids to hold
            self._runners[key] = Runner(graph, self._recipe.device, weights, self._shelf, proven=True), weights
        return self._runners[key][0]


class TrainingEngine(DynamoEngine):
    """A backward hook on a module makes Dynamo give up on the model, with no guard that would tell when it is gone."""

    def __init__(self, model: Callable[..., Any], recipe: Recipe, pieces: Pieces | None = None) -> None:
        self._call = threading.local()
        super().__init__(model, recipe, pieces)

    def __call__(self, tensors: Sequence[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any], miss: Miss) -> Any:
        self._call.met_a_graph = False
        results = self._interceptor(args, kwargs, miss)
        if not self._call.met_a_graph:
            self._interceptor.missed(NO_GRAPH)
            self._interceptor.start_afresh()
        return results

    def _bind(self, piece: Piece) -> Function:
        run = self._trained(piece, piece.joint) if piece.joint else self._as_planned(piece)

        def noted(*inputs: Any) -> Sequence[Any]:
            self._call.met_a_graph = True
            return run(*inputs)

        return noted

    def _trained(self, piece: Piece, joint: Joint) -> Function:
        if joint.key not in self._recipe.graphs:
            return self._missing(piece, UNSEEN)
        run, fall_back = Trainable(joint, self._recipe, self._interceptor.listener), self._missing(piece, OVERLAP)
        return lambda *inputs: fall_back(*inputs) if (results := run(*inputs)) is None else results


class CompileEngine(UnderDynamo):
    def __init__(
        self, model: Callable[..., Any], baseline: Baseline, compiling: Scope = nullcontext, specs: Sequence[Spec] = ()
    ) -> None:
        self.needs_gradients = _gradient_test(model)
        self._model, self._baseline, self._specs = model, baseline, specs
        self._interceptor = compiled(model, baseline.mode, baseline.freezing, compiling=compiling, specs=specs)

    def refresh(self) -> None:
        if self._baseline.freezing:  # the old weights are constants of the compiled code
            self._interceptor = compiled(self._model, self._baseline.mode, freezing=True, specs=self._specs)


class EagerEngine:
    """For PyTorch with a precision that its flags do not give."""

    def __init__(self, model: Callable[..., Any]) -> None:
        self._model = model
        self.needs_gradients = _gradient_test(model)

    def __call__(self, tensors: Sequence[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any], miss: Miss) -> Any:
        return self._model(*args, **kwargs)

    def refresh(self) -> None:
        pass


def _gradient_test(model: Callable[..., Any], asks_modules: bool = True) -> Callable[[], bool]:
    """Whether any weight needs gradients. Asking the modules is slower, and finds a parameter that was replaced."""
    state = State(model)
    modules = [value for value in state.values if asks_modules and isinstance(value, nn.Module)]
    inner = {id(child) for module in modules for child in module.children()}
    outermost = [weakref.ref(module) for module in modules if id(module) not in inner]
    known = [weakref.ref(tensor) for tensor in state.tensors.values()]

    def weights() -> Iterator[Tensor | None]:
        yield from (weight() for weight in known)
        yield from (each for found in outermost if (module := found()) is not None for each in module.parameters())

    return lambda: any(weight is not None and weight.requires_grad for weight in weights())


def renew(engine: Engine | None) -> None:
    if engine and isinstance(inner := unskipped(engine), UnderDynamo):
        inner.renew()


def baseline_model(model: Callable[..., Any], recipe: Recipe) -> Callable[..., Any]:
    return autocast(model, recipe.device.kind) if recipe.baseline and recipe.baseline.autocast else model


def baseline_engine(model: Callable[..., Any], recipe: Recipe, compiling: Scope = nullcontext) -> Engine:
    assert recipe.baseline
    model = baseline_model(model, recipe)
    if recipe.baseline.mode == "eager":
        return EagerEngine(model)
    return CompileEngine(model, recipe.baseline, compiling, recipe.contract.specs)
