"""Carries values through a graph in the layout that its products want, whatever eager would have given them.

Each such value gets a twin in that layout. Whatever cannot take a twin reads a copy of it with the original's name and
strides, so results look as they do in eager. Copies that nothing reads are dropped, and the rest fuse into neighbours.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch

from burnish.compiler.ir.index import Index, dense_strides
from burnish.compiler.rewrite.graph import kind_of
from burnish.core.plan import Call, Plan, Ref, Size

FEWEST_WANTING = 3  # calls; with fewer, the copies in and out cost what the layout gains
FEWEST_FILTERS = 32  # else pixels fill vectors better than filters do
# With those that PyTorch tags as elementwise, the operators whose results lie as their operands do.
_FOLLOWERS = re.compile("batch_norm|(max|avg)_pool|upsample_(nearest|bilinear)|constant_pad|hardswish|prelu|^cat$")

Order = tuple[int, ...]  # of dimensions in memory, the outermost first
CHANNELS_LAST = (0, 2, 3, 1)


def with_channels_last(plan: Plan) -> Plan:
    return _ChannelsLast(plan).carried()


def with_streams_in_rows(plan: Plan) -> Plan:
    return _Rows(plan).carried()


class _Twins:
    """A subclass says which values have twins and how those lie, and which calls read and write them."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._specs = plan, dict(plan.specs)
        self._steps: list[Call] = []
        self._twins: dict[str, str] = {}
        self._carried: set[str] = set()  # the values whose twins came first

    def carried(self) -> Plan:
        calls = [step for step in self._plan.steps if isinstance(step, Call)]
        if sum(map(self._wants, calls)) < FEWEST_WANTING:
            return self._plan
        for call in calls:
            if self._wants(call) or (not self._carried.isdisjoint(call.reads) and self._can_follow(call)):
                self._move(call)
            else:
                self._steps.append(call)
        return replace(self._plan, steps=tuple(self._steps), specs=self._specs).pruned()

    def _wants(self, call: Call) -> bool:
        raise NotImplementedError

    def _can_follow(self, call: Call) -> bool:
        """Only where PyTorch too would lay the result out so, as a region's kernels must match it."""
        raise NotImplementedError

    def _twin_order(self, name: str) -> Order | None:
        raise NotImplementedError

    def _is_copied_for_each_reader(self, name: str) -> bool:
        return False

    def _move(self, call: Call) -> None:
        reads, writes = ([name for name in names if self._twin_order(name)] for names in (call.reads, call.writes))
        for name in reads:
            if name not in self._twins or self._is_copied_for_each_reader(name):
                self._copy(name, self._new_twin(name), call)
        names = {name: self._twins[name] for name in reads} | {name: self._new_twin(name) for name in writes}
        self._steps.append(call.renamed(lambda name: names.get(name, name)))
        for name in writes:
            self._copy(names[name], name, call)
        self._carried.update(writes)

    def _new_twin(self, name: str) -> str:
        shape, order = self._specs[name].shape, self._twin_order(name) or ()
        self._twins[name] = self._new(name, shape, [stride.size for stride in self._dense(shape, order)])
        return self._twins[name]

    def _new(self, like: str, shape: Sequence[Size], strides: Sequence[Size]) -> str:
        name = f"{like}_twin"
        while name in self._specs:
            name += "_"
        self._specs[name] = replace(self._specs[like], shape=tuple(shape), strides=tuple(strides))
        return name

    def _copy(self, source: str, target: str, near: Call) -> None:
        def add(op: str, result: str, operand: str, *args: Order, **kwargs: torch.memory_format) -> None:
            self._steps.append(Call(f"aten.{op}.default", (Ref(operand), *args), kwargs, (result,), near.origin))

        def permuted(name: str) -> str:
            spec = self._specs[name]
            return self._new(name, [spec.shape[dim] for dim in order], [spec.strides[dim] for dim in order])

        order = self._order(target) or ()
        if order == CHANNELS_LAST:
            add("clone", target, source, memory_format=torch.channels_last)
        elif _is_plain(order):
            add("clone", target, source, memory_format=torch.contiguous_format)
        else:
            add("permute", before := permuted(source), source, order)
            add("clone", after := permuted(target), before, memory_format=torch.contiguous_format)
            add("permute", target, after, tuple(map(order.index, range(len(order)))))

    def _order(self, name: str) -> Order | None:
        """None unless it is dense. Where dimensions of one leave a choice, the usual orders come first."""
        if name not in self._specs:
            return None
        spec = self._specs[name]
        try:
            strides, shape = self._indices(spec.strides), self._indices(spec.shape)
        except ValueError:
            return None
        plain = tuple(range(len(shape)))
        own = tuple(sorted(plain, key=lambda dim: -strides[dim].typical))
        for order in (plain, *[CHANNELS_LAST] * (len(shape) == 4), own):
            dims = zip(shape, strides, self._dense(spec.shape, order), strict=True)
            if all(extent.constant == 1 or stride is dense for extent, stride, dense in dims):
                return order
        return None

    def _dense(self, shape: Sequence[Size], order: Order) -> list[Index]:
        strides = dense_strides(self._indices([shape[dim] for dim in order]))
        return [strides[order.index(dim)] for dim in range(len(order))]

    def _indices(self, sizes: Sequence[Size]) -> list[Index]:
        return [Index.parse(size, self._plan.symbols) for size in sizes]


class _ChannelsLast(_Twins):
    """From one convolution to the next."""

    def _wants(self, call: Call) -> bool:
        if kind_of(call) not in ("convolution", "convolution_backward") or call.given["transposed"]:
            return False
        source, result = call.given["input"].name, call.given.get("grad_output", Ref(call.writes[0])).name
        if not (self._twin_order(source) and self._twin_order(result)):
            return False
        filters = self._specs[result].shape[1]
        is_given = source in self._carried and self._is_on_a_gpu(source)
        return is_given or (isinstance(filters, int) and filters >= FEWEST_FILTERS)

    def _is_copied_for_each_reader(self, name: str) -> bool:
        """A GPU's convolution reads either layout, so a copy that it alone needs is never made."""
        return name in self._plan.inputs and name not in self._plan.weight_set and self._is_on_a_gpu(name)

    def _move(self, call: Call) -> None:
        """With channels last, PyTorch's batch norm on a CPU sums a whole batch in one float, and errs far more.

        So that call keeps eager's layout, between copies that a kernel in its place would never make.
        """
        result, is_training = call.writes[0], call.given.get("training") or call.given.get("train")
        if "batch_norm" in kind_of(call) and is_training and not self._is_on_a_gpu(result):
            self._steps.append(call)
            self._copy(result, self._new_twin(result), call)
            self._carried.add(result)
        else:
            super()._move(call)

    def _is_on_a_gpu(self, name: str) -> bool:
        return self._specs[name].device.startswith("cuda")

    def _can_follow(self, call: Call) -> bool:
        kind = kind_of(call)
        if not (is_elementwise(call) or (_is_functional(call) and _FOLLOWERS.search(kind))):
            return False
        deciding = call.reads if kind == "cat" else [name for name in call.reads if self._has_a_layout(name)][:1]
        return all(map(self._twin_order, (*deciding, call.writes[0])))

    def _twin_order(self, name: str) -> Order | None:
        return CHANNELS_LAST if self._has_a_layout(name) and self._order(name) == (0, 1, 2, 3) else None

    def _has_a_layout(self, name: str) -> bool:
        """Whether it has several channels and several pixels."""
        shape = self._specs[name].shape if name in self._specs else ()
        return len(shape) >= 3 and shape[-3] != 1 and set(shape[-2:]) != {1}


class _Rows(_Twins):
    """In eager, a residual stream that began as a transposed view stays transposed, against all that is added to it."""

    def _wants(self, call: Call) -> bool:
        return self._is_transposed(call) and not all(map(self._twin_order, self._whole_operands(call)))

    def _can_follow(self, call: Call) -> bool:
        return kind_of(call) == "native_layer_norm" or self._is_transposed(call)

    def _is_transposed(self, call: Call) -> bool:
        """Whether its result is, and would not be if its operands were not."""
        if not (is_elementwise(call) and self._twin_order(call.writes[0]) and self._whole_operands(call)):
            return False
        return all(self._twin_order(name) or self._descends(name) for name in call.reads if name in self._specs)

    def _twin_order(self, name: str) -> Order | None:
        order = self._order(name)
        return tuple(sorted(order)) if order and order != CHANNELS_LAST and not _is_plain(order) else None

    def _whole_operands(self, call: Call) -> list[str]:
        shape = self._specs[call.writes[0]].shape
        return [name for name in call.reads if self._order(name) and self._specs[name].shape == shape]

    def _descends(self, name: str) -> bool:
        """Whether its strides do, apart from those along which it is broadcast."""
        spec = self._specs[name]
        try:
            strides = self._indices([n for n, size in zip(spec.strides, spec.shape, strict=True) if n and size != 1])
        except ValueError:
            return False
        return all((outer - inner).typical > 0 for outer, inner in pairwise(strides))


def _is_plain(order: Order) -> bool:
    return list(order) == sorted(order)


def _is_functional(call: Call) -> bool:
    return call.op.startswith("aten.") and not (call.is_view or call.has_effects or "memory_format" in call.kwargs)


def is_elementwise(call: Call) -> bool:
    return _is_functional(call) and torch.Tag.pointwise in call.operator.tags and kind_of(call) != "masked_fill"
