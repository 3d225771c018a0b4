"""A reduction that several programs share becomes two kernels: one leaves partial states, the other combines them."""

from __future__ import annotations

from burnish.compiler.axes import normalized
from burnish.compiler.ir.index import Axis, Index, dense_strides, flatten
from burnish.compiler.ir.nest import Nest, Store
from burnish.compiler.ir.node import Node, replace_nodes
from burnish.compiler.ir.reducers import SUM, Contraction
from burnish.compiler.ir.values import EVERYWHERE, Buffer, Load, Reduce
from burnish.compiler.schedule.tiling import Tilings


def in_stages(nest: Nest, tilings: Tilings, label: str) -> tuple[Nest, Nest | None]:
    """The first stage, which the tilings still describe, and the second if there is one."""
    blocks = {axis: block for axis in sorted(nest.splittable) if (block := tilings[axis].block)}
    if not blocks:
        return nest, None
    shares = [Axis((len(nest.axes) + number,), block.extent) for number, block in enumerate(blocks.values())]
    first = [store for store in nest.stores if store.free & blocks.keys()]
    second = Nest(tuple(store for store in nest.stores if store not in first))
    combined: dict[Node, Node] = {}
    for reduce in second.outermost:
        if not reduce.axes & blocks.keys():
            continue
        kept = [Index.of(axis) for axis in sorted(reduce.free)]
        shape = tuple(axis.extent for axis in shares + sorted(reduce.free))
        states = []
        for part in reduce.parts:
            buffer = Buffer(f"{label}_partial{len(first)}", shape, dense_strides(shape), part.dtype)
            first.append(
                Store(buffer, flatten([*map(Index.of, blocks.values()), *kept], shape), part, None, EVERYWHERE)
            )
            states.append(Load(buffer, flatten([*map(Index.of, shares), *kept], shape), EVERYWHERE))
        reducer = SUM if isinstance(reduce.reducer, Contraction) else reduce.reducer
        combined[reduce] = Reduce(reducer, frozenset(shares), tuple(states))
    return Nest(tuple(first)), normalized(replace_nodes(second, combined))
