"""A reduction that several programs share becomes two kernels: one leaves partial states, the other combines them."""

from __future__ import annotations

from functools import cache

from burnish.compiler.axes import normalized
from burnish.compiler.ir.index import Axis, Index, dense_strides, flatten
from burnish.compiler.ir.nest import Matmul, Nest, Store
from burnish.compiler.ir.node import Node, replace_nodes, rewrite
from burnish.compiler.ir.reducers import MAX, SUM, Contraction, OnlineSoftmax
from burnish.compiler.ir.values import EVERYWHERE, Buffer, Load, Reduce, Value, narrow, op
from burnish.compiler.lower.narrowing import in_two_halves
from burnish.compiler.online import divisible, in_one_pass, peak_of
from burnish.compiler.schedule.tiling import Tilings


def in_stages(nest: Nest, tilings: Tilings, label: str) -> tuple[Nest, Nest | None]:
    """The first stage, which the tilings still describe, and the second if there is one."""
    blocks = {axis: block for axis in sorted(divisible(nest)) if (block := tilings[axis].block)}
    if not blocks:
        return nest, None
    nest = nest if nest.splittable else rewrite(in_one_pass(nest), _with_exact_weights)
    shares = [Axis((len(nest.axes) + number,), block.extent) for number, block in enumerate(blocks.values())]
    first = [store for store in nest.stores if store.free & blocks.keys()]
    second = Nest(tuple(store for store in nest.stores if store not in first))
    combined: dict[Node, Node] = {}

    @cache
    def handed_over(part: Value) -> Value:
        kept = [Index.of(axis) for axis in sorted(part.free)]
        shape = tuple(axis.extent for axis in shares + sorted(part.free))
        buffer = Buffer(f"{label}_partial{len(first)}", shape, dense_strides(shape), part.dtype)
        first.append(Store(buffer, flatten([*map(Index.of, blocks.values()), *kept], shape), part, None, EVERYWHERE))
        return Load(buffer, flatten([*map(Index.of, shares), *kept], shape), EVERYWHERE)

    for reduce in second.outermost:
        if not reduce.axes & blocks.keys():
            continue
        states = tuple(map(handed_over, reduce.parts))
        if peak := peak_of(reduce):  # each share's sum is relative to its own
            (highest,) = Reduce(MAX, frozenset(shares), (handed_over(peak),)).parts
            states = (states[0] * op("exp", handed_over(peak) - OnlineSoftmax.shift(highest)),)
        reducer = SUM if isinstance(reduce.reducer, Contraction) else reduce.reducer
        combined[reduce] = Reduce(reducer, frozenset(shares), states)
    return nest.storing(first), normalized(replace_nodes(second, combined))


def _with_exact_weights(node: Node) -> Node | None:
    """Equal weights in two shares would be rounded unequally, and no longer cancel. So each goes in as two halves."""
    matmul = Matmul.of(node) if isinstance(node, Reduce) and peak_of(node) else None
    if not matmul or matmul.operands.itemsize > 2 or len(matmul.products) > 1:
        return None
    ((weight, value),) = matmul.products
    if narrow(weight, matmul.operands) is weight:  # the model rounds it
        return None
    return Reduce(matmul.reduce.reducer, matmul.reduce.axes, (in_two_halves(weight, value, matmul.operands),))
