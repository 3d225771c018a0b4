"""Makes one matmul of those that project one input, such as attention's queries, keys and values.

Each result becomes a slice of the whole, and is never copied: its readers just meet wider rows.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch

from burnish.compiler.ir.index import Index
from burnish.compiler.rewrite.graph import kind_of
from burnish.compiler.rewrite.patterns import PRODUCTS
from burnish.core.plan import Call, Plan, Ref, Spec

MOST_MERGED = 4  # all results are alive at once
ALIGNMENT = 16  # columns, so that every slice starts where a kernel may read it
_VIEWS = {"view", "_unsafe_view", "t", "transpose", "permute", "unsqueeze", "squeeze", "expand", "slice", "select"}


@dataclass(frozen=True)
class _Projection:
    call: Call
    x: Ref
    weight: Ref  # one of the plan's, with a row for each column of the result
    bias: Ref | None
    width: int
    views: tuple[str, ...]  # of the result, and that itself
    has_epilogue: bool


def with_merged_projections(plan: Plan) -> Plan:
    """For frozen weights, which are joined once. A pair stays apart if that would cost either its epilogue.

    So do products of one row, which share a kernel without a copy of their weights.
    """
    calls = [step for step in plan.steps if isinstance(step, Call)]
    graph = _Graph(plan, calls)
    found = (graph.projection(call) for call in calls if kind_of(call) in PRODUCTS or "attention" in call.op)
    for _, run in groupby(found, key=lambda each: each and graph.likeness(each.x.name)):
        siblings = [each for each in run if each][:MOST_MERGED]
        if len(siblings) > 2 or (len(siblings) == 2 and not any(each.has_epilogue for each in siblings)):
            graph.merge(siblings)
    if not graph.new:
        return plan
    steps = tuple(each for call in calls for each in graph.new.get(call.writes, [call]))
    return replace(plan, steps=steps, specs=graph.specs).pruned()


class _Graph:
    def __init__(self, plan: Plan, calls: Sequence[Call]) -> None:
        self.specs = dict(plan.specs)
        self.new: dict[tuple[str, ...], list[Call]] = {}  # by what the call that they replace writes
        self._plan = plan
        self._makers = {name: call for call in calls for name in call.writes}
        self._readers: dict[str, list[Call]] = defaultdict(list)
        for call in calls:
            for name in call.reads:
                self._readers[name].append(call)

    def likeness(self, name: str) -> str:
        """Equal for equal views of one value."""
        call = self._makers.get(name)
        if call is None or not call.is_view:
            return name
        return repr((call.op, self.likeness(call.reads[0]), call.args[1:], call.kwargs, call.writes.index(name)))

    def projection(self, call: Call) -> _Projection | None:
        if call.op not in ("aten.mm.default", "aten.addmm.default") or call.kwargs:
            return None
        bias, (x, turned) = call.args[0] if len(call.args) == 3 else None, call.args[-2:]
        result, maker, weights = call.writes[0], self._makers.get(turned.name), self._plan.weight_set
        width = self.specs[result].shape[1]
        if maker is None or kind_of(maker) != "t" or maker.reads[0] not in weights:
            return None
        if not isinstance(width, int) or width % ALIGNMENT or not width or self.specs[result].shape[0] == 1:
            return None
        if bias and (bias.name not in weights or self.specs[bias.name].shape != (width,)):
            return None
        views, readers = [result], list[Call]()
        for name in views:
            views += [reader.writes[0] for reader in self._readers[name] if kind_of(reader) in _VIEWS]
            readers += [reader for reader in self._readers[name] if kind_of(reader) not in _VIEWS]
        is_free = all(map(_takes_any_strides, readers)) and set(views).isdisjoint(self._plan.outputs)
        if not is_free or not all(self._widened(name, width, 2 * width) for name in views):
            return None
        has_epilogue = any(torch.Tag.pointwise in each.operator.tags and kind_of(each) != "clone" for each in readers)
        return _Projection(call, x, maker.args[0], bias, width, tuple(views), has_epilogue)

    def merge(self, siblings: Sequence[_Projection]) -> None:
        first, steps = siblings[0], list[Call]()
        like, depth = self.specs[first.call.writes[0]], self.specs[first.weight.name].shape[1]
        width = sum(each.width for each in siblings)

        def add(op: str, args: tuple[Any, ...], shape: tuple[Any, ...], strides: tuple[Any, ...]) -> Ref:
            name = f"{first.call.writes[0]}_all{len(steps)}"
            self.specs[name] = replace(like, shape=shape, strides=strides)
            steps.append(Call(f"aten.{op}", args, {}, (name,), first.call.origin))
            return Ref(name)

        weight = add("cat.default", (tuple(each.weight for each in siblings),), (width, depth), (depth, 1))
        operands = first.x, add("t.default", (weight,), (depth, width), (1, depth))
        op, args = "mm.default", tuple(operands)
        if any(each.bias for each in siblings):
            zeros = (("new_zeros.default", (each.weight, (each.width,)), (each.width,), (1,)) for each in siblings)
            biases = tuple(each.bias or add(*made) for each, made in zip(siblings, zeros, strict=True))
            op, args = "addmm.default", (add("cat.default", (biases,), (width,), (1,)), *operands)
        whole, start = add(op, args, (like.shape[0], width), (width, 1)), 0
        for each in siblings:
            part = replace(each.call, op="aten.slice.Tensor", args=(whole, 1, start, start + each.width))
            self.new[each.call.writes] = [*steps, part] if each is first else [part]
            self.specs |= {name: spec for name in each.views if (spec := self._widened(name, each.width, width))}
            start += each.width

    def _widened(self, name: str, width: int, pitch: int) -> Spec | None:
        """A view of rows so wide, once they lie `pitch` apart. None if one of its dimensions runs across rows."""
        spec, strides = self.specs[name], []
        for pair in zip(spec.shape, spec.strides, strict=True):
            try:
                extent, stride = (Index.parse(size, self._plan.symbols) for size in pair)
            except ValueError:
                return None
            rows = stride.exactly_over(width)
            if rows is None and extent.high > 1 and (extent * stride).high > width:
                return None
            strides.append((stride if rows is None else rows * pitch).size)
        return replace(spec, strides=tuple(strides))


def _takes_any_strides(call: Call) -> bool:
    """And gives a dense result, which a write into part of a copy does not."""
    is_plain = call.op.startswith("aten.") and not (call.is_view or call.operator._schema.is_mutable)
    return is_plain and kind_of(call) != "copy" and not any(word in call.op for word in ("group_norm", "_scatter"))
