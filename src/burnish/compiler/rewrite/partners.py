"""Finds the products of a whole graph that a rule may need in one region."""

from __future__ import annotations

from collections import defaultdict

from burnish.compiler.rewrite.graph import kind_of
from burnish.compiler.rewrite.patterns import AFFINE, MATMULS, PRODUCTS
from burnish.core.plan import Call, Plan

# Products in one region. The time to reorder a chain grows with the fourth power of its length, and each sibling's
# slice is a kernel to compile. What is left over makes equal regions, which are tuned once.
_MOST = 8


def partners(plan: Plan) -> list[set[str]]:
    """By the names of their results: chains of matmuls, link by link and then whole, and the readers of one input."""
    constant = set(plan.weights)
    sources: dict[str, str] = {}  # seen through views
    behind: dict[str, str] = {}  # the matmul that a value is an affine map of
    chains: dict[str, set[str]] = {}
    lengths: dict[str, int] = {}
    links: list[set[str]] = []
    readers: dict[str, list[str]] = defaultdict(list)
    for call in plan.steps:
        if not isinstance(call, Call) or not call.writes:
            continue
        kind, result = kind_of(call), call.writes[0]
        varying = [name for name in call.reads if name not in constant]
        earlier = [behind[name] for name in call.reads if name in behind]
        if not varying:
            constant.update(call.writes)
        if call.is_view:
            sources[result] = sources.get(call.reads[0], call.reads[0])
        if kind in PRODUCTS and len(varying) == 1:
            readers[sources.get(varying[0], varying[0])].append(result)
        if kind in MATMULS:
            earlier = earlier if sum(lengths[name] for name in earlier) < _MOST else []
            lengths[result] = 1 + sum(lengths[name] for name in earlier)
            links += [{name, result} for name in earlier]
            behind[result], chains[result] = result, {result}.union(*(chains.pop(name, ()) for name in earlier))
        elif earlier and len(varying) <= 1 and (call.is_view or kind in (*AFFINE, "clone")):
            behind[result] = earlier[0]
    siblings = [set(names[at : at + _MOST]) for names in readers.values() for at in range(0, len(names) - 1, _MOST)]
    return [*links, *(names for names in chains.values() if len(names) > 2), *siblings]
