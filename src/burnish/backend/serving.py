"""Runs one graph of Dynamo's, and optimises it when a call needs that.

Dynamo gives one graph to all modules of a kind, and to all sizes once they have varied. So a graph has a *variant* for
each set of numbers, which is optimised for ranges of sizes, and is *joined* to each set of weights as a bundle is.
"""

from __future__ import annotations

import operator
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, fx, nn

import burnish
from burnish.backend import internals
from burnish.backend.graph import Graph
from burnish.backend.settings import Settings
from burnish.backend.training import Trained
from burnish.backend.varying import Varying
from burnish.core.errors import BurnishError, FallbackWarning
from burnish.core.report import Report
from burnish.runtime.guards import GRADIENTS
from burnish.runtime.misses import Misses
from burnish.runtime.optimized import Optimized

MOST_VARIANTS = 8  # as many as Dynamo itself compiles
MOST_JOINS = 1024  # far more than any model has layers
TOO_MANY_VARIANTS = (
    f"its graph has met more than {MOST_VARIANTS} sets of sizes and numbers, and is optimised for no more"
)
TOO_MANY_JOINS = "the parameters of its graph keep being replaced"

_FAILS_ON_THE_EXAMPLE = "The model fails on the example"
_UNOPTIMISED = "its graph cannot be optimised ({})"
_PINNED = "Burnish optimises a graph for each of its shapes in turn, since a range of them does not work: {}."
_OPTIMISING = threading.RLock()  # it borrows the generators and the device, which belong to the process


@dataclass
class Ledger:
    reports: list[Report] = field(default_factory=list)
    counts: list[Counter[str]] = field(default_factory=list)


class Joined:
    """An optimised model, and the memory of the weights that it reads."""

    def __init__(self, fast: Optimized, weights: Sequence[Tensor], forget: Callable[[Any], Any]) -> None:
        self.addresses = _addresses(weights)
        self._fast = fast
        self._writes = _writes(weights) if fast.report.frozen else None
        self._mourners = [weakref.ref(weight, forget) for weight in weights if isinstance(weight, nn.Parameter)]

    def __call__(self, arguments: Sequence[Any], weights: Sequence[Tensor]) -> Any:
        """A backend never sees the modules, so it hears of `load_state_dict` by the writes that PyTorch counts."""
        if self._writes is None:
            return self._fast(*arguments)
        if _writes(weights) != self._writes:
            self._fast.refresh()
        results = self._fast(*arguments)
        self._writes = _writes(weights)  # with the graph's own, which need no refreshing
        return results


@dataclass
class Variant:
    weights: list[int]  # positions among the graph's inputs
    arguments: list[int]
    ceilings: tuple[int, ...]  # of the sizes that vary
    bundle: TemporaryDirectory[str] = field(default_factory=TemporaryDirectory)
    joined: dict[Hashable, Joined] = field(default_factory=dict)  # by the identity of the parameters

    def find(self, inputs: Sequence[Any]) -> Callable[[], Any] | None:
        weights = [inputs[position] for position in self.weights]
        joined = self.joined.get(_identity(weights))
        if joined is None or joined.addresses != _addresses(weights):
            return None
        return partial(joined, [inputs[position] for position in self.arguments], weights)

    def moved(self, inputs: Sequence[Any]) -> set[int]:
        """The weights that lie elsewhere than when these same parameters last came."""
        weights = [inputs[position] for position in self.weights]
        joined = self.joined.get(_identity(weights))
        places = zip(self.weights, joined.addresses, _addresses(weights), strict=True) if joined else ()
        return {position for position, before, now in places if before != now}

    def join(self, fast: Optimized, inputs: Sequence[Any]) -> None:
        weights = [inputs[position] for position in self.weights]
        key, table = _identity(weights), self.joined
        table[key] = Joined(fast, weights, lambda _: table.pop(key, None))


class Server:
    def __init__(self, module: fx.GraphModule, settings: Settings, ledger: Ledger) -> None:
        self._settings, self._ledger = settings, ledger
        self._pinned = Graph(module, None)
        varying = None if settings.llm else Varying.of(module.graph)  # an agent writes for one shape
        self._graph = Graph(module, varying) if varying else self._pinned
        self._misses = Misses(settings.on_miss)
        self._variants: dict[Hashable, Variant | str] = {}  # a text says why there is none
        self._trained: dict[Hashable, Trained | str] = {}
        self._restless: set[int] = set()  # held by the model and yet replaced, as a cache is: they are arguments
        self._joins = 0
        ledger.counts.append(self._misses.counts)

    def __call__(self, *inputs: Any) -> Any:
        trains = self._graph.records_gradients
        found = self._for_training(inputs) if trains else self._find(inputs) or self._prepare(inputs)
        if isinstance(found, str):
            self._misses.record(found)
            return self._graph.eager(*inputs)
        with torch.set_grad_enabled(trains):
            results = found()
        torch.set_grad_enabled(self._graph.closing_grad_mode)
        return results

    def _for_training(self, inputs: Sequence[Any]) -> Callable[[], Any] | str:
        comes_back = torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in inputs)
        if not (self._settings.train and comes_back):
            return GRADIENTS
        if (key := self._pinned.signature(inputs)) not in self._trained:
            with _OPTIMISING:
                if len(self._trained) >= MOST_VARIANTS and key not in self._trained:
                    return TOO_MANY_VARIANTS
                self._trained[key] = self._trained.get(key) or self._trained_for(inputs)
        return found if isinstance(found := self._trained[key], str) else partial(found, inputs)

    def _trained_for(self, inputs: Sequence[Any]) -> Trained | str:
        try:
            trained = Trained(self._pinned, inputs, self._settings)
        except BurnishError as error:  # if the fault is the model's, it shows again in eager
            return _UNOPTIMISED.format(error)
        self._ledger.reports.append(trained.fast.report)
        self._ledger.counts.append(trained.fast.fallbacks)
        return trained

    def _find(self, inputs: Sequence[Any]) -> Callable[[], Any] | str | None:
        key, varying = self._graph.signature(inputs), self._graph.varying
        variant = self._variants.get(key, None if len(self._variants) < MOST_VARIANTS else TOO_MANY_VARIANTS)
        if not isinstance(variant, Variant):
            return variant
        call = variant.find(inputs) if self._covers(variant, inputs) else None
        return partial(varying.completed, call, inputs) if call and varying and varying.numbers else call

    def _covers(self, variant: Variant, inputs: Sequence[Any]) -> bool:
        return not (varying := self._graph.varying) or all(map(operator.le, varying.read(inputs), variant.ceilings))

    def _prepare(self, inputs: Sequence[Any]) -> Callable[[], Any] | str:
        with _OPTIMISING:
            while not (found := self._find(inputs)):  # another thread may have done the work meanwhile
                if self._joins >= MOST_JOINS:
                    return TOO_MANY_JOINS
                key = self._graph.signature(inputs)
                try:
                    self._variants[key] = self._serving(inputs, self._variants.get(key))
                except BurnishError as error:
                    if error.__cause__ and str(error).startswith(_FAILS_ON_THE_EXAMPLE):
                        raise error.__cause__ from None  # as a bad index is in eager; the next call may be good
                    if self._graph.varying:  # Dynamo's guards may admit only some sizes of a range
                        self._graph, self._variants = self._pinned, {}
                        warnings.warn(_PINNED.format(str(error).partition(". In ")[0]), FallbackWarning, stacklevel=3)
                    else:
                        self._variants[key] = _UNOPTIMISED.format(error)
        return found

    def _serving(self, inputs: Sequence[Any], known: Variant | str | None) -> Variant:
        """The known variant, joined to these weights; or a new one."""
        if not isinstance(known, Variant):
            return self._optimised(inputs, ())
        self._restless |= (moved := known.moved(inputs))
        if moved or not self._covers(known, inputs):
            return self._optimised(inputs, known.ceilings)
        return self._joined(known, burnish.load(known.bundle.name, self._graph.model(inputs, known.weights)), inputs)

    def _optimised(self, inputs: Sequence[Any], earlier_ceilings: Sequence[int]) -> Variant:
        graph, varying = self._graph, self._graph.varying
        weights = [position for position in graph.weights(inputs) if position not in self._restless]
        arguments, ceilings = graph.arguments(weights), varying.ceilings(inputs, earlier_ceilings) if varying else ()
        example = [inputs[position] for position in arguments]
        dynamic = varying.patterns(inputs, arguments, ceilings) if varying else None
        # PyTorch counts no writes to what was made under `inference_mode`, so nothing would tell of new values.
        frozen = self._settings.frozen and not any(inputs[position].is_inference() for position in weights)
        settings = replace(self._settings, frozen=frozen, train=False, memory=None)
        fast = burnish.optimize(graph.model(inputs, weights), example, dynamic=dynamic, **vars(settings))
        variant = Variant(weights, arguments, ceilings)
        fast.save(variant.bundle.name)
        self._ledger.reports.append(fast.report)
        return self._joined(variant, fast, inputs)

    def _joined(self, variant: Variant, fast: Optimized, inputs: Sequence[Any]) -> Variant:
        variant.join(fast, inputs)
        self._joins += 1
        self._ledger.counts.append(fast.fallbacks)
        return variant


def _identity(weights: Sequence[Tensor]) -> Hashable:
    return tuple([id(weight) for weight in weights if type(weight) is nn.Parameter])


def _addresses(weights: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, weights))


def _writes(weights: Sequence[Tensor]) -> list[int]:
    return list(map(internals.writes_to, weights))
