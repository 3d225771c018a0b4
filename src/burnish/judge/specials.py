"""Where a NaN may or may not get to. Behind a masked or zero term, right kernels differ.

Some `skip` such a term, and lose a NaN in it. Others add minus infinity or multiply by zero, and keep it.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from burnish.judge.operators import Arguments

_HIDING = -1e30  # a score that is no more than this is a masked one


def product(kernel: Callable[..., Tensor], arguments: Arguments, left: str, right: str) -> Tensor:
    """As a kernel that never visits a term with a zero factor, nor a sum that its bias hides."""
    a, b = arguments[left], arguments[right]
    if bool((a.sum() + b.sum()).isfinite()):
        return kernel(**arguments)
    biases = [key for key, value in arguments.items() if isinstance(value, Tensor) and key not in (left, right)]
    zeros = {key: torch.zeros_like(arguments[key]) for key in biases}
    meetings = [(~a.isfinite(), b != 0), (a != 0, ~b.isfinite())]
    reached = sum(kernel(**arguments | zeros | {left: one.double(), right: other.double()}) for one, other in meetings)
    finite = kernel(**arguments | {left: a.nan_to_num(0.0, 0.0, 0.0), right: b.nan_to_num(0.0, 0.0, 0.0)})
    return kernel(**arguments).where((reached != 0) & ~(finite <= _HIDING), finite)


def gated(name: str, arguments: Arguments, within: str) -> Tensor | None:
    """A gradient that a ReLU or an ignored label shuts out, as a product with the gate. None for other operators."""
    if name == "threshold_backward" and "grad_input" not in arguments:
        return torch.mul(arguments["grad_output"], arguments["self"] > arguments["threshold"])
    if name == "where" and within in ("nll_loss_backward", "nll_loss2d_backward"):
        return torch.mul(arguments["self"], arguments["condition"])
    return None


def masking(name: str, arguments: Arguments, skips: bool) -> Arguments:
    """The arguments with which an elementwise operator loses the NaN behind a mask, or keeps it."""
    one, other = arguments.get("self"), arguments.get("other")
    if not (isinstance(one, Tensor) and one.is_floating_point()):
        return arguments
    if name == "masked_fill" and not skips:
        return arguments | {"mask": arguments["mask"] & ~one.isnan()}
    if not isinstance(other, Tensor):
        return arguments
    if name == "where" and not skips:
        chosen = arguments["condition"] | (one.isnan() & (other <= _HIDING))
        return arguments | {"condition": chosen & ~(other.isnan() & (one <= _HIDING))}
    if name in ("add", "mul") and skips and one.shape == torch.broadcast_shapes(one.shape, other.shape):
        hides = other == 0 if name == "mul" else other <= _HIDING
        return arguments | {"self": one.masked_fill(hides & one.isnan(), 0.0)}
    return arguments
