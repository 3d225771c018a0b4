"""Decides what the forward pass saves, and what the backward computes again, as a minimum cut.

All costs are in bytes moved. A saved value costs what it adds to the traffic, times a price; at higher prices memory
counts for more than time.
"""

from __future__ import annotations

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import networkx
import torch

from burnish.compiler.rewrite.graph import kind_of
from burnish.core.device import Device
from burnish.core.joint import Joint, following
from burnish.core.plan import Call, Plan, Ref, needed_steps
from burnish.core.roofline import work

_FLOPS_A_BYTE = {"cpu": 8, "cuda": 250}  # that take as long as moving it
_FUSED_SHARE = 8  # elementwise work inside another kernel takes about this many times less than moving its result
_ANY_PRICE = 1 << 16  # at which anything is computed again
_NEVER = 1 << 100
_FORWARD, _BACKWARD = ("forward",), ("backward",)
_HEAVY = re.compile("mm$|mv$|convolution|attention|pool")
_REDUCTIONS = ("sum", "mean", "amax")
_FREE = ("_to_copy", "clone", "cat", "arange", "full", "zeros", "ones", "scalar_tensor", "constant_pad_nd", "tril")


@dataclass(frozen=True)
class Saving:
    name: str  # completes "It recomputes ..."
    price: int
    in_stretches: bool = False  # whatever crosses the graph's narrow places is saved, so little is rebuilt at once
    goes_ahead: bool = True  # a loss's chunks go back during the forward pass, if they can


AUTOGRADS = Saving("nothing", 0)
FUSED = Saving("what fuses into the backward kernels", 1)
LEANER = (
    Saving("activations, norms and thin products", 3),
    Saving("whole stretches of layers", _ANY_PRICE, in_stretches=True),
)


def divided(
    joint: Joint, saving: Saving, device: Device, ahead: Sequence[str], unsaved: Collection[str]
) -> tuple[Plan, Plan]:
    """The forward pass also computes what is `ahead`, and saves none of `unsaved` if it can help that."""
    plan = joint.plan
    forward = _calls(needed_steps(plan.steps, (*joint.results, *ahead)))
    graph, kept, unsaved = _Graph(plan, forward), set(ahead), set(unsaved)
    for inside in joint.checkpoints:
        kept |= (leaving := graph.leaving(inside, joint.results) - unsaved)
        unsaved |= inside - leaving
    if saving.in_stretches:
        kept |= graph.at_narrow_places() - unsaved
    else:  # as autograd keeps a weight's cast: an optimiser may change the weight, unseen, before the backward pass
        kept |= following(plan, plan.weights) - following(plan, set(plan.inputs) - plan.weight_set) - unsaved
    saved = graph.saved(plan.outputs[len(joint.results) :], kept, unsaved, saving.price, device)
    backward = _backward(joint, {*joint.primals, *saved})
    wanted = set(backward.inputs).difference(joint.results)
    overwritten = (call.reads[0] for call in forward if call.op == "aten.copy_.default")
    old = {name: f"{name}_old" for name in overwritten if name in backward.inputs}
    steps = (*(Call("aten.clone.default", (Ref(name),), {}, (copy,)) for name, copy in old.items()), *forward)
    outputs = (*joint.results, *(name for name in saved if name in wanted), *old.values())
    specs = {**plan.specs, **{copy: plan.specs[name] for name, copy in old.items()}}
    whole = replace(plan, inputs=joint.primals, steps=steps, outputs=outputs, specs=specs)
    return whole.pruned(), backward.renamed(old)


def _calls(steps: Iterable[object]) -> list[Call]:
    return [step for step in steps if isinstance(step, Call)]


def _backward(joint: Joint, given: set[str]) -> Plan:
    """What it computes again comes just before its first use, so that it is held for the shortest time."""
    plan, outputs, tangents = joint.plan, tuple(joint.gradients.values()), tuple(joint.tangents.values())
    needed = _calls(plan.between((*given, *tangents), outputs).steps)
    writers = {name: call for call in needed for name in call.writes}
    backward, order = following(plan, tangents), dict[tuple[str, ...], Call]()
    for call in needed:
        if backward.isdisjoint(call.reads) and set(outputs).isdisjoint(call.writes):
            continue
        waiting, found = [call], {call.writes: call}
        while waiting:
            for earlier in filter(None, map(writers.get, waiting.pop().reads)):
                if earlier.writes not in order and earlier.writes not in found:
                    found[earlier.writes] = earlier
                    waiting.append(earlier)
        order |= sorted(found.items(), key=lambda item: plan.places[item[0][0]])
    reads = dict.fromkeys([*(name for call in order.values() for name in call.reads), *outputs])
    inputs = (*(name for name in reads if name in given and name not in writers), *tangents)
    return replace(plan, inputs=inputs, steps=tuple(order.values()), outputs=outputs).renamed({})


class _Graph:
    """The forward calls, and who reads their values."""

    def __init__(self, plan: Plan, forward: Sequence[Call]) -> None:
        self._plan, self._forward = plan, forward
        self._writers = {name: call for call in forward for name in call.writes}
        stages = accumulate(not call.is_view and _reads_memory(call) for call in forward)  # no kernel spans two
        self._stages = {name: stage for call, stage in zip(forward, stages, strict=True) for name in call.writes}
        self._sources: dict[str, str] = {}  # of each view
        self._readers: dict[str, list[Call]] = defaultdict(list)  # of a value or of any view of it
        for call in _calls(plan.steps):
            if call.is_view:
                self._sources |= dict.fromkeys(call.writes, self._source(call.reads[0]))
            for name in () if call.is_view else call.reads:
                self._readers[self._source(name)].append(call)

    def saved(
        self, gradients: Sequence[str], kept: Collection[str], unsaved: Collection[str], price: int, device: Device
    ) -> list[str]:
        """The values on the cut. A call on its far side runs in the backward pass too."""
        flow = networkx.DiGraph()
        flow.add_nodes_from([_FORWARD, _BACKWARD])
        for number, call in enumerate(self._forward):
            is_fixed = not call.is_view and (call.has_effects or any(name in kept for name in call.writes))
            flow.add_edge(_FORWARD, number, capacity=_NEVER if is_fixed else self._again(call, device))
            flow.add_edges_from((name, number) for name in call.reads if name in self._writers)
            for name in call.writes:
                dear = max(price, _ANY_PRICE) if name in unsaved else price
                flow.add_edge(number, name, capacity=_NEVER if call.is_view else dear * self._traffic(name))
        later = _calls(self._plan.between((*self._plan.inputs, *self._writers), gradients).steps)
        wanted = [*gradients, *(name for call in later for name in call.reads)]
        flow.add_edges_from((name, _BACKWARD) for name in wanted if name in self._writers)
        _, (near, far) = networkx.minimum_cut(flow, _FORWARD, _BACKWARD)
        return [
            name for number, call in enumerate(self._forward) for name in call.writes if number in near and name in far
        ]

    def leaving(self, inside: Collection[str], results: Iterable[str]) -> set[str]:
        """Those of some values that the rest of the forward pass uses."""
        outside = [name for call in self._forward if not any(x in inside for x in call.writes) for name in call.reads]
        return {source for source in map(self._source, (*outside, *results)) if source in inside}

    def at_narrow_places(self) -> set[str]:
        """What is alive where least is, in each of so many stretches that they hold about as much as one stretch."""
        last = {self._source(name): at for at, call in enumerate(self._forward) for name in call.reads}
        spans = {
            name: (at, last[name])
            for at, call in enumerate(self._forward)
            for name in call.writes
            if name in last and not call.is_view
        }
        made, change = [0] * len(self._forward), [0] * len(self._forward)
        for name, (first, end) in spans.items():
            made[first] += (size := self._bytes(name))
            change[first] += size
            change[end] -= size
        alive, totals = list(accumulate(change)), list(accumulate(made))
        if not any(alive):
            return set()
        count = round(math.sqrt(totals[-1] / statistics.median(filter(None, alive))))
        windows = defaultdict(list)
        for at, total in enumerate(totals):
            windows[round(count * total / totals[-1])].append(at)
        places = [min(window, key=alive.__getitem__) for number, window in windows.items() if 0 < number < count]
        return {name for name, (first, end) in spans.items() if any(first <= at < end for at in places)}

    def _again(self, call: Call, device: Device) -> int:
        """What a second run of a call costs."""
        if call.is_view:
            return 0
        if not _fuses(call):
            needs = work(replace(self._plan, inputs=call.reads, steps=(call,), outputs=call.writes))
            return 1 + needs.bytes + needs.flops // _FLOPS_A_BYTE[device.kind]
        size, name = self._bytes(call.writes[0]), call.writes[0]
        points = max(map(self._bytes, (name, *call.reads))) if kind_of(call) in _REDUCTIONS else size
        is_stored = any(_reads_memory(reader) and not self._is_forward(reader) for reader in self._readers[name])
        return 1 + points // _FUSED_SHARE + 2 * size * is_stored

    def _traffic(self, name: str) -> int:
        """A value that the forward pass stores in any case has only to be read."""
        calls = [self._writers[name], *filter(self._is_forward, self._readers[name])]
        waits = len({self._stages[write] for call in calls for write in call.writes}) > 1  # as a residual stream does
        return self._bytes(name) * (2 - (waits or any(map(_reads_memory, calls))))

    def _is_forward(self, call: Call) -> bool:
        return not call.writes or call.writes[0] in self._writers

    def _bytes(self, name: str) -> int:
        spec = self._plan.specs.get(name)
        return math.prod(map(int, spec.shape)) * spec.dtype.itemsize if spec else 0

    def _source(self, name: str) -> str:
        return self._sources.get(name, name)


def _reads_memory(call: Call) -> bool:
    """Whether its operands must be stored, as a library's are. Other calls can work them out as they go."""
    return call.has_effects or not call.op.startswith("aten.") or bool(_HEAVY.search(kind_of(call)))


def _fuses(call: Call) -> bool:
    """Whether it can be done inside the kernel of its reader."""
    kind = kind_of(call)
    is_elementwise = torch.Tag.pointwise in call.operator.tags or kind in _FREE or kind.endswith("_like")
    return is_elementwise or kind in _REDUCTIONS
