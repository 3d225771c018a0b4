"""Makes one matmul of those that project one input, such as attention's queries, keys and values.

Each result becomes a slice of the whole, and is never copied: its readers just meet wider rows.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch

from burnish.compiler.ir.index import Index
from burnish.compiler.rewrite.graph import kind_of
from burnish.compiler.rewrite.patterns import PLAIN_MATMULS, PRODUCTS
from burnish.compiler.wiring import Wiring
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


def with_merged_projections(plan: Plan, allow_epilogues: bool = True, apart: Collection[str] = ()) -> Plan:
    """Frozen weights are joined once. A pair stays apart if that would cost either its epilogue.

    So do products of one row, which share a kernel without a copy of their weights, those whose results are
    named in `apart`, and without `allow_epilogues` all among which one has an epilogue.
    """
    graph = _Graph(plan)
    found = (None if call.writes[0] in apart else graph.projection(call) for call in graph.calls if is_heavy(call))
    for _, run in groupby(found, key=lambda each: each and graph.likeness(each.x.name)):
        siblings = [each for each in run if each][:MOST_MERGED]
        has_epilogue = any(each.has_epilogue for each in siblings)
        fewest = 3 if has_epilogue else 2
        if len(siblings) >= fewest and (allow_epilogues or not has_epilogue):
            graph.merge(siblings)
    return graph.changed()


def is_heavy(call: Call) -> bool:
    return kind_of(call) in PRODUCTS or "attention" in call.op


class _Graph(Wiring):
    def projection(self, call: Call) -> _Projection | None:
        if call.op not in PLAIN_MATMULS or call.kwargs:
            return None
        bias, (x, turned) = call.args[0] if len(call.args) == 3 else None, call.args[-2:]
        result, maker, weights = call.writes[0], self.maker(turned, "t.default"), self.plan.weight_set
        width = self.specs[result].shape[1]
        if maker is None or maker.reads[0] not in weights:
            return None
        if not isinstance(width, int) or width % ALIGNMENT or not width or self.specs[result].shape[0] == 1:
            return None
        if bias and (bias.name not in weights or self.specs[bias.name].shape != (width,)):
            return None
        views, readers = [result], list[Call]()
        for name in views:
            views += [reader.writes[0] for reader in self.readers(name) if kind_of(reader) in _VIEWS]
            readers += [reader for reader in self.readers(name) if kind_of(reader) not in _VIEWS]
        is_free = all(map(_takes_any_strides, readers)) and set(views).isdisjoint(self.plan.outputs)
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
            self.substitute(each.call, *(steps if each is first else ()), part)
            self.specs |= {name: spec for name in each.views if (spec := self._widened(name, each.width, width))}
            start += each.width

    def _widened(self, name: str, width: int, pitch: int) -> Spec | None:
        """A view of rows so wide, once they lie `pitch` apart. None if one of its dimensions runs across rows."""
        spec, strides = self.specs[name], []
        for pair in zip(spec.shape, spec.strides, strict=True):
            try:
                extent, stride = (Index.parse(size, self.plan.symbols) for size in pair)
            except ValueError:
                return None
            rows = stride.exactly_over(width)
            if rows is None and extent.high > 1 and (extent * stride).high > width:
                return None
            strides.append((stride if rows is None else rows * pitch).size)
        return replace(spec, strides=tuple(strides))


def _takes_any_strides(call: Call) -> bool:
    """And gives a dense result, which a write into part of a copy does not. A draw may follow the strides."""
    is_plain = call.op.startswith("aten.") and not (call.is_view or call.draws or call.operator._schema.is_mutable)
    return is_plain and kind_of(call) != "copy" and not any(word in call.op for word in ("group_norm", "_scatter"))
