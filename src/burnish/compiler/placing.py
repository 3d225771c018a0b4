"""Turns a scheduled nest into the tile IR, by giving each reduction and each store its place among the loops."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count

import torch

from burnish.compiler.axes import step
from burnish.compiler.ir.index import Axis, Coordinate, Index, product, unflatten
from burnish.compiler.ir.nest import Matmul, Nest, Spanned, Store, volume
from burnish.compiler.ir.node import N, Node, find, replace_nodes, walk
from burnish.compiler.ir.reducers import OnlineSoftmax, State
from burnish.compiler.ir.values import (
    FLOAT,
    Const,
    Fallback,
    Load,
    Mask,
    Op,
    Reduce,
    Relative,
    Scan,
    Value,
    const,
    op,
    position,
    where,
)
from burnish.compiler.online import in_one_pass
from burnish.compiler.schedule.tiling import Schedule, Tilings
from burnish.compiler.tiles import (
    Assign,
    Clearing,
    Dot,
    Fold,
    Loop,
    Program,
    Running,
    Span,
    Statement,
    Var,
    When,
    operands,
)

LARGE_OPERAND = 1 << 21  # elements; it would leave the cache before it is read again
SMALLEST_SCALE = 2.0**-64  # of scores; two whose difference overflows are then still far apart


def to_tiles(nest: Nest, schedule: Schedule, tilings: Tilings) -> Program:
    stores = (in_one_pass(nest) if nest.prologue else nest).stores
    jobs = [_Job(store.free, (store,), lambda known, store=store: [_resolved(store, known)]) for store in stores]  # type: ignore[misc]
    builder = _Builder(nest, schedule, tilings)
    body = builder.span(nest) + builder.block(jobs, frozenset(), {})
    _verify(body, tilings, frozenset(axis for axis in tilings if tilings[axis].is_looped))
    return Program(nest, schedule, tilings, *_grid(nest, schedule, tilings), tuple(body))


def _verify(body: Iterable[Statement], tilings: Tilings, closed: frozenset[Axis]) -> None:
    """What an emitter may assume. `closed` holds the axes whose loops have not been entered."""
    for statement in body:
        nodes = list(walk(operands(statement)))
        assert not any(isinstance(node, Reduce | Fallback) for node in nodes), "a reduction has no place"
        assert not closed.intersection(nodes), "an axis is read outside its loop"
        if isinstance(statement, Store):
            unplaced = [axis for axis in statement.free - statement.offset.free if tilings[axis].tile > 1]
            assert statement.accumulate or not unplaced, "several values for one element"
        elif isinstance(statement, Loop):
            assert statement.axis in closed, "a loop inside itself"
            _verify(statement.body, tilings, closed - {statement.axis})
        elif isinstance(statement, When):
            _verify(statement.body, tilings, closed)


def _grid(nest: Nest, schedule: Schedule, tilings: Tilings) -> tuple[Coordinate, dict[Coordinate, Index]]:
    """Neighbouring programs differ along the last axis, except that a group of a matmul's rows comes first."""
    blocks = {axis: block for axis in _grid_order(nest, schedule) if (block := tilings[axis].block)}
    number = Coordinate("program", product(block.extent for block in blocks.values()))
    rows = max(nest.matmuls[0].rows & blocks.keys(), default=None) if nest.matmuls else None
    group = math.gcd(schedule.group, blocks[rows].extent.constant or 1) if rows else 1
    shape = [block.extent // (group if axis is rows else 1) for axis, block in blocks.items()]
    *places, member = unflatten(Index.of(number), [*shape, Index.of(group)])
    if isinstance(nest, Spanned):  # later rows mostly see more, and the longest programs had best start first
        places = [n - 1 - at if axis is rows else at for axis, at, n in zip(blocks, places, shape, strict=True)]
    pairs = zip(blocks.items(), places, strict=True)
    return number, {block: place * group + member if axis is rows else place for (axis, block), place in pairs}


def _grid_order(nest: Nest, schedule: Schedule) -> list[Axis]:
    """Programs that read much the same part of a matmul's first operand run together, as a convolution's phases do."""
    if not nest.matmuls:  # so do those that read the same part of a large operand, unless they share a row
        large = [load.free for load in nest.loads if volume(load.free).typical >= LARGE_OPERAND and not schedule.meet]
        return sorted(nest.axes, key=lambda axis: any(axis not in free for free in large))
    matmul = nest.matmuls[0]
    offsets = [load.offset for load in find([matmul.products[0][0]], Load)]

    def span(axis: Axis) -> float:
        return max((step(offset, axis) for offset in offsets), default=0) * (axis.extent.typical - 1)

    return sorted(nest.axes, key=lambda axis: (axis in matmul.reduce.axes, axis in matmul.columns, -span(axis)))


# The results of the reductions and fallbacks that are finished at some point of a program.
Known = dict[Node, State]


@dataclass(frozen=True)
class _Job:
    """Statements that must run at every tile along `axes`, once the reductions in `roots` are known."""

    axes: frozenset[Axis]
    roots: tuple[Node, ...]
    statements: Callable[[Known], Sequence[Statement]]


class _Builder:
    def __init__(self, nest: Nest, schedule: Schedule, tilings: Tilings) -> None:
        self._schedule, self._tilings, self._names = schedule, tilings, count()
        self._looped = [axis for axis in nest.loop_order or () if tilings[axis].is_looped]
        self._limits = {axis: limit for matmul in nest.matmuls for axis, limit in matmul.limits.items()}
        self._passes: Counter[Axis] = Counter()
        self._spans: dict[Axis, Span] = {}
        self._peaks: dict[Relative, tuple[Var, Var]] = {}  # so far, and by how much the last tile shrank the sums
        self._carries: dict[Axis, list[Statement]] = {}  # what the scans in an axis's open loop start from

    def span(self, nest: Nest) -> list[Statement]:
        """Finds the tiles of a chain in which any of the program's rows has a term that counts."""
        body: list[Statement] = []
        if not isinstance(nest, Spanned):
            return body
        tiling = self._tilings[nest.matmuls[0].depth]
        if not tiling.is_looped or (tiling.block and nest.marks) or nest.first.free.intersection(self._looped):
            return body
        rows = frozenset(axis for axis in nest.first.free if self._tilings[axis].tile > 1)

        def over_rows(label: str, operation: str, value: Value) -> Var:
            var = self._var(label, value.dtype, nest.first.free - rows)
            body.append(Fold(var, operation, value, rows, rows) if rows else Assign((var,), (value,)))
            return var

        clearing = None
        if clear := nest.clear_unless(is_shared=bool(tiling.block)):
            first = over_rows("clear", "max", op("trunc_div", nest.first + (tiling.tile - 1), tiling.tile))
            stop = over_rows("edge", "min", op("trunc_div", clear.stop, tiling.tile))
            clearing = Clearing(first, stop, clear.mask, clear.usual)
        self._spans[tiling.axis] = Span(
            over_rows("first", "min", op("trunc_div", nest.first, tiling.tile)),
            over_rows("stop", "max", op("trunc_div", nest.stop + (tiling.tile - 1), tiling.tile)),
            over_rows("marks", "or", nest.marks) if nest.marks else None,
            Spanned.stretch(tiling.axis),
            clearing,
        )
        return body

    def block(self, jobs: Sequence[_Job], inside: frozenset[Axis], known: Known) -> list[Statement]:
        """Each reduction goes in the outermost loop that it can, and those that are ready together share loops."""
        body: list[Statement] = []
        while waiting := self._waiting((root for job in jobs for root in job.roots), inside, known):
            ready = [node for node in waiting if self._waiting([node], inside, known) == [node]]
            unblocked = [job for job in jobs if not self._waiting(job.roots, inside, known)]
            jobs = [job for job in jobs if job not in unblocked]
            body += self._finish(ready, unblocked, inside, known)
        loops: dict[Axis, list[_Job]] = {}
        for job in jobs:
            if axis := next((axis for axis in self._looped if axis in job.axes - inside), None):
                loops.setdefault(axis, []).append(job)
            else:
                body += job.statements(known)
        for axis, members in loops.items():
            # Every other pass runs backwards, and so begins with what is still in the cache.
            self._passes[axis] += 1
            inner = tuple(self.block(members, inside | {axis}, dict(known)))
            carries = self._carries.pop(axis, [])
            backwards = self._passes[axis] % 2 == 0 and not carries and axis not in self._spans
            body += [*carries, Loop(axis, inner, backwards, self._limits.get(axis), self._spans.get(axis))]
        return body

    def _waiting(self, roots: Iterable[Node], inside: frozenset[Axis], known: Known) -> list[Node]:
        def needed(node: Node) -> Iterable[Node]:
            return () if node in known else (node.safe, node.fast) if isinstance(node, Fallback) else node.children

        outside = set(self._looped) - inside
        nodes = (node for node in walk(roots, needed) if isinstance(node, Reduce | Fallback))
        return [node for node in nodes if node not in known and not node.free & outside]

    def _finish(self, nodes: list[Node], jobs: list[_Job], inside: frozenset[Axis], known: Known) -> list[Statement]:
        before: list[Statement] = []
        after: list[Statement] = []
        results: Known = {}
        for relative in dict.fromkeys(filter(None, map(self._followed, nodes))):
            peak, decay = (self._var(label, FLOAT, relative.free - relative.axes) for label in ("peak", "decay"))
            before.append(Assign((peak,), relative.reducer.identity(relative.state)))
            self._peaks[relative] = peak, decay
        for node in nodes:
            if isinstance(node, Relative):
                results[node] = self._relative(node, before, known)
            elif isinstance(node, Fallback):
                results[node] = self._fallback(node, before, inside, known)
            elif isinstance(node, Scan):
                results[node] = self._scan(node, before, known)
            elif isinstance(node, Reduce):
                results[node] = self._reduce(node, before, jobs, after, known)
        body = before + self.block(jobs, inside, known) + after
        known.update(results)
        return body

    def _fallback(self, node: Fallback, body: list[Statement], inside: frozenset[Axis], known: Known) -> State:
        var = self._var("checked", FLOAT, node.free)
        again = _Job(node.free, (node.exact,), lambda known: [Assign((var,), (_resolved(node.exact, known),))])
        body.append(Assign((var,), (_resolved(node.fast, known),)))
        match safe := _resolved(node.safe, known):
            # Terms are finite if their sum is. That costs one addition for each, and ptxas has miscompiled their tests.
            case Op("lt", (Op("abs", (terms,)), Const(math.inf))):
                total = self._var("total", FLOAT, frozenset())
                body.append(Fold(total, "add", terms, terms.free, frozenset()))
                safe = abs(total) < math.inf
        body.append(When(~safe, tuple(self.block([again], inside, dict(known)))))
        return (var,)

    def _relative(self, node: Relative, body: list[Statement], known: Known) -> State:
        """`fade` is a quick `exp` of what is not positive."""
        score, scale = _unscaled(_resolved(node.state[0], known))
        (highest,) = self._folded(Reduce(node.reducer, node.axes, node.state), (score,), body, node.axes)
        base, weights = self._var("base", FLOAT, node.free - node.axes), self._var("weights", FLOAT, node.free)
        if node in self._peaks:
            peak, decay = self._peaks[node]
            shift = OnlineSoftmax.shift(highest := op("max", peak, highest))
            body.append(Assign((base, decay, peak), (shift, op("fade", (peak - shift) * scale), highest)))
        else:
            body.append(Assign((base,), (OnlineSoftmax.shift(highest),)))
        body.append(Assign((weights,), (op("fade", (score - base) * scale),)))
        return (weights,)

    def _followed(self, node: Node) -> Relative | None:
        """The factor of a looped sum's terms that it must keep up with."""
        if not isinstance(node, Reduce) or isinstance(node, Relative) or node.axes.isdisjoint(self._looped):
            return None
        terms = walk(node.state, lambda below: () if isinstance(below, Reduce) else below.children)
        return next((below for below in terms if isinstance(below, Relative)), None)

    def _scan(self, node: Scan, body: list[Statement], known: Known) -> State:
        (axis,), reducer = node.axes, node.reducer
        tiling = self._tilings[axis]
        vars = tuple(self._var("running", value.dtype, node.free) for value in node.state)
        body.append(Assign(vars, _all_resolved(node.state, known)))
        body += [Running(vars, reducer, axis)] * (tiling.tile > 1)
        if not tiling.is_looped:
            return vars
        carry = tuple(self._var("carry", var.dtype, node.free - node.axes) for var in vars)
        self._carries.setdefault(axis, []).append(Assign(carry, reducer.identity(vars)))
        body.append(Assign(vars, reducer.combine(carry, vars)))
        # The last lane, and not a fold of the terms, which would multiply them out of their order.
        is_last = Mask.of([Index.of(axis) - tiling.start - (tiling.tile - 1)])
        ends = tuple(self._var("last", var.dtype, var.free) for var in carry) if tiling.tile > 1 else vars
        for end, var in zip(ends, vars, strict=True) if tiling.tile > 1 else ():
            body.append(Fold(end, "add", where(is_last, var, 0), node.axes, frozenset()))
        body.append(Assign(carry, ends))
        return vars

    def _reduce(
        self, node: Reduce, before: list[Statement], jobs: list[_Job], after: list[Statement], known: Known
    ) -> State:
        looped, reducer = any(axis in self._looped for axis in node.axes), node.reducer
        matmul = Matmul.of(node)
        if not looped and not matmul:
            return self._folded(node, _all_resolved(node.state, known), before, node.axes)
        lanewise = self._schedule.lanewise and not matmul
        axes = node.free | node.axes if lanewise else node.free
        vars = tuple(self._var("sums" if matmul else "state", value.dtype, axes) for value in node.state)
        if matmul and looped and self._schedule.overlap and len(matmul.products) > 1:
            sums, minor = vars[0], self._var("minor", FLOAT, axes)
            before.append(Assign((sums, minor), reducer.identity(node.state) * 2))
            jobs.append(_Job(node.free | node.axes, node.state, lambda _: [Dot(sums, matmul, True, minor)]))
            return (sums + minor,)

        def update(known: Known) -> list[Statement]:
            body: list[Statement] = []
            if relative := self._followed(node):
                body.append(Assign(vars, (vars[0] * self._peaks[relative][1],)))
            state = _all_resolved(node.state, known)
            if matmul:
                products = tuple((_resolved(a, known), _resolved(b, known)) for a, b in matmul.products)
                resolved = replace(matmul, reduce=Reduce(reducer, node.axes, state), products=products)
                return [*body, Dot(vars[0], resolved, accumulate=looped)]
            state = state if lanewise else self._folded(node, state, body, node.axes)
            return [*body, Assign(vars, reducer.combine(vars, state), node.axes if lanewise else frozenset())]

        if looped:
            before.append(Assign(vars, reducer.identity(node.state)))
        jobs.append(_Job(node.free | node.axes, node.state, update))
        return self._folded(node, vars, after, frozenset()) if lanewise else vars

    def _folded(self, node: Reduce, state: State, body: list[Statement], inside: frozenset[Axis]) -> State:
        tilings = [self._tilings[axis] for axis in node.axes]
        if all(tiling.tile == 1 for tiling in tilings):
            return state

        def fold(operation: str, value: Value) -> Value:
            if operation == "add" and isinstance(value, Const) and all(t.is_whole or not t.is_ragged for t in tilings):
                lanes = math.prod(t.tile for t in tilings if not t.is_whole)
                return value * position(volume(t.axis for t in tilings if t.is_whole) * lanes, value.dtype)
            var = self._var({"add": "total", "mul": "product"}.get(operation, operation), value.dtype, node.free)
            body.append(Fold(var, operation, value, node.axes, inside))
            return var

        return node.reducer.fold(state, fold)

    def _var(self, label: str, dtype: torch.dtype, axes: frozenset[Axis]) -> Var:
        return Var(f"{label}{next(self._names)}", dtype, axes)


def _unscaled(score: Value) -> tuple[Value, float]:
    """A scale does not change which score is the peak, and costs nothing where `exp` changes its base."""
    match score:
        case Op("mul", (x, Const(scale))) if SMALLEST_SCALE <= scale <= 1:
            return x, scale
        case Op("where", (choice, a, b)) if (hidden := const(-math.inf, FLOAT)) in (a, b):
            seen, scale = _unscaled(b if a is hidden else a)
            return where(choice, *((hidden, seen) if a is hidden else (seen, hidden))), scale
    return score, 1


def _all_resolved(values: State, known: Known) -> State:
    return tuple(_resolved(value, known) for value in values)


def _resolved(root: N, known: Known) -> N:
    """With the results that are known in place of the reductions and fallbacks that gave them."""
    results: dict[Node, Node] = {}
    for node, state in known.items():
        results.update(zip(node.parts if isinstance(node, Reduce) else (node,), state, strict=True))
    return replace_nodes(root, results)
