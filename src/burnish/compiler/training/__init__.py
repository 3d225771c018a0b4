"""From a joint graph to a forward plan and backward ones, which are then compiled like any other."""

from __future__ import annotations

from dataclasses import replace

from burnish.compiler.arrange import arranged, minds_memory
from burnish.compiler.masks import with_least_masks
from burnish.compiler.projections import with_merged_projections
from burnish.compiler.training import chunks
from burnish.compiler.training.ahead import run_ahead
from burnish.compiler.training.convolutions import with_input_gradients_apart
from burnish.compiler.training.heads import with_grouped_heads
from burnish.compiler.training.joined_gradients import with_joined_gradients
from burnish.compiler.training.one_hot import with_one_hot_sums_known
from burnish.compiler.training.saving import AUTOGRADS, FUSED, LEANER, Saving, divided
from burnish.compiler.training.waiting import with_products_waiting
from burnish.core.device import Device
from burnish.core.joint import Joint, Roots
from burnish.core.plan import Plan

__all__ = ["AUTOGRADS", "FUSED", "LEANER", "Saving", "backward_from", "plans_of"]


def plans_of(joint: Joint, saving: Saving, device: Device, rewrites: bool) -> tuple[Plan, Plan]:
    """The forward plan returns the results, and then what it saves. The backward takes its inputs by their names."""
    joint = replace(joint, plan=_arranged(joint, device, rewrites))
    products = _wide_products(joint, joint.plan)
    ahead: list[str] = []
    for product in products if saving.goes_ahead else ():
        joint, early = run_ahead(joint, product)
        ahead += early
    forward = joint.plan.between(joint.primals, (*joint.results, *ahead))
    unsaved = {name for product in products for name in chunks.wide_values(forward, product)}
    forward, backward = divided(joint, saving, device, ahead, unsaved)
    backward = with_input_gradients_apart(backward) if device.kind == "cuda" else backward
    return chunks.in_chunks(forward, products), chunks.in_chunks(backward, products)


def backward_from(roots: Roots, joint: Joint, backward: Plan, device: Device, rewrites: bool) -> Plan:
    """Gradients are joined only now, since a weight that these results do not reach must get none."""
    plan = joint.restricted(backward, roots)
    plan = with_joined_gradients(plan) if rewrites and device.kind == "cuda" else plan
    return with_products_waiting(plan, joint.tangents.values())


def _arranged(joint: Joint, device: Device, rewrites: bool) -> Plan:
    plan = with_one_hot_sums_known(joint.plan)
    if minds_memory(pruned := plan.pruned()):
        return pruned
    if joint.checkpoints:  # they are known by the names of their values, which a change of layout does not keep
        return with_grouped_heads(with_least_masks(plan, device))
    plan = with_grouped_heads(arranged(plan, device, rewrites=rewrites))
    if not rewrites or device.kind != "cuda":
        return plan
    # One slice that is saved would keep all the others, and those with an epilogue are seldom needed.
    return with_merged_projections(plan, allow_epilogues=False, apart=_wide_products(joint, plan))


def _wide_products(joint: Joint, plan: Plan) -> list[str]:
    return chunks.wide_products(plan.between(joint.primals, joint.results))
