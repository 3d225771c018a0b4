"""From the symbolic sizes of a graph of Dynamo's, which mostly have no upper bound, to the ranges of `dynamic=`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, fx

from burnish.backend import internals
from burnish.capture.internals import example_of

_HEADROOM = 2  # over the power of two above the size that was met. A larger call costs another search.


@dataclass(frozen=True)
class Size:
    places: list[tuple[int, int]]  # positions among the graph's inputs, and dimensions
    low: int  # as far as Dynamo's guards admit
    high: float


class Varying:
    def __init__(self, sizes: dict[Any, Size], numbers: dict[int, Any]) -> None:
        self.sizes = sizes  # by symbol
        self.numbers = numbers  # the results that are no tensors, by position, in those symbols
        self._numbers_at = lru_cache(1024)(self._evaluated)

    @staticmethod
    def of(graph: fx.Graph) -> Varying | None:
        """None unless each size that varies is a symbol, and a dimension of an argument."""
        sizes: dict[Any, Size] = {}
        for position, node in enumerate(graph.find_nodes(op="placeholder")):
            for dim, size in enumerate(example.shape if isinstance(example := example_of(node), Tensor) else ()):
                if (symbol := expression_of(size)) is not None:
                    if not symbol.is_Symbol or internals.is_held(node):
                        return None
                    sizes.setdefault(symbol, Size([], *internals.bounds(size))).places.append((position, dim))
        results: Any = graph.output_node().args[0]
        expressions = {position: expression_of(example_of(node)) for position, node in enumerate(results) if node}
        numbers = {at: x for at, x in expressions.items() if x is not None and x.free_symbols <= sizes.keys()}
        return Varying(sizes, numbers) if sizes else None

    def read(self, inputs: Sequence[Any]) -> tuple[int, ...]:
        return tuple([inputs[size.places[0][0]].shape[size.places[0][1]] for size in self.sizes.values()])

    def ceilings(self, inputs: Sequence[Any], earlier: Sequence[int]) -> tuple[int, ...]:
        """How far to optimise each: to the user's own bound, or else well beyond this call."""
        found = []
        for number, (size, met) in enumerate(zip(self.sizes.values(), self.read(inputs), strict=True)):
            marked = [internals.marked_maximum(inputs[position], dim) for position, dim in size.places]
            wanted = next(filter(None, marked), _HEADROOM << (met - 1).bit_length())
            is_covered = earlier and met <= earlier[number]
            found.append(earlier[number] if is_covered else int(max(met, min(wanted, size.high))))
        return tuple(found)

    def patterns(self, inputs: Sequence[Any], arguments: list[int], ceilings: Sequence[int]) -> dict[Any, str]:
        dims = {position: ["_"] * inputs[position].ndim for size in self.sizes.values() for position, _ in size.places}
        for (symbol, size), ceiling in zip(self.sizes.items(), ceilings, strict=True):
            for position, dim in size.places:
                dims[position][dim] = f"{symbol}={size.low}..{ceiling}"
        return {arguments.index(position): ", ".join(names) for position, names in dims.items()}

    def completed(self, call: Callable[[], Sequence[Any]], inputs: Sequence[Any]) -> Sequence[Any]:
        """A plan returns tensors alone."""
        numbers, results = self._numbers_at(self.read(inputs)), call()
        return [numbers.get(position, result) for position, result in enumerate(results)]

    def _evaluated(self, sizes: tuple[int, ...]) -> dict[int, Any]:
        values = {at: each.subs(zip(self.sizes, sizes, strict=True)) for at, each in self.numbers.items()}
        return {at: (bool if x.is_Boolean else int if x.is_Integer else float)(x) for at, x in values.items()}


def expression_of(value: Any) -> Any:
    """None for a value that does not vary."""
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool)
    return value.node.expr if is_symbolic and value.node.expr.free_symbols else None
