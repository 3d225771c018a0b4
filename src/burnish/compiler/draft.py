"""Writes the calls that take the place of one. It works out their specs itself, so sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from burnish.compiler.ir.index import Index, dense_strides
from burnish.core.plan import Call, Plan, Ref

Sizes = Sequence[Index]


class Draft:
    """All values have the type and the device of the replaced call's first result."""

    def __init__(self, reference: Plan, instead_of: Call) -> None:
        self._reference, self._call = reference, instead_of
        self._steps: list[Call] = []
        self._specs = dict(reference.specs)

    def finished(self, results: Sequence[Ref]) -> Plan:
        names = {}
        for name, result in zip(self._call.writes, results, strict=True):
            is_alike = self._has_strides(result, self.strides(Ref(name)))
            names[(result if is_alike else self._copied(result)).name] = name
        specs = self._specs | {old: self._specs[new] for old, new in names.items()}
        steps = (new for step in self._reference.steps for new in (self._steps if step is self._call else [step]))
        return replace(self._reference, steps=tuple(steps), specs=specs).renamed(names).pruned()

    def shape(self, x: Ref) -> tuple[Index, ...]:
        return tuple(Index.parse(size, self._reference.symbols) for size in self._specs[x.name].shape)

    def strides(self, x: Ref) -> tuple[Index, ...]:
        return tuple(Index.parse(size, self._reference.symbols) for size in self._specs[x.name].strides)

    def add(self, op: str, args: tuple[Any, ...], *shapes: Sizes, **kwargs: Any) -> list[Ref]:
        """A call whose results are contiguous."""
        results = [self._value(shape, dense_strides(shape)) for shape in shapes]
        self._steps.append(Call(op, args, kwargs, tuple(result.name for result in results), self._call.origin))
        return results

    def linear(self, rows: Ref, weights: Ref) -> Ref:
        shape = self.shape(rows)[0], self.shape(weights)[0]
        return self.add("aten.mm.default", (rows, self.transposed(weights)), shape)[0]

    def joined(self, parts: Sequence[Ref], dim: int = 0) -> Ref:
        """Parts of one shape."""
        shape = [size * len(parts) if each == dim else size for each, size in enumerate(self.shape(parts[0]))]
        return parts[0] if len(parts) == 1 else self.add("aten.cat.default", (tuple(parts), dim), shape)[0]

    def reshaped(self, x: Ref, shape: Sizes) -> Ref:
        x = x if self._has_strides(x, dense_strides(self.shape(x))) else self._copied(x)
        sizes = tuple(Ref(str(size)) if size.constant is None else size.constant for size in shape)
        return self.add("aten.view.default", (x, sizes), shape)[0]

    def transposed(self, x: Ref) -> Ref:
        """Its first two dimensions."""
        shape, strides = ((sizes[1], sizes[0], *sizes[2:]) for sizes in (self.shape(x), self.strides(x)))
        return self._view("aten.transpose.int", (x, 0, 1), shape, strides)

    def selected(self, x: Ref, index: int) -> Ref:
        """Along its first dimension."""
        return self._view("aten.select.int", (x, 0, index), self.shape(x)[1:], self.strides(x)[1:])

    def _copied(self, x: Ref) -> Ref:
        return self.add("aten.clone.default", (x,), self.shape(x), memory_format=torch.contiguous_format)[0]

    def _has_strides(self, x: Ref, strides: Sizes) -> bool:
        return all(n.constant == 1 or a is b for n, a, b in zip(self.shape(x), self.strides(x), strides, strict=True))

    def _view(self, op: str, args: tuple[Any, ...], shape: Sizes, strides: Sizes) -> Ref:
        view = self._value(shape, strides)
        self._steps.append(Call(op, args, {}, (view.name,), self._call.origin))
        return view

    def _value(self, shape: Sizes, strides: Sizes) -> Ref:
        name, like = f"made{len(self._specs)}", self._specs[self._call.writes[0]]
        self._specs[name] = replace(like, shape=tuple(n.size for n in shape), strides=tuple(n.size for n in strides))
        return Ref(name)
