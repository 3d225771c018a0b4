"""Writes the calls that take the place of others. It works out their specs itself, so sizes may be symbolic."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from burnish.compiler.ir.index import Index, dense_strides
from burnish.core.plan import Call, Plan, Ref

Sizes = Sequence[Index]


class Draft:
    """All new values have the type and the device of the one that they are `like`."""

    def __init__(self, reference: Plan, instead_of: Sequence[Call], like: str) -> None:
        self._reference, self._replaced, self._like = reference, instead_of, reference.specs[like]
        self._steps: list[Call] = []
        self._specs = dict(reference.specs)

    @property
    def last(self) -> Call:
        return self._steps[-1]

    def so_far(self, outputs: Sequence[Ref]) -> Plan:
        names = tuple(output.name for output in outputs)
        return replace(self._reference, steps=tuple(self._steps), outputs=names, specs=self._specs)

    def finished(self, results: Mapping[str, Ref]) -> Plan:
        """The new calls stand where the first old one stood. `results` are by the names that they take over."""
        names: dict[str, str] = {}
        taken = set(self._reference.specs)  # a result shares memory with no old value, and with no other result
        for name, result in results.items():
            if self._memory(result) in taken or not self._has_strides(result, self.strides(Ref(name))):
                result = self._copied(result)
            taken.add(self._memory(result))
            names[result.name] = name
        specs = self._specs | {old: self._specs[new] for old, new in names.items()}
        new = {id(call): () for call in self._replaced} | {id(self._replaced[0]): self._steps}
        steps = tuple(each for step in self._reference.steps for each in new.get(id(step), [step]))
        return replace(self._reference, steps=steps, specs=specs).renamed(names).pruned()

    def shape(self, x: Ref) -> tuple[Index, ...]:
        return tuple(Index.parse(size, self._reference.symbols) for size in self._specs[x.name].shape)

    def strides(self, x: Ref) -> tuple[Index, ...]:
        return tuple(Index.parse(size, self._reference.symbols) for size in self._specs[x.name].strides)

    def add(self, op: str, args: tuple[Any, ...], *shapes: Sizes, **kwargs: Any) -> list[Ref]:
        """A call whose results are contiguous."""
        results = [self._value(shape, dense_strides(shape)) for shape in shapes]
        self._steps.append(Call(op, args, kwargs, tuple(result.name for result in results), self._replaced[0].origin))
        return results

    def again(self, call: Call, times: int) -> list[Ref]:
        """A call of the reference's, on new operands with so many times the rows."""
        results = []
        for old in map(Ref, call.writes):
            shape, strides = self.shape(old), self.strides(old)
            if times > 1:
                shape = shape[0] * times, *shape[1:]
                strides = self.strides(call.args[0]) if call.is_view else dense_strides(shape)
            results.append(self._value(shape, strides))
        self._steps.append(replace(call, writes=tuple(result.name for result in results)))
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

    def sliced(self, x: Ref, start: int, stop: int, dim: int = 0) -> Ref:
        shape = tuple(Index.of(stop - start) if each == dim else size for each, size in enumerate(self.shape(x)))
        if shape == self.shape(x):
            return x
        return self._view("aten.slice.Tensor", (x, dim, start, stop), shape, self.strides(x))

    def _memory(self, x: Ref) -> str:
        view = next((call for call in self._steps if call.is_view and x.name in call.writes), None)
        return self._memory(view.args[0]) if view else x.name

    def _copied(self, x: Ref) -> Ref:
        return self.add("aten.clone.default", (x,), self.shape(x), memory_format=torch.contiguous_format)[0]

    def _has_strides(self, x: Ref, strides: Sizes) -> bool:
        return all(n.constant == 1 or a is b for n, a, b in zip(self.shape(x), self.strides(x), strides, strict=True))

    def _view(self, op: str, args: tuple[Any, ...], shape: Sizes, strides: Sizes) -> Ref:
        view = self._value(shape, strides)
        self._steps.append(Call(op, args, {}, (view.name,), self._replaced[0].origin))
        return view

    def _value(self, shape: Sizes, strides: Sizes) -> Ref:
        name, sizes = f"made{len(self._specs)}", tuple(n.size for n in shape)
        self._specs[name] = replace(self._like, shape=sizes, strides=tuple(n.size for n in strides))
        return Ref(name)
