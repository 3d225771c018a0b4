"""The cells of recurrent layers, and the operator that runs one over time. Spellings call it, and no finished plan."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import reduce

import torch

from burnish.compiler.ir.index import Index
from burnish.compiler.ir.nest import Store
from burnish.compiler.ir.reducers import State
from burnish.compiler.ir.values import EVERYWHERE, FLOAT, Buffer, Mask, Value, cast, padded
from burnish.compiler.lower import buffer_of
from burnish.compiler.lower.elementwise import RULES
from burnish.compiler.lower.matmul import panels, permitted
from burnish.compiler.lower.movement import cat
from burnish.compiler.lower.operands import aligned
from burnish.compiler.lower.site import ONE, Lowering, Point, Site, Tensor, address, reduced
from burnish.compiler.recurrence import Recurrence, axes_of
from burnish.compiler.tiles import Var
from burnish.core.plan import Call, Plan, map_refs

# Its lanes are the two directions of a layer, or else layers one above another. `params` has a set for each, in
# PyTorch's order. `drive` is the lowest layer's input times its weights, with a row for each step of each sequence.
# `onsets`, if there are any, stand for the first of `hx`: they are what it adds to each lane's first step. It gives the
# highest layer's output with time first, and all last states.
RECUR = "burnish.recur.default"
_LIBRARY = torch.library.Library("burnish", "FRAGMENT")
_LIBRARY.define(
    "recur(str cell, Tensor drive, Tensor[] onsets, Tensor[] hx, Tensor[] params, bool has_biases, "
    "bool bidirectional, bool drive_by_batch) -> Tensor[]"
)

INPUT, STATE = 0, 1  # the two sides of a gate, by their places among a set of parameters
Activate = Callable[[str, Value], Value]


@dataclass(frozen=True)
class Cell:
    """`update` makes the next state from the sums and the last one. A sum adds up some sides of one gate."""

    sums: tuple[tuple[int, tuple[int, ...]], ...]
    update: Callable[[Activate, Sequence[Value], State], State]

    @property
    def gates(self) -> int:
        return self.sums[-1][0] + 1


def _lstm(f: Activate, sums: Sequence[Value], state: State) -> State:
    let_in, keep, fresh, let_out = sums
    memory = f("sigmoid", keep) * state[1] + f("sigmoid", let_in) * f("tanh", fresh)
    return f("sigmoid", let_out) * f("tanh", memory), memory


def _gru(f: Activate, sums: Sequence[Value], state: State) -> State:
    reset, keep, of_input, of_state = sums
    fresh = f("tanh", of_input + f("sigmoid", reset) * of_state)
    return ((state[0] - fresh) * f("sigmoid", keep) + fresh,)


def _whole(gates: int) -> tuple[tuple[int, tuple[int, ...]], ...]:
    return tuple((gate, (INPUT, STATE)) for gate in range(gates))


CELLS = {
    "rnn_tanh": Cell(_whole(1), lambda f, sums, _: (f("tanh", sums[0]),)),
    "rnn_relu": Cell(_whole(1), lambda f, sums, _: (f("relu", sums[0]),)),
    "lstm": Cell(_whole(4), _lstm),
    "gru": Cell((*_whole(2), (2, (INPUT,)), (2, (STATE,))), _gru),
}


def lower_recurrence(call: Call, plan: Plan, lowering: Lowering) -> Recurrence:
    """The nests that arrange its weights are added to the lowering's. Results that nothing reads are not stored."""
    args = map_refs(call.args, lambda ref: Tensor.over(buffer_of(plan, ref.name)))
    return _recurrence(lowering, [buffer_of(plan, name) for name in call.writes], used_in(plan), *args)


def used_in(plan: Plan) -> set[str]:
    return {name for step in plan.steps for name in step.reads}.union(plan.outputs)


def _recurrence(
    lowering: Lowering,
    results: Sequence[Buffer],
    used: Collection[str],
    name: str,
    drive: Tensor,
    onsets: Sequence[Tensor],
    hx: Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    bidirectional: bool,
    drive_by_batch: bool,
) -> Recurrence:
    cell, (output, *last), size = CELLS[name], results, 4 if has_biases else 2
    sets = [params[start : start + size] for start in range(0, len(params), size)]
    (lanes, rows, units), steps = last[0].shape, output.shape[0]
    axes = axes_of(steps, lanes, rows, units)
    time, lane, row, unit, depth = map(Index.of, axes)
    is_stack = len(sets) > 1 and not bidirectional
    carried = tuple(Var(f"state{number}", FLOAT, frozenset(axes[:4])) for number in range(len(hx)))
    own, below = (Var(label, FLOAT, frozenset([*axes[:3], axes[4]])) for label in ("own", "below"))

    # The second direction walks backwards. Only the ends of a stack meet the outside.
    moment = time + lane * (steps - 1 - time * 2) if bidirectional else time
    direction = lane if bidirectional else Index.of(0)
    lowest, highest = (Mask.of([margin]) if is_stack else EVERYWHERE for margin in (-lane, lane + 1 - lanes))
    place = row * steps + moment if drive_by_batch else moment * rows + row

    factors = {STATE: (own, arranged_weights(lowering, [each[STATE] for each in sets]))}
    if is_stack:
        nothing = Tensor(sets[0][STATE].shape, drive.dtype, lambda _: cast(0, FLOAT))
        factors[INPUT] = below, arranged_weights(lowering, [nothing, *(each[INPUT] for each in sets[1:])])
    biases = _biases(lowering, [each[2:] for each in sets], cell, units) if has_biases else None
    reducer, _ = permitted(lowering, drive.dtype, lowering.precision.tf32_convolution)  # which is cuDNN's flag

    def total(number: int, gate: int, sides: Sequence[int]) -> Value:
        terms = [biases[lane, Index.of(number), unit]] if biases else []
        if INPUT in sides:
            terms.append(padded(drive[place, (direction * cell.gates + gate) * units + unit], lowest, 0))
        if onsets:
            terms.append(padded(_stacked(lowering, onsets)[lane, row, units * gate + unit], Mask.of([-time]), 0))
        products = [x * w[lane, Index.of(gate), unit, depth] for side, (x, w) in factors.items() if side in sides]
        terms += [reduced(reducer, [depth], reduce(Value.__add__, products))] if products else []
        return reduce(Value.__add__, terms)

    def activate(function: str, x: Value) -> Value:
        rule = RULES[f"aten.{function}"]
        return rule(Site(lowering, ((),), (FLOAT,)), Tensor((), FLOAT, lambda _: x))[()]  # type: ignore[call-overload]

    updated = cell.update(activate, [total(number, *each) for number, each in enumerate(cell.sums)], carried)
    at = moment, row, direction * units + unit
    stores = [Store(output, address(output, at), updated[0], None, highest)]
    for buffer, value in zip(last, updated, strict=True):
        stores.append(Store(buffer, address(buffer, (lane, row, unit)), value, None, EVERYWHERE))
    needed = tuple(store for store in stores if store.buffer.name in used)
    initial = tuple(cast(0, FLOAT) if onsets and not n else x[lane, row, unit] for n, x in enumerate(hx))
    return Recurrence(needed, carried, initial, updated, own, below if is_stack else None, *axes)


def arranged_weights(lowering: Lowering, lanes: Sequence[Tensor]) -> Tensor:
    """[lane, gate, unit, depth], in float32 and as the device reads them best."""
    results, units = lanes[0].shape
    stack = _stacked(lowering, [each.reshaped((results // units, units, units)) for each in lanes])
    return panels(lowering, stack) if lowering.device.kind == "cpu" else lowering.copy("weights", aligned(stack), FLOAT)


def _biases(lowering: Lowering, lanes: Sequence[Sequence[Tensor]], cell: Cell, units: Index) -> Tensor:
    """[lane, sum, unit]."""

    def of_sum(pair: Sequence[Tensor], gate: int, sides: Sequence[int]) -> Tensor:
        def element(at: Point) -> Value:
            return reduce(Value.__add__, (pair[side][[units * gate + at[0]]] for side in sides))

        return Tensor([units], FLOAT, element)

    sums = [_stacked(lowering, [of_sum(pair, *each) for each in cell.sums]) for pair in lanes]
    return lowering.copy("biases", _stacked(lowering, sums))


def _stacked(lowering: Lowering, parts: Sequence[Tensor]) -> Tensor:
    site = Site(lowering, ((Index.of(len(parts)), *parts[0].shape),), (FLOAT,))
    return cat(site, [part.reshaped((ONE, *part.shape)) for part in parts])
