"""The operator that runs a cell of the user's over time. Spellings call it, and no finished plan."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch

from burnish.compiler.ir.index import Index, dense_strides
from burnish.compiler.ir.nest import Store
from burnish.compiler.ir.node import Node, find, replace_nodes
from burnish.compiler.ir.values import EVERYWHERE, Buffer, Load, Value
from burnish.compiler.lower import buffer_of
from burnish.compiler.lower.cells import arranged_weights, used_in
from burnish.compiler.lower.matmul import permitted
from burnish.compiler.lower.operators import lower_operator
from burnish.compiler.lower.site import Lowering, Site, Tensor, address, reduced, require
from burnish.compiler.recurrence import Recurrence, axes_of
from burnish.compiler.tiles import Var
from burnish.core.plan import Call, Plan, map_refs

# `step` is a plan of elementwise calls that gives the next states. Its inputs are the states; then for each of
# `weights` the first state times those, plus their `addends`; and then `others`. An operand that differs from step
# to step has the rows of all, one below another. So have the first results, one for each state. The last states follow.
STEPS = "burnish.steps.default"
_LIBRARY = torch.library.Library("burnish", "FRAGMENT")
_LIBRARY.define("steps(Any step, Tensor[] initial, Tensor[] weights, Any addends, Tensor[] others) -> Tensor[]")


def lower_steps(call: Call, plan: Plan, lowering: Lowering) -> Recurrence:
    """The nests that arrange its weights are added to the lowering's."""
    step, initial, weights, addends, others = map_refs(call.args, lambda ref: Tensor.over(buffer_of(plan, ref.name)))
    results, count = [buffer_of(plan, name) for name in call.writes], len(initial)
    (rows, units), all_rows = results[-1].shape, results[0].shape[0]
    require(units.constant and units.low > 1 and all(x.shape == (rows, units) for x in initial))
    axes = axes_of(all_rows // rows, Index.of(1), rows, units)
    time, lane, row, unit, depth = map(Index.of, axes)
    carried = tuple(Var(f"state{number}", torch.float32, frozenset(axes[:4])) for number in range(count))
    own = Var("own", torch.float32, frozenset([*axes[:3], axes[4]]))
    reducer, _ = permitted(lowering, results[0].dtype, lowering.precision.tf32_matmul)

    def now(x: Tensor) -> Tensor:
        is_tall = x.rank == 2 and x.shape[0] is all_rows
        return x.reindexed((rows, x.shape[1]), lambda at: (time * rows + at[0], at[1])) if is_tall else x

    # States and sums enter the cell as tensors that stand for them. It may read them only at its own point.
    shapes = [(rows, units)] * count + [(rows, each.shape[1]) for each in weights]
    stand_ins = [Buffer(f"%{n}", shape, dense_strides(shape), results[0].dtype) for n, shape in enumerate(shapes)]
    given = list(map(Tensor.over, stand_ins))
    meanings: dict[Node, Node] = {x[row, unit]: var for x, var in zip(given, carried, strict=False)}
    for sums, matrix, terms in zip(given[count:], weights, addends, strict=True):
        require(matrix.shape[1].constant and matrix.shape[1].exactly_over(units))
        arranged = arranged_weights(lowering, [matrix.transposed()])
        for gate in map(Index.of, range(arranged.shape[1].high)):
            at = row, gate * units + unit
            product = reduced(reducer, [depth], own * arranged[lane, gate, unit, depth])
            meanings[sums[at]] = reduce(Value.__add__, [*(now(term)[at] for term in terms), product])
    cell = _evaluated(step, [*given, *map(now, others)], Lowering(lowering.device))
    updated = tuple(replace_nodes(x[row, unit], meanings) for x in cell)
    require(not any(load.buffer in stand_ins for load in find(updated, Load)))

    places = [(time * rows + row, unit)] * count + [(row, unit)] * count
    writes = zip(results, places, updated * 2, strict=True)
    stores = tuple(Store(to, address(to, at), x, None, EVERYWHERE) for to, at, x in writes if to.name in used_in(plan))
    return Recurrence(stores, carried, tuple(x[row, unit] for x in initial), updated, own, None, *axes)


def _evaluated(step: Plan, inputs: Sequence[Tensor], lowering: Lowering) -> list[Tensor]:
    values = dict(zip(step.inputs, inputs, strict=True))
    for call in step.steps:
        assert isinstance(call, Call)
        results = [buffer_of(step, name) for name in call.writes]
        site = Site(lowering, tuple(each.shape for each in results), tuple(each.dtype for each in results))
        args, kwargs = map_refs((call.args, call.kwargs), lambda ref: values[ref.name])
        values.update(zip(call.writes, lower_operator(site, call.operator, args, kwargs), strict=False))
    require(not lowering.nests)
    return [values[name] for name in step.outputs]
