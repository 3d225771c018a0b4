"""Finds the rule for an operator. One that has none is spelled in others, by PyTorch's own decompositions."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch

from burnish.compiler.internals import TorchDispatchMode, decomposition_table, tree_leaves, tree_map
from burnish.compiler.ir.index import Index
from burnish.compiler.ir.values import COMPUTED_AS
from burnish.compiler.lower import (
    attention,
    convolution,
    elementwise,
    matmul,
    movement,
    pools,
    reductions,
    resampling,
    scans,
    unpacking,
)
from burnish.compiler.lower.site import Site, Tensor, Unsupported, require

RULES = (
    elementwise.RULES
    | movement.RULES
    | reductions.RULES
    | matmul.RULES
    | convolution.RULES
    | pools.RULES
    | resampling.RULES
    | scans.RULES
    | attention.RULES
    | unpacking.RULES
)

# A decomposition longer than this is an algorithm, and the library's own kernel for it will be better.
LONGEST_DECOMPOSITION = 40


def lower_operator(site: Site, operator: Any, args: Any, kwargs: Any, within: tuple[Any, ...] = ()) -> list[Tensor]:
    """The leading results of a call. `within` holds the operators whose decompositions led here."""
    name = str(operator.overloadpacket)
    may_draw = (
        torch.Tag.nondeterministic_seeded in operator.tags and name not in attention.RULES
    )  # those refuse dropout
    require(not operator._schema.is_mutable and not may_draw)
    require(not any(isinstance(leaf, complex) for leaf in tree_leaves((args, kwargs))))
    if rule := RULES.get(name):
        with suppress(Unsupported):
            results = rule(site, *args, **kwargs)
            results = [results] if isinstance(results, Tensor) else list(results)
            # Formulas run when an element is asked for, and that is when some of them refuse.
            for result in results:
                result[result.anywhere]
            return results
    require(name not in resampling.RULES)  # their decompositions do not always read the elements that eager reads
    require(operator in decomposition_table and operator not in within and not operator.is_view)
    return _Decomposition(site, (*within, operator)).of(operator, args, kwargs)


class _Decomposition(TorchDispatchMode):
    """Runs a decomposition on tensors that have no data, and lowers each operator that it calls."""

    def __init__(self, site: Site, within: tuple[Any, ...]) -> None:
        super().__init__()
        self._site, self._within, self._calls = site, within, 0
        self._lowered: dict[int, tuple[torch.Tensor, Tensor]] = {}  # holds each key's tensor, so that no id is reused

    def of(self, operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
        args, kwargs = tree_map(self._stand_in, (args, kwargs))
        try:
            with torch.no_grad(), self:
                results = decomposition_table[operator](*args, **kwargs)
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:  # it needs data, or another device
            raise Unsupported from error
        lowered = [self._tensor(result) for result in tree_leaves(results) if result is not None]
        require([getattr(tensor, "shape", None) for tensor in lowered] == list(self._site.shapes))
        require([tensor.dtype for tensor in lowered] == list(self._site.dtypes))
        return lowered

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._calls += 1
        require(self._calls <= LONGEST_DECOMPOSITION)
        kwargs = {key: torch.device("meta") if key == "device" else value for key, value in (kwargs or {}).items()}
        results = operator(*args, **kwargs)
        leaves = tree_leaves(results)
        require(all(isinstance(leaf, torch.Tensor) and leaf.dtype in COMPUTED_AS and leaf.numel() for leaf in leaves))
        shapes = tuple(tuple(map(Index.of, leaf.shape)) for leaf in leaves)
        site = Site(self._site.lowering, shapes, tuple(leaf.dtype for leaf in leaves))
        args, kwargs = tree_map(self._tensor, (args, kwargs))
        lowered = lower_operator(site, operator, args, kwargs, self._within)
        self._lowered.update({id(leaf): (leaf, tensor) for leaf, tensor in zip(leaves, lowered, strict=False)})
        return results

    def _stand_in(self, argument: Any) -> Any:
        require(not isinstance(argument, Index))
        if not isinstance(argument, Tensor):
            return argument
        require(all(extent.constant is not None for extent in argument.shape))
        empty = torch.empty([extent.typical for extent in argument.shape], dtype=argument.dtype, device="meta")
        self._lowered[id(empty)] = empty, argument
        return empty

    def _tensor(self, argument: Any) -> Any:
        if not isinstance(argument, torch.Tensor):
            return argument
        require(id(argument) in self._lowered)
        return self._lowered[id(argument)][1]
