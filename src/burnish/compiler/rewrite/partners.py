"""Finds the products of a whole graph that a rule may need in one region."""

from __future__ import annotations

from collections import defaultdict

from burnish.compiler.rewrite.graph import kind_of
from burnish.compiler.rewrite.patterns import AFFINE, MATMULS, PRODUCTS
from burnish.core.plan import Call, Plan


def partners(plan: Plan) -> list[set[str]]:
    """By the names of their results: chains of matmuls, link by link and then whole, and the readers of one input."""
    constant = set(plan.weights)
    sources: dict[str, str] = {}  # seen through views
    behind: dict[str, str] = {}  # the matmul that a value is an affine map of
    chains: dict[str, set[str]] = {}
    links: list[set[str]] = []
    readers: dict[str, set[str]] = defaultdict(set)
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
            readers[sources.get(varying[0], varying[0])].add(result)
        if kind in MATMULS:
            links += [{name, result} for name in earlier]
            behind[result], chains[result] = result, {result}.union(*(chains.pop(name, ()) for name in earlier))
        elif earlier and len(varying) <= 1 and (call.is_view or kind in (*AFFINE, "clone")):
            behind[result] = earlier[0]
    return [*links, *(c for c in chains.values() if len(c) > 2), *(r for r in readers.values() if len(r) > 1)]
