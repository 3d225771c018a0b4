"""A Python loop over time, which tracing unrolled, spelled as a recurrence. Its cell is whatever the user wrote.

Calls that lie on no cycle through the carried state are done for all steps at once, on the rows of every step one
below another. Each cycle becomes a loop on the device, if it is products of one state and elementwise work.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache

import torch

from burnish.compiler.draft import Draft
from burnish.compiler.ir.index import Index
from burnish.compiler.keyed import Keyed, keyed
from burnish.compiler.lower import Lowering, Unsupported
from burnish.compiler.lower.site import require
from burnish.compiler.lower.steps import STEPS, lower_steps
from burnish.compiler.rewrite.graph import kind_of
from burnish.compiler.schedule.recurrences import recurrences_on
from burnish.core.device import Device
from burnish.core.loops import Loop, columns, loops_of
from burnish.core.plan import Call, Plan, Ref, map_refs
from burnish.core.problem import Problem

FEWEST_STEPS = 8

_PRODUCTS = ("mm", "addmm")
# Operators that keep rows apart, with the place of the argument that names the dimension they work along.
_ALONG = {"cat": 1, "slice": 1, "split": 2, "split_with_sizes": 2, "_softmax": 1, "_log_softmax": 1}
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Rolled:
    calls: tuple[Call, ...]  # those of the loop, and those that gather its results
    plan: Plan  # with other calls in their place


def spelled(problem: Problem) -> Plan | None:
    """For a region that has one such loop."""
    return _spelled(keyed(problem))


@lru_cache(16)
def _spelled(question: Keyed[Problem]) -> Plan | None:
    return next((each.plan for each in rolled(question.value.reference, question.value.device)), None)


def rolled(plan: Plan, device: Device) -> Iterator[Rolled]:
    """Each loop that is better run on the device."""
    for loop in loops_of(plan) if _reuses_weights(plan) else ():
        try:
            yield _Rolling(plan, loop, device).result()
        except Unsupported:
            continue
        except Exception as error:  # a fault here costs the loop its one kernel, and not the model its plan
            warnings.warn(f"Burnish failed to roll a loop, and compiles each step: {error!r}", RuntimeWarning, 1)


def _reuses_weights(plan: Plan) -> bool:
    """A quick test, which a stack of layers fails."""
    calls = [step for step in plan.steps if isinstance(step, Call)]
    viewed = {call.writes[0]: call.reads[0] for call in calls if kind_of(call) in ("t", "transpose", "permute")}
    uses = Counter(viewed.get(name := call.reads[-1], name) for call in calls if kind_of(call) in _PRODUCTS)
    return max(uses.values(), default=0) >= FEWEST_STEPS


@dataclass(frozen=True)
class _State:
    initial: Ref
    update: str  # its next value


class _Rolling:
    """The first turn stands for all. In its calls, a state that they are handed has a name of its own."""

    def __init__(self, plan: Plan, loop: Loop, device: Device) -> None:
        require(loop.turns >= FEWEST_STEPS)
        self._plan, self._specs, self._device, self._turns = plan, dict(plan.specs), device, loop.turns
        self._calls: list[Call] = list(plan.steps[loop.start : loop.end])  # type: ignore[arg-type]
        self._writers = {name: call for call in plan.steps for name in call.writes if isinstance(call, Call)}
        copies = loop.copies(plan.steps)
        self._each = {each[0]: each for calls in copies for each in zip(*(call.writes for call in calls), strict=True)}
        require(not any(call.has_effects for call in self._calls[: loop.period]))
        self._kind = self._kind_of(next(iter(self._each)))
        require(self._kind[0] in _FLOATS and self._kind[1] == str(device))
        self._states: dict[str, _State] = {}
        self._inputs: dict[str, tuple[Ref, int, int]] = {}  # the tensor, dimension and start that a step's rows are of
        self._body = {name: call for calls in copies for call in [self._turn(calls)] for name in call.writes}  # type: ignore[arg-type]
        self._sources = cache(self._sources_of)
        self._results: dict[str, Ref] = {}
        self._gathers = self._gathering(plan.steps[loop.end :])  # type: ignore[arg-type]
        self._draft = Draft(plan, [*self._calls, *self._gathers], like=next(iter(self._each)))
        self._made: dict[str, Ref] = {}

    def result(self) -> Rolled:
        replaced, steps = (*self._calls, *self._gathers), self._plan.steps
        inside = set(map(id, replaced))
        read = {name for step in steps if id(step) not in inside for name in step.reads}.union(self._plan.outputs)
        for call in self._gathers:
            self._results[call.writes[0]] = self._gathered(call)
        for state in self._states.values():
            if self._each[state.update][-1] in read:
                self._of_all(state.update)
        needed = [name for call in replaced for name in call.writes if name in read]
        require(self._states and all(name in self._results for name in needed))
        return Rolled(replaced, self._draft.finished({name: self._results[name] for name in needed}))

    def _turn(self, copies: list[Call]) -> Call:
        call, given = copies[0], []
        for column in columns(copies):
            first, is_constant = column[0], len(set(column)) == 1
            if isinstance(first, int) and not is_constant:
                self._take_input(call.writes[0], [each.writes[0] for each in copies])
            elif isinstance(first, Ref):
                given.append(first if is_constant or first.name in self._each else self._varying(column))
        args, kwargs = map_refs((call.args, call.kwargs), lambda _: given.pop(0))
        return replace(call, op=call.op.replace("unsafe_split", "split"), args=args, kwargs=kwargs)

    def _varying(self, column: tuple[Ref, ...]) -> Ref:
        """A state, or the parts of a tensor that was taken apart before the loop."""
        first, second = column[:2]
        require(self._kind_of(first.name) == self._kind_of(second.name))
        if second.name in self._each:
            self._states[name := f"{first.name}_then_{second.name}"] = _State(first, second.name)
            self._specs[name] = self._specs[second.name]
            return Ref(name)
        self._take_input(name := f"{first.name}_and_on", [each.name for each in column])
        self._specs[name] = self._specs[first.name]
        return Ref(name)

    def _take_input(self, name: str, parts: list[str]) -> None:
        """They must lie one after another in one tensor."""
        source, dim, start = self._inputs[name] = self._place(parts[0])
        require(isinstance(start, int) and start >= 0)
        require(all(self._place(x) == (source, dim, start + turn) for turn, x in enumerate(parts)))

    def _place(self, name: str) -> tuple[Ref, int, int]:
        call = self._writers.get(name)
        if not call or call.kwargs or kind_of(call) not in ("select", "unbind"):
            raise Unsupported
        return call.args if kind_of(call) == "select" else (call.args[0], (*call.args, 0)[1], call.writes.index(name))

    def _gathering(self, later: list[Call]) -> list[Call]:
        """The calls that join one value of every turn, in order."""
        joins = (call for call in later if kind_of(call) in ("stack", "cat") and call.reads[0] in self._each)
        return [call for call in joins if tuple(part.name for part in call.args[0]) == self._each[call.reads[0]]]

    def _gathered(self, join: Call) -> Ref:
        name, dim = join.reads[0], (*join.args, 0)[1] % 3
        if kind_of(join) == "cat":
            part = self._body[name]
            require(kind_of(part) == "unsqueeze" and part.args[1] % 3 == dim)
            name = part.reads[0]
        require(dim < 2 and not join.kwargs)
        stacked = self._draft.reshaped(self._of_all(name), (Index.of(self._turns), *self._shape(name)))
        return self._draft.transposed(stacked) if dim else stacked

    def _sources_of(self, name: str) -> frozenset[str]:
        """All that it is computed from, in this turn or an earlier one."""
        found, waiting = set[str](), [name]
        while waiting:
            each = waiting.pop()
            reads = [self._states[each].update] if each in self._states else getattr(self._body.get(each), "reads", ())
            waiting += set(reads) - found
            found.update(reads)
        return frozenset(found)

    def _varies(self, name: str) -> bool:
        return any(each in self._states or each in self._inputs for each in (name, *self._sources(name)))

    def _operand(self, name: str, result: str) -> Ref:
        """Rows that vary are not broadcast."""
        if not self._varies(name):
            return self._of_any(name)
        require(self._shape(name)[:1] == self._shape(result)[:1])
        return self._of_all(name)

    def _of_any(self, name: str) -> Ref:
        """A value that is the same in every turn."""
        require(not self._varies(name) and self._kind_of(name) == self._kind)
        if name in self._body and name not in self._made:
            call = self._body[name]
            made = self._draft.again(call.renamed(lambda n: n if n in call.writes else self._of_any(n).name), times=1)
            self._made.update(zip(call.writes, made, strict=True))
        return self._made.get(name, Ref(name))

    def _of_all(self, name: str) -> Ref:
        """The rows of a value in every turn."""
        require(self._varies(name) and name not in self._states and len(self._shape(name)) == 2)
        if name in self._made:
            return self._made[name]
        if name in self._inputs:
            self._made[name] = self._input(*self._inputs[name])
        elif name in self._sources(name):
            self._cycle({each for each in self._sources(name) if name in self._sources(each)})
        else:
            self._made.update(zip(self._body[name].writes, self._at_once(self._body[name]), strict=True))
        require(name in self._made)
        return self._made[name]

    def _input(self, source: Ref, dim: int, start: int) -> Ref:
        draft, whole = self._draft, self._of_any(source.name)
        require(dim % 3 < 2)
        steps = draft.sliced(draft.transposed(whole) if dim % 3 else whole, start, start + self._turns)
        turns, rows, width = draft.shape(steps)
        return draft.reshaped(steps, (turns * rows, width))

    def _at_once(self, call: Call) -> list[Ref]:
        """What does not vary must suit any count of rows."""
        kind = kind_of(call)
        require(_keeps_rows(call) or (kind in _PRODUCTS and not self._varies(call.args[-1].name)))
        require(all(self._kind_of(name) == self._kind and len(self._shape(name)) == 2 for name in call.writes))
        for name in [each.name for each in call.args[:-1]] if kind in _PRODUCTS else call.reads:
            is_one_row = all(size.constant == 1 for size in self._shape(name)[:-1])
            require(self._varies(name) or (is_one_row and kind != "cat"))
        require(kind not in _PRODUCTS or self._varies(call.args[-2].name))
        operands = {name: self._operand(name, call.writes[0]).name for name in call.reads}
        return self._draft.again(call.renamed(lambda name: operands.get(name, name)), times=self._turns)

    def _cycle(self, members: set[str]) -> None:
        """The step is a plan of the elementwise calls. Its inputs are the states, the products, and all else."""
        draft = self._draft
        states = [name for name in self._states if name in members]
        calls = list({call.writes: call for name, call in self._body.items() if name in members}.values())
        products = [call for call in calls if kind_of(call) in _PRODUCTS]
        sides = [self._sides(call, states) for call in products]
        require(len({state for state, _, _ in sides}) == 1)
        states.sort(key=lambda name: name != sides[0][0])
        updates = [self._states[name].update for name in states]
        sums = [call.writes[0] for call in products]
        outside = {name for call in calls for name in call.reads} - members
        step = replace(self._plan, steps=tuple(calls), specs=self._specs).between([*states, *sums, *outside], updates)
        require(all(isinstance(call, Call) and _keeps_rows(call) for call in step.steps))
        require(all(self._kind_of(name) == self._kind for name in members))
        require(step.steps or any(addends for _, _, addends in sides))  # a bare chain of products is for the rewrites
        others = sorted(outside.intersection(name for call in step.steps for name in call.reads))
        args = (
            step.between([*states, *sums, *others], updates),
            tuple(self._of_any(self._states[name].initial.name) for name in states),
            tuple(weights for _, weights, _ in sides),
            tuple(addends for _, _, addends in sides),
            tuple(self._operand(name, updates[0]) for name in others),
        )
        rows, units = self._shape(updates[0])
        results = draft.add(STEPS, args, *[(rows * self._turns, units)] * len(states), *[(rows, units)] * len(states))
        self._made.update(zip(updates, results, strict=False))
        self._results.update(zip((self._each[name][-1] for name in updates), results[len(states) :], strict=True))
        loop = lower_steps(draft.last, draft.so_far(results), Lowering(self._device))
        require(recurrences_on(self._device).beats_launches(loop))

    def _sides(self, product: Call, states: list[str]) -> tuple[str, Ref, tuple[Ref, ...]]:
        """The state that it multiplies, the weights for that, and what else it adds up. It may read them joined."""
        *bias, left, right = product.args
        join = self._body.get(left.name)
        parts = join.args[0] if join and kind_of(join) == "cat" and _keeps_rows(join) else (left,)
        require(not product.kwargs and sum(part.name in states for part in parts) == 1)
        others = (*bias, *(part for part in parts if part.name not in states))
        require(not any(product.writes[0] in self._sources(other.name) for other in others))
        addends = [self._operand(each.name, product.writes[0]) for each in bias]
        start = 0
        for part in parts:
            require(width := self._shape(part.name)[1].constant)
            weights = self._draft.sliced(self._of_any(right.name), start, start := start + (width or 0))
            if part.name in states:
                own = part.name, weights
            else:
                addends.append(self._draft.linear(self._of_all(part.name), self._draft.transposed(weights)))
        return *own, tuple(addends)

    def _shape(self, name: str) -> tuple[Index, ...]:
        require(name in self._specs)
        return tuple(Index.parse(size, self._plan.symbols) for size in self._specs[name].shape)

    def _kind_of(self, name: str) -> tuple[torch.dtype, str]:
        require(name in self._specs)
        return self._specs[name].dtype, self._specs[name].device


def _keeps_rows(call: Call) -> bool:
    """Whether each row of its results, which are matrices, comes from that row of its operands."""
    if (kind := kind_of(call)) in _ALONG:
        return (*call.args, 0, 0)[_ALONG[kind]] in (1, -1) and call.args[4:] in ((), (1,))  # a slice's step
    return torch.Tag.pointwise in call.operator.tags
