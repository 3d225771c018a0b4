"""Goes back through the projections of one input together, as through attention's queries, keys and values.

The gradients of their results are joined. One product then serves the input, one the weights, and one sum the biases.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby

import torch

from burnish.compiler.projections import ALIGNMENT, MOST_MERGED, is_heavy
from burnish.compiler.wiring import RESHAPES, Wiring, result
from burnish.core.joint import following
from burnish.core.plan import Call, Plan, Ref, Spec

_LAUNCH = 10 << 20  # bytes that a GPU moves in the time that a kernel takes to start and to end


@dataclass(frozen=True, eq=False)
class _Projection:
    """The calls that go back through it."""

    to_input: Call  # gradient @ weight
    to_weight: Call | None  # gradient.t() @ input
    to_bias: Call | None
    term: str  # what `to_input` has become when it is added to the input's other gradients
    kin: tuple[str, str | None, Spec]  # equal for those that can be joined: their sum, input and spec

    @property
    def calls(self) -> list[Call]:
        return [call for call in (self.to_input, self.to_weight, self.to_bias) if call]

    @property
    def results(self) -> set[str]:
        return {call.writes[0] for call in self.calls}


def with_joined_gradients(backward: Plan) -> Plan:
    wiring = Wiring(backward)
    if any(call.operator._schema.is_mutable for call in wiring.calls):  # calls change places
        return backward
    found = filter(None, (_projection(call, wiring) for call in wiring.calls if call.op == "aten.mm.default"))
    owners = {name: each for each in found for name in each.results}
    # No other product comes between them, so no gradient waits long in memory.
    marks = (call.writes[0] for call in wiring.calls if call.writes and (is_heavy(call) or call.writes[0] in owners))
    absent = set[str]()
    for _, run in groupby(marks, key=lambda name: name in owners and owners[name].kin):
        members = {name: owners[name] for name in run if name in owners}
        siblings = [each for each in dict.fromkeys(members.values()) if each.results <= members.keys()][:MOST_MERGED]
        if len(siblings) > 1 and _pays(siblings, wiring) and _are_independent(siblings, backward):
            _join(siblings, wiring)
            absent.update(each.term for each in siblings[:-1])
    _leave_out(absent, wiring)
    return wiring.changed()


def _projection(product: Call, wiring: Wiring) -> _Projection | None:
    specs, gradient, term = wiring.specs, product.reads[0], product.writes[0]
    while passing := wiring.sole_reader(term, *RESHAPES, "_to_copy.default"):
        if not _may_follow_sum(specs[term].dtype, specs[passing.writes[0]].dtype):
            return None
        term = passing.writes[0]
    total = term
    while (add := wiring.sole_reader(total, "add.Tensor")) and _is_plain_sum(add, wiring):
        total = add.writes[0]
    if total == term or 0 in specs[gradient].shape or int(specs[gradient].shape[1]) % ALIGNMENT:
        return None
    turned = [each.writes[0] for each in wiring.readers(gradient, "t.default")]
    to_weight = next((mm for name in turned for mm in wiring.readers(name, "mm.default") if mm.reads[0] == name), None)
    sums = wiring.readers(gradient, "sum.dim_IntList")
    to_bias = next((each for each in sums if each.args[1:] == ((0,), True) and not each.kwargs), None)
    x = wiring.likeness(to_weight.args[1].name) if to_weight else None
    return _Projection(product, to_weight, to_bias, term, (total, x, specs[product.writes[0]]))


def _may_follow_sum(before: torch.dtype, after: torch.dtype) -> bool:
    """Whether terms may be added before this cast. Those of float16 could overflow."""
    is_widening = after.is_floating_point and after.itemsize > before.itemsize
    return before == after or (is_widening and before != torch.float16)


def _is_plain_sum(add: Call, wiring: Wiring) -> bool:
    """Whether either term could stand in its place."""
    specs = {wiring.specs.get(name) for name in (*add.reads, *add.writes)}
    return len(add.reads) == 2 and not add.kwargs and len(specs) == 1


def _pays(siblings: Sequence[_Projection], wiring: Wiring) -> bool:
    """It spares launches and partial sums. But it copies the gradients, the weights and the weights' gradients."""

    def size(names: Iterable[str]) -> int:
        specs = [wiring.specs[name] for name in names]
        return sum(math.prod(map(int, spec.shape)) * spec.dtype.itemsize for spec in specs)

    spared = sum(2 * size(each.to_input.writes) + _LAUNCH * len(each.calls) for each in siblings[1:])
    spared += sum(size(each.to_bias.reads) for each in siblings if each.to_bias)
    copied = sum(size(each.to_input.reads) + size(each.to_weight.writes if each.to_weight else ()) for each in siblings)
    return spared > 2 * copied


def _are_independent(siblings: Sequence[_Projection], plan: Plan) -> bool:
    results = set[str]().union(*(each.results for each in siblings))
    places = [plan.places[name] for name in results]
    later = following(replace(plan, steps=plan.steps[min(places) : max(places)]), results)
    return all(later.isdisjoint(call.reads) for each in siblings for call in each.calls)


def _join(siblings: Sequence[_Projection], wiring: Wiring) -> None:
    """The last one's product becomes the sum of them all."""
    last, steps = siblings[-1], list[Call]()

    def new(op: str, *args: object) -> Ref:
        steps.append(wiring.new(last.to_input, op, *args))
        return result(steps[-1])

    gradients, weights = zip(*(each.to_input.args for each in siblings), strict=True)
    whole = new("cat.default", gradients, 1)
    of_biases = new("sum.dim_IntList", whole, (0,), True)
    of_weights = last.to_weight and new("mm.default", new("t.default", whole), last.to_weight.args[1])
    product = replace(last.to_input, args=(whole, new("cat.default", weights)))
    wiring.substitute(last.to_input, *steps, product)
    ends = [0, *accumulate(int(wiring.specs[each.name].shape[1]) for each in gradients)]
    for at, each in enumerate(siblings):
        for call, source, dim in (each.to_weight, of_weights, 0), (each.to_bias, of_biases, 1):
            if call:  # a copy, so that no two gradients share their memory
                wiring.substitute_copy(call, wiring.new(call, "slice.Tensor", source, dim, *ends[at : at + 2]))


def _leave_out(terms: Iterable[str], wiring: Wiring) -> None:
    absent = set(terms)
    for add in wiring.calls:
        if absent.isdisjoint(add.reads):
            continue
        if others := tuple(Ref(name) for name in add.reads if name not in absent):
            wiring.substitute(add, replace(add, op="aten.alias.default", args=others))
        else:
            absent.update(add.writes)
