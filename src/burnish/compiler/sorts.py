"""Sorts of places, as when tokens are sorted by their experts. A GPU's sort makes a pass for each byte of a key."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from burnish.core.plan import Call, Plan, Ref, Step

SHORTEST = 4097  # keys; fewer are sorted by comparison, in one launch

_SORTS = ("aten.sort.default", "aten.sort.stable")
_COPIES = ("aten.view.default", "aten._unsafe_view.default", "aten.clone.default", "aten.squeeze.dim")


def with_short_sorts(plan: Plan) -> Plan:
    specs, steps = dict(plan.specs), list[Step]()

    def add(op: str, args: tuple[Any, ...], like: str, label: str, dtype: torch.dtype = torch.int64) -> Ref:
        specs[name := f"{like}_{label}"] = replace(specs[like], dtype=dtype)
        place = {"device": torch.device(specs[like].device)} if op == "arange.default" else {}
        steps.append(Call(f"aten.{op}", args, {"dtype": dtype} | place, (name,), origin))
        return Ref(name)

    for call in plan.steps:
        if not isinstance(call, Call) or not (source := _source_of_keys(call, plan)):
            steps.append(call)
            continue
        keys, (values, order), given, origin = call.args[0], call.writes, source.given, call.origin
        length, count = specs[keys.name].shape[0], specs[given["self"].name].shape[given.get("dim", -1)]
        if source.op in _SORTS and count == length and not call.given.get("descending"):
            # Each place occurs once, so where it goes is known.
            places = add("arange.default", (length,), values, "places")
            steps.append(Call("aten.clone.default", (places,), {}, (values,), origin))
            steps.append(Call("aten.scatter.src", (places, 0, keys, places), {}, (order,), origin))
        elif isinstance(count, int) and count <= 1 << 15:
            dtype = torch.uint8 if count <= 1 << 8 else torch.int16
            short = add("_to_copy.default", (keys,), values, "keys", dtype)
            specs[ordered := f"{values}_short"] = specs[short.name]
            steps.append(replace(call, args=(short, *call.args[1:]), writes=(ordered, order)))
            steps.append(Call("aten._to_copy.default", (Ref(ordered),), {"dtype": torch.int64}, (values,), origin))
        else:
            steps.append(call)
    return plan if len(steps) == len(plan.steps) else replace(plan, steps=tuple(steps), specs=specs).pruned()


def _source_of_keys(call: Call, plan: Plan) -> Call | None:
    """For a long sort of one row of places, the sort or `topk` that found them."""
    if call.op not in _SORTS or not plan.specs.keys() >= {*call.reads, *call.writes}:
        return None
    name, spec = call.reads[0], plan.specs[call.reads[0]]
    if spec.strides != (1,) or not isinstance(spec.shape[0], int) or spec.shape[0] < SHORTEST:
        return None
    while name in plan.places and isinstance(maker := plan.steps[plan.places[name]], Call):
        if maker.op not in _COPIES:
            finds_places = maker.op in (*_SORTS, "aten.topk.default") and name == maker.writes[1]
            return maker if finds_places and maker.reads[0] in plan.specs else None
        name = maker.reads[0]
    return None
