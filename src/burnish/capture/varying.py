"""Traces a function once for many sizes, and learns what it took for granted about them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from burnish.capture import internals
from burnish.capture.convert import Inexpressible, because, to_plan
from burnish.capture.origins import current_line
from burnish.capture.tracer import graph_of
from burnish.core import source
from burnish.core.errors import BurnishError
from burnish.core.plan import Plan, Size, Spec, Symbol, digest
from burnish.core.sizes import Variant, compute, evaluate, spec_at, typical


def trace_varying(
    function: Callable[..., Any],
    inputs: Sequence[Spec | Size],
    symbols: Sequence[Symbol],
    weights: Collection[int] = (),
    origin: Callable[[], str] = current_line,
) -> tuple[Plan, Variant]:
    """The function takes tensors and numbers. The plan takes the tensors alone, among which `weights` are positions.

    A symbol with one value is a constant. The plan is for the typical sizes, and the variant says for which others.
    """
    shapes = internals.ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    free = {symbol: internals.symbolic_size(shapes, symbol) for symbol in symbols if symbol.low < symbol.high}
    sizes: dict[str, Any] = {symbol.name: free.get(symbol, symbol.low) for symbol in symbols}
    specs = [each for each in inputs if isinstance(each, Spec)]

    def with_numbers(*tensors: Tensor) -> Any:
        traced = sizes | {
            symbol.name: ruler.shape[1] for symbol, ruler in zip(free, tensors[len(specs) :], strict=True)
        }
        given = iter(tensors)
        return function(*(next(given) if isinstance(each, Spec) else evaluate(each, traced) for each in inputs))

    def fakes() -> list[Tensor]:
        """The tracer follows only sizes that are read off a tensor, so each symbol gets an empty one."""
        laid_out: list[Any] = [spec_at(spec, sizes) for spec in specs]
        tensors = [torch.empty_strided(one.shape, one.strides, dtype=one.dtype, device=one.device) for one in laid_out]
        return [*tensors, *(torch.empty(0, size) for size in free.values())]

    plan = to_plan(graph_of(with_numbers, fakes, shapes if free else None, origin), weights, free)
    plan = replace(plan, inputs=plan.inputs[: len(specs)]).canonical()
    for name in (name for step in plan.steps for name in step.reads if not name.isidentifier()):
        with because("it computes a number from a size that varies, and that failed"):
            compute(name, typical(symbols))
    names = {internals.variable_of(size): symbol.name for symbol, size in free.items()}
    condition = _conjunction(_spelled(guard.expr, names) for guard in shapes.guards)
    return plan, Variant(tuple(symbols), condition, digest(plan.key, condition))


def with_sizes_of_tensors(examples: Sequence[Any], inputs: Sequence[Spec | Size]) -> tuple[Spec | Size, ...]:
    """Dynamo passes a tensor's sizes beside it, as numbers. Each of those is then what that tensor's spec says."""
    known = {
        internals.variable_of(theirs): ours
        for example, given in zip(examples, inputs, strict=True)
        if isinstance(given, Spec)
        for theirs, ours in zip(example.shape, given.shape, strict=True)
        if isinstance(theirs, torch.SymInt)
    }
    return tuple(
        known.get(internals.variable_of(example), given) if isinstance(example, torch.SymInt) else given
        for example, given in zip(examples, inputs, strict=True)
    )


def assumed_by_dynamo(examples: Sequence[Any], inputs: Sequence[Spec | Size]) -> str:
    """When Dynamo would use its graph again, as far as that can be said in the symbols of the graph's `inputs`."""
    names: dict[Any, str] = {}
    clauses, shapes = [], None
    for example, given in zip(examples, inputs, strict=True):
        pairs = zip(example.shape, given.shape, strict=True) if isinstance(given, Spec) else [(example, given)]
        for theirs, ours in pairs:
            if isinstance(theirs, torch.SymInt) and internals.variable_of(theirs).is_Symbol:
                names[internals.variable_of(theirs)], shapes = f"({ours})", theirs.node.shape_env
            elif isinstance(theirs, int) and isinstance(ours, str):
                clauses.append(f"{ours} == {theirs}")
    for guard in shapes.guards if shapes else ():
        with suppress(Inexpressible):
            clauses.append(_spelled(guard.expr, names))
    return _conjunction(clauses)


def _spelled(guard: Any, names: Mapping[Any, str]) -> str:
    if not guard.free_symbols <= names.keys():
        raise Inexpressible(f"it depends on {guard}")
    blanks = {variable: f"blank{number}" for number, variable in enumerate(names)}
    try:
        return source.formula(internals.as_python(guard, blanks), {blanks[each]: names[each] for each in names})
    except BurnishError:
        raise Inexpressible(f"it holds only for the sizes at which {guard}") from None


def _conjunction(clauses: Iterable[str]) -> str:
    return " and ".join(f"({clause})" for clause in dict.fromkeys(clauses)) or "True"
