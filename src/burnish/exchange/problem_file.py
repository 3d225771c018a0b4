"""A problem as a KernelBench file, which needs only PyTorch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import Tensor

from burnish.core.likeness import Likeness
from burnish.core.plan import Plan
from burnish.core.problem import Problem
from burnish.exchange.listing import ATEN, Listing, is_contiguous, sizes
from burnish.exchange.rolling import body

INPUTS = "inputs.safetensors"

_RECORDED = f'''\
def recorded(name, otherwise):
    """What the model had there, if that was saved beside this file."""
    if "__file__" in globals() and (file := Path(__file__).with_name("{INPUTS}")).exists():
        from safetensors import safe_open

        otherwise.copy_(safe_open(file, "pt").get_tensor(name))
    return otherwise'''

_STRIDED = """\
def strided(values, shape, strides):
    return values.new_empty_strided(values.shape, strides).copy_(values).as_strided(shape, strides)"""


def problem_source(problem: Problem, inputs: Sequence[Tensor] = ()) -> str:
    """`inputs` are what the reference's inputs held. The file draws values like them, unless they lie beside it."""
    listing = Listing(problem.reference)
    plan = listing.plan
    recorded = {name: Likeness.of(tensor) for name, tensor in zip(plan.inputs, inputs, strict=bool(inputs))}
    parts = [
        "from pathlib import Path\n\n" * bool(recorded) + f"import torch\n\n{ATEN}",
        listing.module("Model", body(listing)),
        _getter("get_init_inputs", plan.weights, plan, recorded),
        _getter("get_inputs", listing.arguments, plan, recorded),
        _RECORDED * bool(recorded),
        _STRIDED * any(not is_contiguous(plan.specs[name]) for name in plan.inputs),
    ]
    return "\n\n\n".join(filter(None, parts)) + "\n"


def _getter(function: str, names: Sequence[str], plan: Plan, recorded: Mapping[str, Likeness]) -> str:
    items = []
    for name in names:
        spec = plan.specs[name]
        item = recorded.get(name, Likeness.usual(spec)).expression(spec)
        if name in recorded:
            item = f'recorded("{name}", {item})'
        items.append(item if is_contiguous(spec) else f"strided({item}, {sizes(spec.shape)}, {sizes(spec.strides)})")
    listed = "".join(items) if len(items) < 2 else "".join(f"\n        {item}," for item in items) + "\n    "
    return f"def {function}():\n    return [{listed}]"
