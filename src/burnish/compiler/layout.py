"""Carries images with their channels last from one convolution to the next, as the matrix units want them.

Each such value gets a twin in that layout. Whatever cannot take a twin reads a copy of it with the original's name and
strides, so results look as they do in eager. Copies that nothing reads are dropped, and the rest fuse into neighbours.
"""

from __future__ import annotations

import re
from dataclasses import replace

import torch

from burnish.compiler.ir.index import Index, dense_strides
from burnish.compiler.rewrite.graph import kind_of
from burnish.core.plan import Call, Plan, Ref

FEWEST_CONVOLUTIONS = 3  # with fewer, the copies in and out cost what the layout gains
FEWEST_FILTERS = 32  # else pixels fill vectors better than filters do
# With those that PyTorch tags as elementwise, the operators whose results lie as their operands do.
_FOLLOWERS = re.compile("batch_norm|(max|avg)_pool|upsample_(nearest|bilinear)|constant_pad|hardswish|prelu|^cat$")


def with_channels_last(plan: Plan) -> Plan:
    calls = [step for step in plan.steps if isinstance(step, Call)]
    if sum(_wants_it(call, plan) for call in calls) < FEWEST_CONVOLUTIONS:
        return plan
    twins = _Twins(plan)
    for call in calls:
        if _wants_it(call, plan) or twins.can_follow(call):
            twins.move(call)
        else:
            twins.steps.append(call)
    return replace(plan, steps=tuple(twins.steps), specs=twins.specs).pruned()


class _Twins:
    def __init__(self, plan: Plan) -> None:
        self.steps: list[Call] = []
        self.specs = dict(plan.specs)
        self._plan = plan
        self._twins: dict[str, str] = {}
        self._carried: set[str] = set()  # the values whose twins came first

    def can_follow(self, call: Call) -> bool:
        """Only where PyTorch too would put the result's channels last, as a region's kernels must match it."""
        if call.is_view or call.has_effects or not call.op.startswith("aten.") or self._carried.isdisjoint(call.reads):
            return False
        kind, plan = kind_of(call), self._plan
        is_elementwise = torch.Tag.pointwise in call.operator.tags and kind != "masked_fill"
        if not (is_elementwise or _FOLLOWERS.search(kind)) or "memory_format" in call.kwargs:
            return False
        deciding = call.reads if kind == "cat" else [name for name in call.reads if _has_a_layout(name, plan)][:1]
        return all(_is_plain_image(name, plan) for name in (*deciding, call.writes[0]))

    def move(self, call: Call) -> None:
        reads, writes = (
            [name for name in names if _is_plain_image(name, self._plan)] for names in (call.reads, call.writes)
        )
        for name in reads:
            if name not in self._twins:
                self._copy(name, self._new(name), torch.channels_last, call)
        names = {name: self._twins[name] for name in reads} | {name: self._new(name) for name in writes}
        self.steps.append(call.renamed(lambda name: names.get(name, name)))
        for name in writes:
            self._copy(names[name], name, torch.contiguous_format, call)
        self._carried.update(writes)

    def _new(self, name: str) -> str:
        twin = f"{name}_last"
        while twin in self.specs:
            twin += "_"
        spec, self._twins[name] = self.specs[name], twin
        shape = _indices(spec.shape, self._plan)
        batch, *pixels, channel = dense_strides([shape[0], *shape[2:], shape[1]])
        self.specs[twin] = replace(spec, strides=tuple(stride.size for stride in (batch, channel, *pixels)))
        return twin

    def _copy(self, source: str, target: str, form: torch.memory_format, near: Call) -> None:
        self.steps.append(Call("aten.clone.default", (Ref(source),), {"memory_format": form}, (target,), near.origin))


def _wants_it(call: Call, plan: Plan) -> bool:
    if kind_of(call) != "convolution" or call.args[6]:
        return False
    if not (_is_plain_image(call.reads[0], plan) and _is_plain_image(call.writes[0], plan)):
        return False
    filters = plan.specs[call.writes[0]].shape[1]
    return isinstance(filters, int) and filters >= FEWEST_FILTERS


def _has_a_layout(name: str, plan: Plan) -> bool:
    """Whether it has several channels and several pixels."""
    shape = plan.specs[name].shape if name in plan.specs else ()
    return len(shape) >= 3 and shape[-3] != 1 and set(shape[-2:]) != {1}


def _is_plain_image(name: str, plan: Plan) -> bool:
    """Whether it is contiguous, and would be laid out otherwise with its channels last."""
    if not _has_a_layout(name, plan) or len((spec := plan.specs[name]).shape) != 4:
        return False
    try:
        shape, strides = _indices(spec.shape, plan), _indices(spec.strides, plan)
    except ValueError:
        return False
    return all(n.constant == 1 or a is b for n, a, b in zip(shape, strides, dense_strides(shape), strict=True))


def _indices(sizes: tuple[int | str, ...], plan: Plan) -> list[Index]:
    return [Index.parse(size, plan.symbols) for size in sizes]
