"""Gives attention its keys and values as they are before they are repeated for each head of a group.

A model repeats them if it has a mask, as it may whenever it is traced. The copies would be saved, too.
"""

from __future__ import annotations

from dataclasses import replace

from burnish.compiler.wiring import RESHAPES, Wiring
from burnish.core.plan import Call, Plan, Ref, Spec

# Without a mask, these take fewer heads of keys than of queries.
_GROUPING = {
    f"aten._scaled_dot_product_{name}.default"
    for name in ("cudnn_attention", "flash_attention", "flash_attention_for_cpu")
}
_OPERANDS = ("key", "value")
_ALIGNMENT = 8  # elements, which they want of every stride but the last


def with_grouped_heads(joint: Plan) -> Plan:
    wiring = Wiring(joint)
    for call in wiring.calls:
        if call.op in _GROUPING and not (call.draws or call.given.get("attn_bias") or call.given.get("attn_mask")):
            _group(call, wiring)
    return wiring.changed()


def _group(forward: Call, wiring: Wiring) -> None:
    key, value = (_before_repeating(forward.given[name], wiring) for name in _OPERANDS)
    if not (key and value and wiring.specs[key.name].shape == wiring.specs[value.name].shape):
        return
    backward = wiring.readers(forward.writes[1])  # of the logsumexp
    if any(call.op != forward.op.replace(".default", "_backward.default") for call in backward):
        return
    gradients = {name: x for call in backward for name, x in zip(call.writes[1:], (key, value), strict=True)}
    sums = {name: _sum_over_group(name, x, wiring) for name, x in gradients.items() if wiring.is_used(name)}
    if not all(sums.values()):
        return
    for call in (forward, *backward):
        wiring.substitute(call, call.with_arguments(key=key, value=value))
    for name, x in gradients.items():
        wiring.specs[name] = _spec_of_gradient(x, forward, wiring)
        if total := sums.get(name):
            wiring.substitute_copy(total, wiring.new(total, "unsqueeze.default", Ref(name), 2))


def _spec_of_gradient(x: Ref, attention: Call, wiring: Wiring) -> Spec:
    """A GPU's kernels lay it out like `x`. The CPU's puts the heads within each position."""
    spec = wiring.specs[wiring.new(attention, "empty_like.default", x).writes[0]]
    _, heads, length, width = map(int, spec.shape)
    return replace(spec, strides=(length * heads * width, width, heads * width, 1)) if spec.device == "cpu" else spec


def _before_repeating(heads: Ref, wiring: Wiring) -> Ref | None:
    """`x`, if these are `x[:, :, None].expand(...).flatten(1, 2)`."""
    merged = wiring.maker(heads, *RESHAPES)
    copy = merged and wiring.maker(merged.args[0], "clone.default")
    spread = copy and wiring.maker(copy.args[0], "expand.default")
    group = spread and wiring.maker(spread.args[0], "unsqueeze.default")
    if not (spread and group and group.args[1] in (2, -3)):
        return None
    x, wide, flat = (wiring.specs[name] for name in (group.reads[0], spread.writes[0], heads.name))
    is_repeated = x.shape == _without(2, wide.shape) and _without(1, x.shape) == _without(1, flat.shape)
    is_aligned = x.strides[-1] == 1 and all(int(stride) % _ALIGNMENT == 0 for stride in x.strides[:-1])
    return group.args[0] if is_repeated and is_aligned else None


def _sum_over_group(gradient: str, x: Ref, wiring: Wiring) -> Call | None:
    """The way back through the repetition, if nothing else reads the gradient."""
    groups = wiring.sole_reader(gradient, *RESHAPES)
    total = groups and wiring.sole_reader(groups.writes[0], "sum.dim_IntList")
    if not total or total.args[1:] != ((2,), True) or total.kwargs:
        return None
    return total if _without(2, wiring.specs[total.writes[0]].shape) == wiring.specs[x.name].shape else None


def _without(dim: int, shape: tuple[object, ...]) -> tuple[object, ...]:
    return shape[:dim] + shape[dim + 1 :]
