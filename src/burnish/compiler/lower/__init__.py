"""From PyTorch calls to nests: one for each reduction and each output, with all elementwise work inlined."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from burnish.compiler.ir.index import Index, Variable
from burnish.compiler.ir.nest import Nest
from burnish.compiler.ir.node import walk
from burnish.compiler.ir.values import COMPUTED_AS, Buffer
from burnish.compiler.lower.operators import lower_operator
from burnish.compiler.lower.site import Lowering, Site, Tensor, Unsupported, require
from burnish.core.device import Device
from burnish.core.plan import Call, Plan, map_refs

__all__ = ["Lowering", "Unsupported", "buffer_of", "formula_of", "lower", "lower_alone"]


# A tensor is stored once its expression is this large. Each read at a new index copies it, so growth is exponential.
MOST_NODES = 400
MOST_NESTED_CALLS = 40


def lower(plan: Plan, lowering: Lowering) -> list[Nest]:
    """The nests that compute a plan's outputs."""
    earlier = len(lowering.nests)
    sizes = [name for call in plan.steps for name in call.reads if not name.isidentifier()]
    values = _inputs(plan, [*plan.inputs, *sizes], lowering.device)
    nesting: Counter[str] = Counter()
    copies = _copies(plan)
    for call in plan.steps:
        assert isinstance(call, Call)
        for name, tensor in _lower_call(call, plan, values, lowering).items():
            values[name], nesting[name] = tensor, 1 + max((nesting[read] for read in call.reads), default=0)
            nodes = 0 if call.is_view else _nodes(tensor) * max(copies[name], 1)
            is_large = nodes > MOST_NODES or (nesting[name] > MOST_NESTED_CALLS and not call.is_view)
            if tensor.buffer and tensor.buffer.name == name:  # its rule has stored it
                nesting[name] = 0
            elif name in plan.outputs:
                buffer = buffer_of(plan, name)
                stored = lowering.store(tensor, buffer)
                if not any(gap.terms for gap in _gaps(buffer)):  # fusion finds an element by dividing its offset
                    values[name], nesting[name] = stored, 0
            elif is_large:
                values[name], nesting[name] = lowering.copy("large", tensor), 0
    require(all(name in values for name in plan.outputs))
    return lowering.nests[earlier:]


def lower_alone(call: Call, plan: Plan, used: Collection[str], device: Device) -> Lowering | None:
    """What a call lowers to on its own, or None if it must stay with PyTorch."""
    try:
        lowering = Lowering(device)
        needed = [name for name in call.writes if name in used]
        require(needed and not call.has_effects)
        _inputs(plan, needed, device)
        require(call.is_view or all(gap.low >= 0 for name in needed for gap in _gaps(buffer_of(plan, name))))
        results = _lower_call(call, plan, _inputs(plan, call.reads, device), lowering)
        require(all(name in results for name in needed))
    except Unsupported:
        return None
    except Exception as error:  # a fault in one rule costs that call, and not the whole model
        warnings.warn(f"Burnish failed to lower {call.op}, and leaves it to PyTorch: {error!r}", RuntimeWarning, 1)
        return None
    return lowering


def formula_of(name: str, calls: Sequence[Call], plan: Plan, device: Device) -> Tensor:
    """A value in terms of what the calls that lead to it read, and of those of their results that must be stored."""
    lowering, values = Lowering(device), dict[str, Any]()
    for call in calls:
        with suppress(Exception):  # its results count as stored; `lower_alone` reports a fault
            values |= _inputs(plan, [read for read in call.reads if read not in values], device)
            results = _lower_call(call, plan, values, lowering)
            values |= {made: tensor for made, tensor in results.items() if _nodes(tensor) <= MOST_NODES}
    require(name in values)
    return values[name]


def buffer_of(plan: Plan, name: str) -> Buffer:
    require(name in plan.specs)
    spec = plan.specs[name]
    try:
        shape, strides = (tuple(Index.parse(n, plan.symbols) for n in sizes) for sizes in (spec.shape, spec.strides))
    except ValueError as error:
        raise Unsupported from error
    return Buffer(name, shape, strides, spec.dtype)


def _inputs(plan: Plan, names: Collection[str], device: Device) -> dict[str, Any]:
    values: dict[str, Any] = {symbol.name: Index.of(Variable(symbol)) for symbol in plan.symbols}
    for name in names:
        if not name.isidentifier():  # a size, such as "length - 1"
            try:
                values[name] = Index.parse(name, plan.symbols)
            except ValueError as error:
                raise Unsupported from error
        elif name not in values:
            buffer = buffer_of(plan, name)
            require(buffer.dtype in COMPUTED_AS and buffer.elements.low > 0 and plan.specs[name].device == str(device))
            values[name] = Tensor.over(buffer)
    return values


def _lower_call(call: Call, plan: Plan, values: dict[str, Any], lowering: Lowering) -> dict[str, Tensor]:
    results = [
        buffer_of(plan, name) for name in takewhile(plan.specs.__contains__, call.writes)
    ]  # the rest are no tensors
    require(results)
    shapes, dtypes = zip(*((result.shape, result.dtype) for result in results), strict=True)
    has_channels_last = len(shapes[0]) > 3 and Tensor.over(results[0]).has_channels_last
    site = Site(lowering, shapes, dtypes, has_channels_last, results[0])
    require(site.dtype in COMPUTED_AS)
    args, kwargs = map_refs((call.args, call.kwargs), lambda ref: values[ref.name])
    return dict(zip(call.writes, lower_operator(site, call.operator, args, kwargs), strict=False))


def _copies(plan: Plan) -> Counter[str]:
    """How often shifted reads, as a stencil's, would copy each value's expression. Padding doubles it with masks."""
    copies: Counter[str] = Counter()
    for call in reversed(plan.steps):
        assert isinstance(call, Call)
        if call.op == "aten.constant_pad_nd.default":
            copies[call.reads[0]] += 2 * copies.pop(call.writes[0], 0)
        elif call.is_view or call.op == "aten.roll.default":
            whole, part = (buffer_of(plan, name).elements.typical for name in (call.reads[0], call.writes[0]))
            is_shift = not call.is_view or whole > part > whole / 2
            copies[call.reads[0]] += max(copies.pop(call.writes[0], 0), is_shift)
    return copies


def _nodes(tensor: Tensor) -> int:
    return sum(1 for _ in walk([tensor[tensor.anywhere]]))


def _gaps(buffer: Buffer) -> Iterator[Index]:
    """The elements that each dimension's stride skips. Negative where elements overlap."""
    filled = Index.of(1)
    for stride, extent in sorted(zip(buffer.strides, buffer.shape, strict=True), key=lambda dim: dim[0].typical):
        if extent.constant != 1:
            yield stride - filled
            filled = filled + stride * (extent - 1)
