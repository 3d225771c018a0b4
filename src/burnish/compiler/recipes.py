"""Which ways of multiplying are worth measuring for a problem, the likeliest first."""

from __future__ import annotations

from burnish.compiler.ir.index import product
from burnish.compiler.ir.node import find
from burnish.compiler.ir.values import FLOAT, Load
from burnish.compiler.lower import Lowering, lower
from burnish.compiler.lower.site import Tensor
from burnish.core.problem import Problem

LIBRARY = "library"  # the recipe that leaves a matmul or a convolution to PyTorch, and compiles what lies around it

# Multiply-adds below which splitting float32 into halves costs more launches than it saves.
WORTH_SPLITTING = 1 << 27
# Beyond this many times that, float32 without tensor cores has no chance and is not tried.
HOPELESS = 16


def recipes_for(problem: Problem) -> list[str]:
    lower(problem.reference, lowering := Lowering(problem.device))
    if not lowering.matmuls:
        return ["direct"]
    ((a, b),) = lowering.matmuls
    if problem.device.kind == "cpu":

        def packing_cost(x: Tensor) -> int:
            sources = {load.buffer.name for load in find([x[x.anywhere]], Load)}
            return 0 if problem.frozen and sources <= set(problem.reference.weights) else product(x.shape).typical

        # Packing the first side transposes the result, so it must be clearly the cheaper.
        recipes = ["packed", "packed_first"]
        return [*(recipes if packing_cost(b) <= 2 * packing_cost(a) else reversed(recipes)), LIBRARY]
    work = (product(a.shape) * b.shape[-2]).typical
    if a.dtype != FLOAT:
        return ["direct", LIBRARY]
    if work > HOPELESS * WORTH_SPLITTING:
        return ["halves", LIBRARY]
    return ["halves", "direct", LIBRARY] if work > WORTH_SPLITTING else ["direct", "halves", LIBRARY]
