"""Computes only the row that is picked, as a decoder picks a prompt's last token and a classifier its first.

The pick moves up through all that treats rows apart. In a transformer that is the last layer, as far as its attention.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from burnish.compiler.ir.index import Index, dense_strides, product
from burnish.compiler.layout import is_elementwise
from burnish.compiler.repeats import returned_memory
from burnish.compiler.rewrite.graph import kind_of
from burnish.core.plan import Call, Plan, Ref, Size

_RESHAPES = ("aten.view.default", "aten._unsafe_view.default")
_KEEPING_ORDER = ("alias", "expand", "select", "slice", "squeeze", "unsqueeze")


class _Pick(NamedTuple):
    """One of every `length` rows. A value's rows are its last dimension but one."""

    length: Index
    place: int


def with_picks_first(plan: Plan) -> Plan:
    """Only if that spares part of a product: fusion sees to the rest."""
    return _Picker(plan).plan()


class _Picker:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._specs = plan, dict(plan.specs)
        self._calls = [step for step in plan.steps if isinstance(step, Call)]
        self._steps: list[Call] = []
        self._parts: dict[tuple[str, _Pick], str] = {}  # the picked rows of values

    def plan(self) -> Plan:
        picks = self._picks()
        if not any(kind_of(call) in ("mm", "addmm") and call.writes[0] in picks for call in self._calls):
            return self._plan
        repacked: set[str] = set()  # the picks that were views with gaps, and the views of those
        for call in self._calls:
            if call.writes and (pick := picks.get(call.writes[0])):
                self._narrow(call, pick)
            elif call.is_view and (pick := picks.get(call.reads[0])):
                self._reshape(self._parts[call.reads[0], pick], call.writes[0], call)
                repacked.update(call.writes)
            elif call.is_view and call.reads[0] in repacked:
                self._reshape(call.reads[0], call.writes[0], call)
                repacked.update(call.writes)
            else:
                self._steps.append(call)
        return replace(self._plan, steps=tuple(self._steps), specs=self._specs).pruned()

    def _picks(self) -> dict[str, _Pick]:
        """For the values of which all readers want the same rows, and whose calls can make those alone."""
        wanted: dict[str, _Pick | None] = dict.fromkeys(self._plan.outputs)  # None stands for all rows
        found, strided = dict[str, _Pick](), self._whose_strides_show()
        for call in reversed(self._calls):
            pick = wanted.get(call.writes[0]) if call.writes else None
            if pick and wanted.keys().isdisjoint(call.writes[1:]) and (operands := self._by_rows(call, pick)):
                found[call.writes[0]] = pick
                asked = dict.fromkeys(operands, pick)
            elif strided.isdisjoint(call.writes) and (pick := self._picked_by(call)):
                asked = {call.reads[0]: pick}
            else:
                asked = {}
            for name in call.reads:
                is_agreed = wanted.setdefault(name, asked.get(name)) == asked.get(name)
                wanted[name] = asked.get(name) if is_agreed else None
        for call in self._calls:
            if call.is_view and call.reads[0] not in found:  # it costs nothing whole
                found.pop(call.writes[0], None)
        return found

    def _whose_strides_show(self) -> set[str]:
        """Results, and what is viewed in another order. A pick among them must keep its gaps."""
        names = returned_memory(self._plan, self._calls)
        for call in reversed(self._calls):
            if call.is_view and not (self._only_reshapes(call) and names.isdisjoint(call.writes)):
                names.add(call.reads[0])
        return names

    def _picked_by(self, call: Call) -> _Pick | None:
        """From a value that is not dense in rows, PyTorch would hand another layout on to later results."""
        if kind_of(call) not in ("select", "slice") or not self._is_described(call):
            return None
        given, shape = call.given, self._shape(call.reads[0])
        place, rank = given.get("index", given.get("start")) or 0, len(shape)
        if rank < 2 or given.get("dim", 0) % rank != rank - 2 or not isinstance(place, int):
            return None
        rows = shape[-2]
        is_one_row = rows.low > 1 and product(self._shape(call.writes[0])) * rows is product(shape)
        is_inside = -rows.low <= place < rows.low
        return _Pick(rows, place) if is_one_row and is_inside and self._is_dense(call.reads[0]) else None

    def _by_rows(self, call: Call, pick: _Pick) -> Sequence[str]:
        """The operands of which it then needs only the same rows. Nothing, if it mixes rows."""
        if call.has_effects or not self._is_described(call):
            return ()
        kind, given, shape = kind_of(call), call.given, self._shape(call.writes[0])
        tall = [name for name in call.reads if self._has_rows(name, pick)]
        if kind in ("mm", "addmm"):
            return [name for name in tall if name != given["mat2"].name and call.args.count(given["mat2"]) == 1]
        is_apart = (
            is_elementwise(call)
            or (kind in ("clone", "_to_copy") and given.get("memory_format") in (None, torch.contiguous_format))
            or (call.op in _RESHAPES and self._shape(call.reads[0])[-1:] == shape[-1:])
            or (kind in ("mean", "sum") and given.get("keepdim") and given.get("dim") in ((-1,), (len(shape) - 1,)))
            or (kind == "native_layer_norm" and len(given["normalized_shape"]) == 1)
        )
        return tall if is_apart else ()

    def _narrow(self, call: Call, pick: _Pick) -> None:
        parts = {name: self._part(name, pick, call) for name in self._by_rows(call, pick)}
        parts |= {name: self._new_part(name, pick) for name in call.writes}
        if call.is_view:
            self._reshape(parts[call.reads[0]], parts[call.writes[0]], call)
        else:
            self._steps.append(call.renamed(lambda name: parts.get(name, name)))

    def _part(self, name: str, pick: _Pick, near: Call) -> str:
        """Of a dense value that is made whole, a view. From any other, PyTorch might make results in another layout."""
        if (name, pick) not in self._parts:
            part, spec = self._new_part(name, pick), self._specs[name]
            (*outer, step, last), (*groups, width) = spec.strides, self._specs[part].shape
            leap = (self._indices([step])[0] * pick.length).size
            split, row = f"{part}_split", f"{part}_row"
            self._specs[split] = replace(
                spec, shape=(*groups, pick.length.size, width), strides=(*outer, leap, step, last)
            )
            self._specs[row] = replace(self._specs[part], strides=(*outer, leap, last))
            self._add("view.default", name, split, near, self._sizes(split))
            self._add("select.int", split, row, near, -2, pick.place)
            if self._is_dense(name):
                self._parts[name, pick] = row
            else:
                self._add("clone.default", row, part, near, memory_format=torch.contiguous_format)
        return self._parts[name, pick]

    def _new_part(self, name: str, pick: _Pick) -> str:
        *outer, rows, width = self._shape(name)
        part = self._parts[name, pick] = f"{name}_picked{len(self._parts)}"
        self._describe(part, name, [*outer, rows // pick.length, width])
        return part

    def _reshape(self, source: str, name: str, near: Call) -> None:
        self._describe(name, name, self._shape(name))
        self._add("view.default", source, name, near, self._sizes(name))

    def _add(self, op: str, source: str, name: str, near: Call, *args: Any, **kwargs: Any) -> None:
        self._steps.append(Call(f"aten.{op}", (Ref(source), *args), kwargs, (name,), near.origin))

    def _describe(self, name: str, like: str, shape: Sequence[Index]) -> None:
        sizes, strides = (tuple(each.size for each in indices) for indices in (shape, dense_strides(shape)))
        self._specs[name] = replace(self._specs[like], shape=sizes, strides=strides)

    def _only_reshapes(self, call: Call) -> bool:
        if call.op not in _RESHAPES and kind_of(call) not in _KEEPING_ORDER:
            return False
        return self._is_described(call) and product(self._shape(call.reads[0])) is product(self._shape(call.writes[0]))

    def _is_dense(self, name: str) -> bool:
        return self._indices(self._specs[name].strides) == list(dense_strides(self._shape(name)))

    def _has_rows(self, name: str, pick: _Pick) -> bool:
        shape = self._shape(name) if name in self._specs else []
        return len(shape) > 1 and shape[-2].exactly_over(pick.length) is not None

    def _is_described(self, call: Call) -> bool:
        try:
            for name in (*call.reads[:1], *call.writes):
                self._shape(name)
        except (KeyError, ValueError):
            return False
        return True

    def _shape(self, name: str) -> list[Index]:
        return self._indices(self._specs[name].shape)

    def _indices(self, sizes: Sequence[Size]) -> list[Index]:
        return [Index.parse(size, self._plan.symbols) for size in sizes]

    def _sizes(self, name: str) -> tuple[int | Ref, ...]:
        return tuple(size if isinstance(size, int) else Ref(size) for size in self._specs[name].shape)
