"""Works through a wide product a few rows at a time, so that its result never exists whole.

That is for a product whose result is only reduced, as logits are by a loss. Every call that touches a value of that
width runs once for each chunk. What they leave for each row is joined, and their sums over rows are added up.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from burnish.compiler.rewrite.graph import kind_of, specs_of_results
from burnish.compiler.rewrite.patterns import PLAIN_MATMULS
from burnish.compiler.training.separable import Cut, cuts_of
from burnish.core.joint import following
from burnish.core.plan import Call, Plan, Ref, Spec

LEAST_BYTES = 4 << 20  # of a result; a smaller one may as well be held
WIDER = 2  # than it is deep, at least
FEWEST_ROWS = 256  # in a chunk, if there are enough: each chunk reads the other operand again
MOST_CHUNKS = 16  # which is as many as one kernel joins

_PRODUCTS = ("mm", "addmm")
_SIZES = ("size", "input_sizes")  # the arguments that spell out a result's shape


class Inseparable(Exception):
    pass


def wide_products(forward: Plan) -> list[str]:
    """The results of those that can go in chunks, and that reach no other product at their full width."""
    found = []
    for call in forward.steps:
        if isinstance(call, Call) and call.op in PLAIN_MATMULS:
            spec, depth = forward.specs[call.writes[0]], int(forward.specs[call.args[-1].name].shape[0])
            if int(spec.shape[1]) >= WIDER * depth and _elements(spec) * spec.dtype.itemsize >= LEAST_BYTES:
                with suppress(Inseparable):
                    chunking = Chunking(forward, call.writes[0])
                    is_alone = sum(kind_of(each) in _PRODUCTS for each in chunking.calls) == 1
                    found += [call.writes[0]] * (is_alone and chunking.leaves_little)
    return found


def wide_values(plan: Plan, product: str) -> list[str]:
    chunking = Chunking(plan, product)
    return [name for call in chunking.calls for name in call.writes if chunking.is_wide(name)]


def in_chunks(plan: Plan, products: Iterable[str]) -> Plan:
    for product in products:
        with suppress(Inseparable):
            plan = Chunking(plan, product).applied() if product in plan.places else plan
    return plan


class Chunking:
    """The calls that go with a product's rows, and how each is cut. May raise Inseparable."""

    def __init__(self, plan: Plan, product: str) -> None:
        self._plan, self._product = plan, product
        self._steps = [step for step in plan.steps if isinstance(step, Call)]
        self._readers: dict[str, list[int]] = defaultdict(list)
        for at, call in enumerate(self._steps):
            for name in call.reads:
                self._readers[name].append(at)
        self._cuts: dict[int, Cut] = {}  # by the place of the call
        self._dims: Cut = {}
        self._take(plan.places[product], product, 0)
        while between := self._between():
            name = next(name for name in self._steps[between[0]].reads if self._is_inside(name))
            if name not in self._dims:  # it needs a sum over all rows
                raise Inseparable
            self._take(between[0], name, self._dims[name])
        inner = ((name, cut) for at, cut in self._cuts.items() for name in self._steps[at].reads)
        self._units = math.gcd(*(int(plan.specs[name].shape[dim]) for name, dim in self._dims.items()))
        if self._units < 2 or any(self._is_inside(name) and name not in cut for name, cut in inner):
            raise Inseparable

    @property
    def calls(self) -> list[Call]:
        return [self._steps[at] for at in sorted(self._cuts)]

    @property
    def leaves_little(self) -> bool:
        """Several slices may each be narrow, and together all of the product."""
        others = (call for at, call in enumerate(self._steps) if at not in self._cuts)
        left = set(filter(self._is_inside, (*self._plan.outputs, *(name for call in others for name in call.reads))))
        specs = self._plan.specs
        return WIDER * sum(_elements(specs[name]) for name in left) <= _elements(specs[self._product])

    def is_wide(self, name: str) -> bool:
        specs = self._plan.specs
        return name in self._dims and WIDER * _elements(specs[name]) > _elements(specs[self._product])

    def applied(self) -> Plan:
        after, last = self._downstream(), max(self._cuts)
        if any(self._steps[at].has_effects for at in after if at < last):
            raise Inseparable  # they would lose their order
        others = [(at, call) for at, call in enumerate(self._steps) if at not in self._cuts]
        writer = _Writer(self._plan, self._dims, self._units)
        count = self._count()
        fed = following(self._plan, [self._product])
        # With all else before the product, whatever follows it joins its region.
        order = sorted(self._cuts, key=lambda at: (self._steps[at].writes[0] in fed, at))
        for first, stop in pairwise(round(number * self._units / count) for number in range(count + 1)):
            writer.chunk([(self._steps[at], self._cuts[at]) for at in order], range(first, stop))
        writer.join()
        before = [call for at, call in others if at < last and at not in after]
        later = [call for at, call in others if at > last or at in after]
        return replace(self._plan, steps=(*before, *writer.calls, *later), specs=writer.specs).pruned()

    def _count(self) -> int:
        """A chunk takes about as much memory as the other operand, whose gradient each chunk reads and writes."""
        left = self._steps[self._plan.places[self._product]].args[-2]
        rows, depth = map(int, self._plan.specs[left.name].shape)
        return min(max(2, rows // max(FEWEST_ROWS, depth)), MOST_CHUNKS, self._units)

    def _take(self, place: int, name: str, dim: int) -> None:
        waiting = [(place, name, dim)]
        while waiting:
            place, name, dim = waiting.pop()
            if place in self._cuts:
                continue
            cut = next((cut for cut in cuts_of(self._steps[place], self._plan) if cut.get(name) == dim), None)
            if cut is None or any(self._dims.setdefault(each, its) != its for each, its in cut.items()):
                raise Inseparable
            self._cuts[place] = cut
            for wide in filter(self.is_wide, cut):
                if wide in self._plan.outputs:
                    raise Inseparable
                if wide in self._plan.places:
                    waiting += [(at, wide, cut[wide]) for at in (self._plan.places[wide], *self._readers[wide])]

    def _is_inside(self, name: str) -> bool:
        return self._plan.places.get(name) in self._cuts

    def _downstream(self) -> set[int]:
        found, waiting = set[int](), list(self._cuts)
        while waiting:
            readers = {at for name in self._steps[waiting.pop()].writes for at in self._readers[name]}
            waiting += (new := readers - found - self._cuts.keys())
            found |= new
        return found

    def _between(self) -> list[int]:
        """The calls that come after some of the chunked ones, and before others."""
        after, found, waiting = self._downstream(), set[int](), list(self._cuts)
        while waiting:
            writers = {self._plan.places.get(name, -1) for name in self._steps[waiting.pop()].reads}
            waiting += (new := (writers & after) - found)
            found |= new
        return sorted(found)


class _Writer:
    """Values enter a chunk by `narrow`, and leave it by `resolve_conj`, which does nothing to real numbers.

    The compiler leaves both views to PyTorch. So equal chunks are equal regions, and no work is put off until the join.
    """

    def __init__(self, plan: Plan, dims: Cut, units: int) -> None:
        self.calls: list[Call] = []
        self.specs = dict(plan.specs)
        self._dims, self._units = dims, units
        self._parts: dict[str, list[str]] = defaultdict(list)
        self._sums: dict[str, str] = {}  # so far
        self._origin = ""

    def chunk(self, calls: Collection[tuple[Call, Cut]], units: range) -> None:
        made = {name for call, _ in calls for name in call.writes}
        given = dict.fromkeys(name for _, cut in calls for name in cut if name not in made)
        names = {name: self._narrowed(name, units) for name in given}
        for call, cut in calls:
            self._origin = call.origin
            part = _reading(self._resized(call, cut, units), {name: names[name] for name in call.reads if name in cut})
            if call.writes[0] not in cut and _is_narrow(self.specs[call.writes[0]]):
                if call.op == "aten.mm.default":
                    self._accumulate_product(call.writes[0], *part.args)
                    continue
                if kind_of(call) == "sum" and not call.kwargs.get("dtype"):
                    part = part.with_arguments(dtype=torch.float32)
            for name, new in zip(call.writes, self._add(part), strict=True):
                if self.specs[new].shape != self._shape(name, cut, units):  # as when a chunk of one row is squeezed
                    raise Inseparable
                names[name] = new
                if name in cut:
                    self._parts[name].append(self._stored(new))
                else:
                    self._accumulate(name, new)

    def join(self) -> None:
        for name, parts in self._parts.items():
            self._end(name, Call("aten.cat.default", (tuple(map(Ref, parts)), self._dims[name]), {}, (name,)))
        for name, total in self._sums.items():
            cast = {"dtype": dtype} if (dtype := self.specs[name].dtype) != self.specs[total].dtype else {}
            self._end(name, Call(f"aten.{'_to_copy' if cast else 'alias'}.default", (Ref(total),), cast, (name,)))

    def _end(self, name: str, call: Call) -> None:
        """Its readers may count on its strides."""
        (made,) = self._add(call)
        spec = self.specs[name]
        if self.specs[made] != spec and 0 not in spec.strides:
            place = {"dtype": spec.dtype, "device": torch.device(spec.device)}
            blank = Call("aten.empty_strided.default", (spec.shape, spec.strides), place, (f"{name}_blank",))
            self.specs[blank.writes[0]] = spec
            self.calls += [blank, Call("aten.copy.default", (Ref(blank.writes[0]), Ref(made)), {}, (name,))]
        else:
            self.calls[-1], self.specs[name] = replace(self.calls[-1], writes=(name,)), self.specs[made]

    def _accumulate(self, name: str, part: str) -> None:
        part = self._widened(part) if _is_narrow(self.specs[part]) else part
        total = self._make("add.Tensor", Ref(self._sums[name]), Ref(part)) if name in self._sums else part
        self._sums[name] = self._stored(total)

    def _accumulate_product(self, name: str, a: Ref, b: Ref) -> None:
        """Of 16-bit operands. Were each chunk's rounded to their type, a sum that cancels would be far off."""
        if self.specs[name].device == "cpu":  # where PyTorch has no `out_dtype`
            self._accumulate(name, self._make("mm.default", Ref(self._widened(a.name)), Ref(self._widened(b.name))))
        elif total := self._sums.get(name):
            self._sums[name] = self._new(self.specs[total])  # PyTorch 2.11 cannot work it out on the meta device
            operands = Ref(total), a, b, torch.float32
            self.calls.append(Call("aten.addmm.dtype", operands, {}, (self._sums[name],), self._origin))
        else:
            self._sums[name] = self._make("mm.dtype", a, b, torch.float32)

    def _widened(self, name: str) -> str:
        return self._make("_to_copy.default", Ref(name), dtype=torch.float32)

    def _narrowed(self, name: str, units: range) -> str:
        size = int(self.specs[name].shape[self._dims[name]]) // self._units
        return self._make("narrow.default", Ref(name), self._dims[name], size * units.start, size * len(units))

    def _stored(self, name: str) -> str:
        return self._make("resolve_conj.default", Ref(name))

    def _resized(self, call: Call, cut: Cut, units: range) -> Call:
        names, result = list(call.given), call.writes[0]
        if result not in cut or not (places := [names.index(name) for name in _SIZES if name in names]):
            return call
        args = list(call.args)
        args[places[0]] = self._shape(result, cut, units)
        return replace(call, args=tuple(args))

    def _shape(self, name: str, cut: Cut, units: range) -> tuple[int, ...]:
        sizes = enumerate(map(int, self.specs[name].shape))
        return tuple(size // self._units * len(units) if dim == cut.get(name) else size for dim, size in sizes)

    def _make(self, op: str, *args: Any, **kwargs: Any) -> str:
        return self._add(Call(f"aten.{op}", args, kwargs, ()))[0]

    def _add(self, call: Call) -> list[str]:
        try:
            specs = specs_of_results(call, [self.specs[name] for name in call.reads])
        except (RuntimeError, ValueError) as error:  # a view that only the whole tensor's strides allow
            raise Inseparable from error
        names = [self._new(spec) for spec in specs]
        self.calls.append(replace(call, writes=tuple(names), origin=call.origin or self._origin))
        return names

    def _new(self, spec: Spec) -> str:
        name = f"chunk{len(self.specs)}"
        while name in self.specs:
            name += "_"
        self.specs[name] = spec
        return name


def _reading(call: Call, names: Mapping[str, str]) -> Call:
    return call.renamed(lambda name: names.get(name, name))


def _is_narrow(spec: Spec) -> bool:
    return spec.dtype.is_floating_point and spec.dtype.itemsize < 4


def _elements(spec: Spec) -> int:
    """A broadcast dimension takes no room."""
    return math.prod(int(size) for size, stride in zip(spec.shape, spec.strides, strict=True) if stride)
