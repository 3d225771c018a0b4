"""Runs a model under Dynamo, with plans for ranges of sizes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from burnish.capture import Inexpressible, Piece, Pieces
from burnish.capture.split import Function
from burnish.core.plan import Spec
from burnish.core.sizes import Sizes, Variant, fits, varies
from burnish.engines.buckets import UNTRACED, nearest, remembering
from burnish.engines.dynamo import UNSEEN, DynamoEngine
from burnish.runtime.guards import size_reader
from burnish.runtime.optimized import Miss
from burnish.runtime.overlap import OVERLAP
from burnish.runtime.recipe import Graph, Recipe


class VaryingEngine(DynamoEngine):
    """A variant belongs to one of Dynamo's graphs if tracing that, as the variant was traced, gives the same plan."""

    def __init__(self, model: Callable[..., Any], recipe: Recipe, pieces: Pieces | None = None) -> None:
        super().__init__(model, recipe, pieces)
        self._sizes_of, self._call = size_reader(recipe.contract), threading.local()
        self._buckets: dict[Variant, list[Graph]] = {}
        for graph in recipe.graphs.values():
            assert graph.variant
            self._buckets.setdefault(graph.variant, []).append(graph)
        self._runs = {id(graph): self._run_of(graph) for graph in recipe.graphs.values()}

    def __call__(self, tensors: Sequence[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any], miss: Miss) -> Any:
        self._call.sizes = self._sizes_of(tensors)
        return self._interceptor(args, kwargs, miss)

    def _planned(self, piece: Piece) -> Function:
        if piece.outline in self._recipe.obstacles:
            return piece.eager
        numbers, examples = piece.numbers, piece.examples
        buckets = [
            (variant, graphs) for variant, graphs in self._buckets.items() if len(variant.inputs) == len(examples)
        ]
        buckets.sort(key=lambda each: (each[0].inputs, each[0].symbols) not in piece.traces)  # which cost no tracing

        @cache
        def belongs(number: int) -> bool:
            variant = buckets[number][0]
            try:
                return piece.traced(variant.inputs, variant.symbols)[1].key == variant.key
            except Inexpressible:
                return False

        @remembering
        def choices(sizes: Sizes) -> list[tuple[int, Graph]]:
            found = ((number, nearest(graphs, sizes)) for number, (_, graphs) in enumerate(buckets))
            return [(number, graph) for number, graph in found if graph]

        loose = [_loose(examples, variant) for variant, _ in buckets]
        known: set[int] = set()  # the variants whose other inputs have been seen to fit, as Dynamo's guards keep them

        def run(*inputs: Any) -> Sequence[Any]:
            sizes, reason = self._call.sizes, UNTRACED
            for number, graph in choices(sizes):
                wanted = buckets[number][0].inputs
                asked = loose[number] if number in known else range(len(inputs))
                reason = UNSEEN
                if all(fits(inputs[at], wanted[at], sizes) for at in asked) and belongs(number):
                    known.add(number)
                    results = self._runs[id(graph)]([value for value in inputs if type(value) is not int], sizes)
                    if results is not None:
                        return [each.shape[1] if at in numbers else each for at, each in enumerate(results)]
                    reason = OVERLAP
                    break
            self._interceptor.missed(reason)
            return piece.eager(*inputs)

        return run


def _loose(examples: Sequence[Any], variant: Variant) -> list[int]:
    """The inputs that may change between calls without Dynamo's noticing, or that must change with the sizes."""

    def is_loose(example: Any, wanted: Any) -> bool:
        if not isinstance(example, Tensor) or not isinstance(wanted, Spec):
            return True
        return varies(wanted) or any(isinstance(size, torch.SymInt) for size in (*example.shape, *example.stride()))

    return [at for at, pair in enumerate(zip(examples, variant.inputs, strict=True)) if is_loose(*pair)]
