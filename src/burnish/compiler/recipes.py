"""Which ways of multiplying are worth measuring for a problem, the likeliest first."""

from __future__ import annotations

import math
from dataclasses import replace

from burnish.compiler.chains import CHAINED, EXACT, is_narrow
from burnish.compiler.ir.index import product
from burnish.compiler.ir.node import find
from burnish.compiler.ir.values import FLOAT, Load
from burnish.compiler.lower import Lowering, lower
from burnish.compiler.lower.by_channels import is_for_winograd
from burnish.compiler.lower.convolution import is_matrix
from burnish.compiler.lower.operands import SHORTEST_DEPTH, is_a_matrix, is_transposed, is_vectored
from burnish.compiler.lower.recipe import Recipe
from burnish.compiler.lower.site import ONE, Tensor
from burnish.compiler.lower.sweeps import Convolution, Sweep
from burnish.compiler.lower.unpacking import packing_of
from burnish.compiler.schedule.tiling import FULL_WIDTH
from burnish.core.codes import LEVELS, Unit
from burnish.core.plan import Call
from burnish.core.problem import Problem

LIBRARY = "library"  # the recipe that leaves a matmul or a convolution to PyTorch, and compiles what lies around it
SUMMED = Recipe("summed")  # plain multiply-adds, on operands as they lie

# Multiply-adds below which splitting float32 into halves costs more launches than it saves.
WORTH_SPLITTING = 1 << 27
# Beyond this many times that, float32 without tensor cores has no chance and is not tried.
HOPELESS = 16
FEWEST_FILTERS = 4  # in a group, for a matrix unit to be of use
MOST_SUMMED = 32  # terms, for plain multiply-adds to have a chance against one
NARROW = 32  # filters, so few that loading the pixels takes longer than multiplying them
FEW_USES = 128  # multiply-adds for each element, up to which copying a matmul's operands first does not pay
FEW_LINES = 32  # the same, for an operand that would otherwise be fetched element by element
FEW_ROWS_OF_CODES = 8
WORTH_ORDERING = 3 << 29  # multiply-adds with codes, from which on a launch that orders the rows pays
NEAR_CODES = 8  # in a unit, up to which reading a vector as it lies costs less than a launch that orders it
SHORTEST_SHARE = 512  # of a matmul's depth


def recipes_for(problem: Problem) -> list[str]:
    """As settings name them."""
    lower(problem.reference, lowering := Lowering(problem.device))
    if lowering.convolutions:
        own = _for_convolution(problem, *lowering.convolutions)
    elif len(lowering.matmuls) > 1:
        own = _for_attention(problem, lowering.matmuls)
    elif lowering.matmuls and packing_of(lowering, lowering.matmuls[0][1]):
        own = _for_codes(problem, *lowering.matmuls[0])
    elif lowering.matmuls:
        own = _for_matmul(problem, *lowering.matmuls[0])
    else:
        return ["direct"]
    return [*map(str, dict.fromkeys(own)), LIBRARY]


def _for_convolution(problem: Problem, whole: Convolution) -> list[Recipe]:
    if problem.device.kind == "cpu":
        return _for_cpu_convolution(problem, whole)
    filters = whole.shape[2].typical
    if not is_matrix(whole) or filters * whole.phases < FEWEST_FILTERS:
        return [SUMMED]
    ways = ["direct"]
    if whole.x.dtype != FLOAT or problem.precision.tf32_convolution or problem.precision.bf16:
        is_reread = whole.terms > whole.channels or whole.phases > 1
        is_ready = whole.x.dtype != FLOAT and whole.has_channels_last and whole.channels % SHORTEST_DEPTH == 0
        ways.insert(0 if is_reread and whole.work > WORTH_SPLITTING and not is_ready else 1, "channels_last")
    few = [SUMMED] * (whole.terms <= MOST_SUMMED)
    if whole.phases == 1:
        plain = [Recipe(way) for way in ways]
        blocks = [Recipe(ways[0], block=block) for block in _blocks(whole)] if ways[0] == "channels_last" else []
        return [*blocks, *plain, *few] if filters <= NARROW else [*plain, *blocks, *few]
    # Phases side by side fill a tile that few filters would not, and let a program write whole rows.
    counts = range(len(whole.sweeps) + 1)
    widths = {count: filters * math.prod(sweep.phases for sweep in whole.sweeps[::-1][:count]) for count in counts}
    best = next((count for count in counts[1:] if widths[count] >= FULL_WIDTH), counts[-1])
    order = sorted(counts, key=lambda count: (not count, abs(count - best)))
    return [*(Recipe(ways[0], count) for count in order), *(Recipe(way, best) for way in ways[1:]), *few]


def _for_cpu_convolution(problem: Problem, whole: Convolution) -> list[Recipe]:
    if not whole.writes_channels_last or any(type(sweep) is not Sweep for sweep in whole.sweeps):
        return [Recipe("sliding")]
    if not is_matrix(whole) or whole.shape[2].typical < problem.device.lanes:
        return [SUMMED, Recipe("sliding")]
    ways = ["packed", "sliding"]
    if is_for_winograd(whole) and whole.channels >= NARROW and whole.x.dtype == FLOAT:
        pixels = product([whole.shape[0], *whole.shape[3:]]).typical
        ways.insert(0 if problem.frozen and pixels >= FEW_USES else 1, "winograd")
    return list(map(Recipe, ways))


def _blocks(whole: Convolution) -> list[int]:
    """How many neighbouring results may share a tile's row, if their windows overlap. The best fills half a tile."""
    last, filters = whole.sweeps[-1], whole.shape[2].typical
    if last.size < 2 or last.stride > 1 or last.dilation > 1:
        return []
    blocks = [block for block in (2, 4, 8) if block * filters <= FULL_WIDTH and 4 * block <= last.results.typical]
    return sorted(blocks, key=lambda block: abs(block * filters - FULL_WIDTH // 2))


def _for_codes(problem: Problem, a: Tensor, b: Tensor) -> list[Recipe]:
    """Few rows unpack each code as they multiply by it. For many, it is unpacked once at each call, and stored."""
    rows = product(a.shape[:-1]).typical
    if a.shape[-2] is ONE:
        return sums_for(problem)
    if problem.device.kind == "cpu":
        return [SUMMED, Recipe("packed")] if rows <= FEW_ROWS_OF_CODES else [Recipe("packed")]
    if a.dtype == FLOAT or not is_a_matrix(a):
        return [SUMMED, Recipe("direct")] if rows <= FEW_ROWS_OF_CODES else [Recipe("direct")]
    if rows > FULL_WIDTH:
        return [Recipe("direct"), Recipe("unpacked")]
    ways = ["unpacked", "unpacked_ordered"][:: 1 if _work(a, b) < WORTH_ORDERING else -1]
    return [*map(Recipe, ways), Recipe("direct")]


def sums_for(problem: Problem) -> list[Recipe]:
    """For products with one vector. The more codes a unit has, the further apart a GPU's threads would read that."""
    calls = (step for step in problem.reference.steps if isinstance(step, Call) and step.op == LEVELS)
    codes = max((Unit.of(call.given["bits"]).codes for call in calls), default=0)
    if problem.device.kind == "cpu" or not codes:
        return [SUMMED]
    return [SUMMED, Recipe("summed_ordered")][:: 1 if codes <= NEAR_CODES else -1]


def _for_attention(problem: Problem, matmuls: list[tuple[Tensor, Tensor]]) -> list[Recipe]:
    """For fused attention: one kernel, or else the best way for the larger matmul alone, and that for both."""
    apart = replace(_for_matmul(problem, *max(matmuls, key=lambda pair: _work(*pair)))[0], count=None)
    is_rounded = problem.device.kind == "cuda" and matmuls[0][0].dtype != FLOAT
    return [CHAINED, *[EXACT] * is_rounded, apart] if is_narrow(matmuls) else [apart]


def _work(a: Tensor, b: Tensor) -> int:
    return (product(a.shape) * b.shape[-2]).typical


def _for_matmul(problem: Problem, a: Tensor, b: Tensor) -> list[Recipe]:
    def packing_cost(x: Tensor) -> int:
        sources = {load.buffer.name for load in find([x[x.anywhere]], Load)}
        return 0 if problem.frozen and sources <= set(problem.reference.weights) else product(x.shape).typical

    if problem.device.kind == "cpu" and ONE in (a.shape[-2], b.shape[-2]):
        # A copy pays only if it is made once, and puts each result's terms together.
        return [Recipe("packed"), SUMMED] if is_a_matrix(b) and is_transposed(b) and not packing_cost(b) else [SUMMED]
    if problem.device.kind == "cpu":
        # Packing the first side transposes the result, so it must be clearly the cheaper.
        recipes = [Recipe("packed"), Recipe("packed_first")]
        return recipes if packing_cost(b) <= 2 * packing_cost(a) else recipes[::-1]
    work, direct = _work(a, b), Recipe("direct")
    if a.dtype != FLOAT:
        uneven = sum(packing_cost(x) + 1 for x in (a, b) if not is_vectored(x))
        recipes = [direct, Recipe("aligned")] if uneven else [direct]
        return recipes[::-1] if work > max(WORTH_SPLITTING, FEW_LINES * uneven) else recipes
    precision, shares = problem.precision, _shares(problem, a, b)
    recipes = [Recipe("bfloat16")] if precision.bf16 else [Recipe("halves", shares), Recipe("halves")]
    if work <= WORTH_SPLITTING:
        return [direct, *recipes]
    may_round = precision.bf16 or precision.tf32_matmul
    if work <= FEW_USES * (packing_cost(a) + packing_cost(b)):
        recipes.insert(0, direct if may_round else Recipe("parts", shares))
    return [*recipes, direct] if may_round or work <= HOPELESS * WORTH_SPLITTING else recipes


def _shares(problem: Problem, a: Tensor, b: Tensor) -> int | None:
    """Of the depth, so that full tiles give every multiprocessor one. None if it stays whole."""
    tiles = product([*a.shape[:-2], *(x.shape[-2].ceil_over(FULL_WIDTH) for x in (a, b))]).typical
    most = min(problem.device.cores // tiles, a.shape[-1].typical // SHORTEST_SHARE)
    return 1 << (most.bit_length() - 1) if most > 1 else None
