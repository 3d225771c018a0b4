"""Which ways of multiplying are worth measuring for a problem, the likeliest first."""

from __future__ import annotations

import math

from burnish.compiler.ir.index import product
from burnish.compiler.ir.node import find
from burnish.compiler.ir.values import FLOAT, Load
from burnish.compiler.lower import Lowering, lower
from burnish.compiler.lower.convolution import is_matrix
from burnish.compiler.lower.site import Tensor
from burnish.compiler.lower.sweeps import Convolution
from burnish.compiler.schedule.tiling import FULL_WIDTH
from burnish.core.problem import Problem

LIBRARY = "library"  # the recipe that leaves a matmul or a convolution to PyTorch, and compiles what lies around it

# Multiply-adds below which splitting float32 into halves costs more launches than it saves.
WORTH_SPLITTING = 1 << 27
# Beyond this many times that, float32 without tensor cores has no chance and is not tried.
HOPELESS = 16
FEWEST_FILTERS = 4  # in a group, for a matrix unit to be of use
MOST_SUMMED = 32  # terms, for plain multiply-adds to have a chance against one
NARROW = 32  # filters, so few that loading the pixels takes longer than multiplying them
FEW_USES = 128  # multiply-adds for each element, up to which copying a matmul's operands first does not pay
SHORTEST_SHARE = 512  # of a matmul's depth


def recipes_for(problem: Problem) -> list[str]:
    lower(problem.reference, lowering := Lowering(problem.device))
    if lowering.convolutions:
        return _for_convolution(problem, *lowering.convolutions)
    return _for_matmul(problem, *lowering.matmuls[0]) if lowering.matmuls else ["direct"]


def _for_convolution(problem: Problem, whole: Convolution) -> list[str]:
    if problem.device.kind == "cpu":
        return ["sliding", LIBRARY]
    filters = whole.shape[2].typical
    if not is_matrix(whole) or filters * whole.phases < FEWEST_FILTERS:
        return ["summed", LIBRARY]
    ways = ["direct"]
    if whole.x.dtype != FLOAT or problem.precision.tf32_convolution or problem.precision.bf16:
        is_reread = whole.terms > whole.channels or whole.phases > 1
        ways.insert(0 if is_reread and whole.work > WORTH_SPLITTING else 1, "channels_last")
    few = ["summed"] * (whole.terms <= MOST_SUMMED)
    if whole.phases == 1:
        blocks = [f"{ways[0]}*{block}" for block in _blocks(whole)] if ways[0] == "channels_last" else []
        return [*blocks, *ways, *few, LIBRARY] if filters <= NARROW else [*ways, *blocks, *few, LIBRARY]
    # Phases side by side fill a tile that few filters would not, and let a program write whole rows.
    counts = range(len(whole.sweeps) + 1)
    widths = {count: filters * math.prod(sweep.phases for sweep in whole.sweeps[::-1][:count]) for count in counts}
    best = next((count for count in counts[1:] if widths[count] >= FULL_WIDTH), counts[-1])
    order = sorted(counts, key=lambda count: (not count, abs(count - best)))
    return [*(f"{ways[0]}:{count}" for count in order), *(f"{way}:{best}" for way in ways[1:]), *few, LIBRARY]


def _blocks(whole: Convolution) -> list[int]:
    """How many neighbouring results may share a tile's row, if their windows overlap. The best fills half a tile."""
    last, filters = whole.sweeps[-1], whole.shape[2].typical
    if last.size < 2 or last.stride > 1 or last.dilation > 1:
        return []
    blocks = [block for block in (2, 4, 8) if block * filters <= FULL_WIDTH and 4 * block <= last.results.typical]
    return sorted(blocks, key=lambda block: abs(block * filters - FULL_WIDTH // 2))


def _for_matmul(problem: Problem, a: Tensor, b: Tensor) -> list[str]:
    def packing_cost(x: Tensor) -> int:
        sources = {load.buffer.name for load in find([x[x.anywhere]], Load)}
        return 0 if problem.frozen and sources <= set(problem.reference.weights) else product(x.shape).typical

    if problem.device.kind == "cpu":
        # Packing the first side transposes the result, so it must be clearly the cheaper.
        recipes = ["packed", "packed_first"]
        return [*(recipes if packing_cost(b) <= 2 * packing_cost(a) else reversed(recipes)), LIBRARY]
    work = (product(a.shape) * b.shape[-2]).typical
    if a.dtype != FLOAT:
        return ["direct", LIBRARY]
    precision, shares = problem.precision, _shares(problem, a, b)
    shared = f":{shares}" * (shares > 1)
    ways = ["bfloat16"] if precision.bf16 else list(dict.fromkeys([f"halves{shared}", "halves"]))
    if work <= WORTH_SPLITTING:
        return ["direct", *ways, LIBRARY]
    may_round = precision.bf16 or precision.tf32_matmul
    if work <= FEW_USES * (packing_cost(a) + packing_cost(b)):
        ways.insert(0, "direct" if may_round else f"parts{shared}")
    has_a_chance = "direct" not in ways and (may_round or work <= HOPELESS * WORTH_SPLITTING)
    return [*ways, *["direct"] * has_a_chance, LIBRARY]


def _shares(problem: Problem, a: Tensor, b: Tensor) -> int:
    """Of the depth, so that full tiles give every multiprocessor one."""
    tiles = product([*a.shape[:-2], *(x.shape[-2].ceil_over(FULL_WIDTH) for x in (a, b))]).typical
    most = min(problem.device.cores // tiles, a.shape[-1].typical // SHORTEST_SHARE)
    return 1 << max(most.bit_length() - 1, 0)
