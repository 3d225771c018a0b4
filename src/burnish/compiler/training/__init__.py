"""From a joint graph to a forward plan and backward ones, which are then compiled like any other."""

from __future__ import annotations

from dataclasses import replace

from burnish.compiler.arrange import arranged
from burnish.compiler.masks import with_least_masks
from burnish.compiler.training import chunks
from burnish.compiler.training.ahead import run_ahead
from burnish.compiler.training.convolutions import with_input_gradients_apart
from burnish.compiler.training.one_hot import with_one_hot_sums_known
from burnish.compiler.training.saving import AUTOGRADS, FUSED, LEANER, Saving, divided
from burnish.core.device import Device
from burnish.core.joint import Joint
from burnish.core.plan import Plan

__all__ = ["AUTOGRADS", "FUSED", "LEANER", "Saving", "plans_of"]


def plans_of(joint: Joint, saving: Saving, device: Device) -> tuple[Plan, Plan]:
    """The forward plan returns the results, and then what it saves. The backward takes its inputs by their names."""
    joint = replace(joint, plan=with_one_hot_sums_known(joint.plan))
    # Checkpoints are known by the names of their values, which a change of layout does not keep.
    joint = replace(joint, plan=(with_least_masks if joint.checkpoints else arranged)(joint.plan, device))
    products = chunks.wide_products(joint.plan.between(joint.primals, joint.results))
    ahead: list[str] = []
    for product in products:
        joint, early = run_ahead(joint, product)
        ahead += early
    forward = joint.plan.between(joint.primals, (*joint.results, *ahead))
    unsaved = {name for product in products for name in chunks.wide_values(forward, product)}
    forward, backward = divided(joint, saving, device, ahead, unsaved)
    backward = with_input_gradients_apart(backward) if device.kind == "cuda" else backward
    return chunks.in_chunks(forward, products), chunks.in_chunks(backward, products)
