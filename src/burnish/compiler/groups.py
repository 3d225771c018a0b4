"""Groups of calls, which become regions, and the pass over a graph that first forms them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from itertools import count
from operator import itemgetter

import torch

from burnish.compiler.ir.nest import volume
from burnish.compiler.lower import Lowering, buffer_of, lower_alone
from burnish.compiler.lower.site import ONE, Tensor
from burnish.compiler.rewrite.graph import kind_of
from burnish.compiler.spellings import has_spelling
from burnish.core.codes import LEVELS
from burnish.core.device import Device
from burnish.core.plan import Call, Plan
from burnish.core.problem import Region

# Past this, fusing saves little more, and kernels grow slow to compile.
MOST_CALLS = 48
MOST_READERS = 4  # of a value that draws calls forwards; with more, all their results would wait in memory at once
_SPELLED = 3  # the matmuls that a call with a spelling counts as: more than a chain's, so that it stays alone
_MATMULS = {"mm", "addmm", "bmm", "baddbmm", "mv"}
CUTS = {"slice", "select", "split", "split_with_sizes", "unbind"}


@dataclass(eq=False)
class Group:
    calls: list[Call]
    lowered: bool
    matmuls: int = 0
    epoch: int = 0  # how many calls that write to an argument come before it
    sources: set[str] = field(default_factory=set)  # what it reads, seen through views
    is_loop: bool = False  # then it is complete
    operands: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # of its matmuls
    products: set[str] = field(default_factory=set)  # their results
    widths: dict[str, int] = field(default_factory=dict)  # the elements that each other reduction takes, by its result

    @property
    def streams(self) -> bool:
        """Whether it multiplies matrices by vectors, and does no other product."""
        has_vectors = all(ONE in (a.shape[-2], b.shape[-2]) for a, b in self.operands)
        return self.matmuls == 1 and bool(self.operands) and has_vectors

    @property
    def writes(self) -> set[str]:
        return {name for call in self.calls for name in call.writes}

    def can_take(self, other: Group) -> bool:
        has_room = not (self.matmuls and other.matmuls) and self.matmuls + other.matmuls < _SPELLED
        fits = has_room and len(self.calls) + len(other.calls) <= MOST_CALLS
        is_open = self.lowered and other.lowered and not (self.is_loop or other.is_loop)
        return is_open and self.epoch == other.epoch and fits

    def can_pass(self, other: Group) -> bool:
        return self.lowered and self.epoch == other.epoch

    def take(self, other: Group) -> None:
        self.calls += other.calls
        self.matmuls += other.matmuls
        self.sources |= other.sources
        self.operands += other.operands
        self.products |= other.products
        self.widths |= other.widths


def grown_forwards(
    plan: Plan, device: Device, lower_matmuls: bool, loops: Sequence[Sequence[Call]]
) -> tuple[list[Group], dict[str, Call]]:
    """Each call joins a group that it reads from, if it can. That makes epilogues, in a valid order."""
    used = {name for step in plan.steps for name in step.reads} | set(plan.outputs)
    pinned, readings, spread = _addressed_directly(plan) | _left_blank(plan), _readings(plan), _spread(plan)
    line, deferred = _Line(), _deferred(plan, readings)
    views: dict[str, Call] = {}
    lowerings: dict[str, Lowering | None] = {}  # a model's layers repeat the same calls
    epoch = 0
    free = (loop for loop in loops if pinned.isdisjoint(name for call in loop for name in call.writes))
    loop_of = {id(call): loop for loop in free for call in loop}
    for call in plan.steps:
        assert isinstance(call, Call)
        if loop := loop_of.get(id(call)):
            if call is loop[0]:
                line.add(_whole_loop(loop, views, epoch), {})
            continue
        if (likeness := _likeness(call, plan, used)) not in lowerings:
            lowerings[likeness] = lower_alone(call, plan, used, device)
        alone = None if pinned.intersection(call.writes) else lowerings[likeness]
        if alone is not None and call.is_view:
            views.update(dict.fromkeys(call.writes, call))
            continue
        matmuls = alone.products if alone else 0
        lowered = alone is not None and matmuls <= 2 * lower_matmuls
        if lower_matmuls and has_spelling(call, plan, used) and not pinned.intersection(call.writes):
            matmuls, lowered = _SPELLED, True
        epoch += call.operator._schema.is_mutable
        new = Group([call], lowered, matmuls, epoch, {source_of(name, views) for name in call.reads})
        if alone and lowered:
            new.operands += alone.matmuls
            new.products.update(call.writes if matmuls else ())
            if widths := [volume(nest.axes).high for nest in alone.nests if nest.reduces and not matmuls]:
                new.widths[call.writes[0]] = max(widths)
        sizes = {source_of(name, views): elements_of(name, plan) for name in call.reads if lowered and not matmuls}
        # Work on one part of a product is no epilogue of it. It is left to be a prologue of whatever reads it.
        divided = {name for name in sizes if _is_divided(readings[name]) and line.has_product(name, spread)}
        least = max((sizes[name] for name in divided), default=0)
        sizes = {name: n for name, n in sizes.items() if name not in divided and n >= least}
        follows_its_reader = sizes and (call.writes[0] in deferred or _enlarges(call, new.sources, plan))
        line.add(new, {} if follows_its_reader else _drawing(sizes, readings))
    return line.groups, views


class _Line:
    """Groups in an order in which they can run."""

    def __init__(self) -> None:
        self._writers: dict[str, Group] = {}
        self._places: dict[Group, tuple[float, ...]] = {}  # each ends in infinity, which leaves room before it
        self._numbers = count()

    @property
    def groups(self) -> list[Group]:
        return sorted(self._places, key=self._places.__getitem__)

    def has_product(self, name: str, spread: Collection[str]) -> bool:
        """A product with a vector counts only if it is `spread` over larger values. Else each reader takes its part."""
        writer = self._writers.get(name)
        return writer is not None and bool(writer.matmuls) and (name in spread or not writer.streams)

    def add(self, new: Group, sizes: Mapping[str, int]) -> None:
        """It joins the writer of the largest of these values if it can, and else that of the latest."""
        hosts = [(n, self._writers[name]) for name, n in sizes.items() if name in self._writers]
        hosts.sort(key=lambda host: self._places[host[1]], reverse=True)
        choices = [max(hosts, key=itemgetter(0))[1], hosts[0][1]] if hosts else []
        if host := next((each for each in choices if each.can_take(new) and self._make_way(each, new)), None):
            host.take(new)
        else:
            self._places[new] = next(self._numbers), math.inf
        self._writers.update(dict.fromkeys(new.writes, host or new))

    def _make_way(self, host: Group, new: Group) -> bool:
        """Moves all else that `new` needs before `host`, unless some of that needs `host` or may not move."""
        place, waiting, needed = self._places[host], [new], set[Group]()
        while waiting:
            reader = waiting.pop()
            for source in set(filter(None, map(self._writers.get, reader.sources))) - needed - {reader}:
                is_later = self._places[source] > place
                if (source is host and reader is not new) or (is_later and not source.can_pass(host)):
                    return False
                if is_later:
                    needed.add(source)
                    waiting.append(source)
        for group in sorted(needed, key=self._places.__getitem__):
            self._places[group] = *place[:-1], next(self._numbers), math.inf
        return True


def elements_of(name: str, plan: Plan) -> int:
    return buffer_of(plan, name).elements.typical if name in plan.specs else 0


def _enlarges(call: Call, sources: Iterable[str], plan: Plan) -> bool:
    """As a join, a broadcast or a fill does. It goes with its reader, so that only the smaller values are stored."""
    largest = max((elements_of(name, plan) for name in sources), default=0)
    is_filled = kind_of(call).endswith("_like") or call.op == LEVELS
    return is_filled or any(elements_of(name, plan) > largest for name in call.writes)


def _deferred(plan: Plan, readings: Mapping[str, Sized]) -> set[str]:
    """Functions of one product or result of the plan, such as a gate, that meet a later product of their size.

    Made beside a result, each would be stored as well. And a product that is left bare may go to a library for nothing.
    """
    calls = [step for step in plan.steps if isinstance(step, Call)]
    views = _views(plan)
    stored = {source_of(name, views) for name in plan.outputs}
    products = {call.writes[0]: at for at, call in enumerate(calls) if kind_of(call) in _MATMULS}
    functions: dict[str, int] = {}  # with their places
    found: set[str] = set()
    for at, call in enumerate(calls):
        if torch.Tag.pointwise in call.operator.tags:
            sources = {source_of(name, views) for name in call.reads}
            # Beside a smaller product, a function stays the epilogue of its own, which may then never be stored.
            whole = {name for name in sources if elements_of(name, plan) >= elements_of(call.writes[0], plan)}
            last_product = max((products[name] for name in whole & products.keys()), default=-1)
            found.update(name for name in whole & functions.keys() if functions[name] < last_product)
            may_wait = sources <= stored or sources <= products.keys()
            if len(sources) == 1 and may_wait and len(readings.get(call.writes[0], ())) == 1:
                functions[call.writes[0]] = at
    return found - stored


def _drawing(sizes: Mapping[str, int], readings: Mapping[str, Sized]) -> Mapping[str, int]:
    """Where many calls read the largest operand, only another that is as large draws a call forwards."""
    largest = [name for name, n in sizes.items() if n == max(sizes.values())]
    seldom_read = {name: sizes[name] for name in largest if len(readings[name]) <= MOST_READERS}
    return sizes if len(seldom_read) == len(largest) else dict.fromkeys(sizes, 0) | seldom_read


def _views(plan: Plan) -> dict[str, Call]:
    return {name: step for step in plan.steps if isinstance(step, Call) and step.is_view for name in step.writes}


def _readings(plan: Plan) -> dict[str, list[str | None]]:
    """For each value, the part of it that each of its readers takes, or None for the whole."""
    views: dict[str, Call] = {}
    parts: dict[str, str] = {}  # for a part and each view of it, that part
    read: dict[str, list[str | None]] = defaultdict(list)
    for call in (step for step in plan.steps if isinstance(step, Call)):
        if not call.is_view:
            for name in call.reads:
                read[source_of(name, views)].append(parts.get(name))
            continue
        whole = call.reads[0]
        for name in call.writes:
            views[name] = call
            if whole in parts or (kind_of(call) in CUTS and plan.specs.get(name) != plan.specs.get(whole)):
                parts[name] = parts.get(whole, name)
    return read


def _spread(plan: Plan) -> set[str]:
    """The products with a vector that elementwise calls broadcast."""
    views = _views(plan)
    calls = (step for step in plan.steps if isinstance(step, Call) and torch.Tag.pointwise in step.operator.tags)
    pairs = ((source_of(name, views), call.writes[0]) for call in calls for name in call.reads)
    products = {step.writes[0] for step in plan.steps if isinstance(step, Call) and vector_of(step, plan)}
    return {name for name, result in pairs if name in products and elements_of(result, plan) > elements_of(name, plan)}


def _is_divided(parts: Sequence[str | None]) -> bool:
    """Whether a value is read only in parts, and in several, as queries, keys and values are."""
    return None not in parts and any(part != parts[0] for part in parts)


def _whole_loop(loop: Sequence[Call], views: dict[str, Call], epoch: int) -> Group:
    """Its views join the others."""
    views.update({name: call for call in loop if call.is_view for name in call.writes})
    calls = [call for call in loop if not call.is_view]
    sources = {source_of(name, views) for call in calls for name in call.reads}
    return Group(calls, lowered=True, epoch=epoch, sources=sources, is_loop=True)


def _likeness(call: Call, plan: Plan, used: Collection[str]) -> str:
    """Equal for calls that differ only in the names of their tensors."""
    names = {name: f"v{number}" for number, name in enumerate(call.reads + call.writes) if name in plan.specs}
    renamed = call.renamed(lambda name: names.get(name, name))
    return repr((renamed, [plan.specs[name] for name in names], [name in used for name in call.writes]))


def _addressed_directly(plan: Plan) -> set[str]:
    """What `as_strided` reaches. Its offsets count from the start of a storage that only PyTorch lays out alike."""
    names: set[str] = set()
    for call in reversed(plan.steps):
        if isinstance(call, Call) and ("as_strided" in call.op or (call.is_view and names.intersection(call.writes))):
            names.add(call.reads[0])
    return names


def _left_blank(plan: Plan) -> set[str]:
    """Memory that a random draw is to fill, as for dropout. Until then it has no values that a kernel could match."""
    calls = [step for step in plan.steps if isinstance(step, Call)]
    blank = {call.writes[0] for call in calls if "empty" in kind_of(call)}
    return blank.intersection(name for call in calls if call.has_effects for name in call.reads)


def region_of(plan: Plan, group: Group, needed: set[str], views: Mapping[str, Call]) -> Region:
    reads = (name for call in group.calls for name in call.reads)
    members = {plan.places[call.writes[0]]: call for call in group.calls + views_behind(reads, views)}
    calls = tuple(members[place] for place in sorted(members))
    written = [name for call in calls for name in call.writes]
    inputs = tuple(dict.fromkeys(n for call in calls for n in call.reads if n not in written and n in plan.specs))
    outputs = tuple(name for name in written if name in needed)
    weights = tuple(name for name in inputs if name in plan.weight_set)
    reference = replace(plan, inputs=inputs, steps=calls, outputs=outputs, weights=weights)
    return Region(reference.canonical(), inputs, outputs)


def vector_of(call: Call, plan: Plan) -> str | None:
    """The operand of a matmul that is a single line."""
    if kind_of(call) not in _MATMULS or isinstance(call.args[-1], torch.dtype):
        return None
    a, b = (operand.name for operand in call.args[-2:])
    if plan.specs[a].shape[-2] == 1:
        return a
    return b if kind_of(call) == "mv" or plan.specs[b].shape[-1] == 1 else None


def views_behind(names: Iterable[str], views: Mapping[str, Call]) -> list[Call]:
    """The views that make these values, each after its own source."""
    found: dict[int, Call] = {}
    for name in names:
        chain = []
        while name in views:
            chain.append(views[name])
            name = views[name].reads[0]
        found.update((id(call), call) for call in reversed(chain))
    return list(found.values())


def source_of(name: str, views: Mapping[str, Call]) -> str:
    while name in views:
        name = views[name].reads[0]
    return name
