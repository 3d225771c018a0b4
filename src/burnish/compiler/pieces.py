"""A region, rewritten or not, cut into pieces that hold at most one matmul, convolution or fused attention each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from burnish.compiler.chains import chain_recipes, is_chain, is_cramped
from burnish.compiler.groups import vector_of
from burnish.compiler.keyed import Keyed, keyed
from burnish.compiler.lower.recipe import Recipe
from burnish.compiler.recipes import LIBRARY, recipes_for, sums_for
from burnish.compiler.regions import in_place_of, partition
from burnish.compiler.rewrite import rewritten
from burnish.compiler.rewrite.graph import kind_of
from burnish.compiler.rewrite.patterns import PRODUCTS
from burnish.compiler.spellings import spelled
from burnish.core.plan import Call, Plan, needed_steps, op_names
from burnish.core.problem import Problem
from burnish.core.roofline import work


@dataclass(frozen=True)
class Pieces:
    plan: Plan
    parts: tuple[Call | Problem, ...]  # in order, and in the plan's names
    together: tuple[Call | Plan, ...] = ()  # the same work, if its products can also share kernels
    joint_recipes: tuple[str, ...] = ()  # for that
    is_likelier_apart: bool = False

    @cached_property
    def _products(self) -> dict[int, list[str]]:
        """The recipes for each part that has a choice of them, by its place, from large to small."""
        problems = {place: part for place, part in enumerate(self.parts) if isinstance(part, Problem)}
        options = {place: recipes_for(problem) for place, problem in problems.items()}
        places = sorted(problems, key=lambda place: -work(problems[place].reference).flops)
        return {place: options[place] for place in places if len(options[place]) > 1}

    @property
    def options(self) -> list[list[str]]:
        """What `Settings.recipe` may be, and then each of `Settings.other_recipes`."""
        largest, *rest = list(self._products.values()) or [["direct"]]
        leading = largest[:1] if self.is_likelier_apart else []
        return [list(dict.fromkeys([*leading, *self.joint_recipes, *largest])), *rest]

    def recipes(self, first: str, others: Sequence[str]) -> tuple[str, ...]:
        """One for each product. One that is left out follows the first if it is like it, or else takes its own best."""
        largest, *rest = list(self._products.values()) or [[]]
        defaults = [first if first in each and (each == largest or first == LIBRARY) else each[0] for each in rest]
        return (first, *others, *defaults[len(others) :])

    def to_lower(self, recipes: Sequence[str]) -> Iterator[tuple[Call | Plan, Recipe]]:
        """Each call that stays with PyTorch, and each plan that does not, with its recipe."""
        if recipes[0] in self.joint_recipes:
            yield from ((part, Recipe.parse(recipes[0])) for part in self.together)
            return
        chosen = dict(zip(self._products, recipes, strict=False))
        for place, part in enumerate(self.parts):
            recipe = Recipe.parse(chosen.get(place, "direct"))
            if isinstance(part, Call):
                yield part, recipe
            elif recipe.way != LIBRARY:
                yield part.reference, recipe
            else:
                yield from ((inner, recipe) for inner in _cut(part.reference, part, lower_matmuls=False))


def pieces_of(problem: Problem, rules: Sequence[str]) -> Pieces:
    return _pieces(keyed(problem), tuple(rules))


@lru_cache(128)
def _pieces(question: Keyed[Problem], rules: tuple[str, ...]) -> Pieces:
    problem = question.value
    plan = spelled(problem, rules) or rewritten(problem, rules).plan
    early = _on_frozen_weights(plan) if problem.frozen else ()
    if plan is problem.reference and not _prepares_an_operand(early, plan):
        early = ()
        if _products(plan) <= 1:
            return Pieces(plan, (problem,))
    prepared = tuple(name for call in early for name in call.writes)
    late = tuple(call for call in plan.steps if call.writes[0] not in prepared)
    whole = replace(plan, inputs=plan.inputs + prepared, weights=plan.weights + prepared, steps=late)
    rest = _cut(whole, problem)
    parts = (*early, *(part if isinstance(part, Call) else replace(problem, reference=part) for part in rest))
    specs = {name: spec for part in (*rest, plan) if isinstance(part, Plan) for name, spec in part.specs.items()}
    joint = tuple(map(str, _joint_recipes(problem, whole)))
    together: tuple[Call | Plan, ...] = (*early, whole) if joint else ()
    return Pieces(replace(plan, specs=specs), parts, together, joint, bool(joint) and is_cramped(whole, problem))


def _joint_recipes(problem: Problem, whole: Plan) -> list[Recipe]:
    count, vectors = _products(whole), sum(bool(vector_of(call, whole)) for call in whole.steps)  # type: ignore[arg-type]
    if count != _products(problem.reference):
        return []
    if count == 2 and is_chain(whole, problem.device):
        return chain_recipes(whole)
    return sums_for(problem) if 1 < count == vectors else []


def _products(plan: Plan) -> int:
    return sum(name in PRODUCTS for name in op_names(plan))


def _on_frozen_weights(plan: Plan) -> tuple[Call, ...]:
    """It runs once, so it is not worth a kernel, and it must not be fused into one that runs at each call."""
    calls = [step for step in plan.steps if isinstance(step, Call)]
    constant = set(plan.weights)
    for call in calls:
        if constant.issuperset(call.reads):
            constant.update(call.writes)
    computed = [call for call in calls if call.reads and not call.is_view and call.writes[0] in constant]
    return needed_steps(calls, [call.writes[0] for call in computed])  # type: ignore[return-value]


def _prepares_an_operand(early: Sequence[Call], plan: Plan) -> bool:
    """Whether one of the plan's other calls is a product that reads a matrix made by these."""
    made = {name for call in early for name in call.writes}
    calls = [step for step in plan.steps if isinstance(step, Call) and step.writes[0] not in made]
    for call in calls:
        made.update(call.writes if call.is_view and call.reads[0] in made else ())
    operands = {name for call in calls if kind_of(call) in PRODUCTS for name in call.reads}
    return made.isdisjoint(plan.outputs) and any(len(plan.specs[name].shape) > 1 for name in made & operands)


def _cut(plan: Plan, problem: Problem, lower_matmuls: bool = True) -> list[Call | Plan]:
    parts = partition(plan, problem.device, lower_matmuls, rewrites=False, chains=False)
    return [part if isinstance(part, Call) else in_place_of(part, part.reference, plan.specs) for part in parts]
