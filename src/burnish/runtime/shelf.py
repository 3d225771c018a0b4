"""Prepared weights that several plans share, so that a model's buckets do not each pack their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from burnish.core.plan import Plan, digest, needed_steps


class Shelf:
    """A value is known by how it was made. The weights must not change for as long as the shelf is used."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {}

    def results(
        self, plan: Plan, weights: Sequence[Tensor], run: Callable[[Plan, Sequence[Tensor]], tuple[Any, ...]]
    ) -> tuple[Any, ...]:
        """What `run(plan, weights)` gives. Only the part that no earlier plan has done is run."""
        given = dict(zip(plan.inputs, weights, strict=True))
        keys = {name: digest(weight.data_ptr(), plan.specs[name]) for name, weight in given.items()}
        self._values |= {keys[name]: weight for name, weight in given.items()}  # their addresses must stay taken
        for step in plan.steps:
            keys |= {name: str(place) for place, name in enumerate(step.writes)}
            made = digest(step.renamed(keys.__getitem__), [plan.specs.get(name) for name in step.writes])
            keys |= {name: made + keys[name] for name in step.writes}
        missing = tuple(name for name in plan.outputs if keys[name] not in self._values)
        rest = replace(plan, steps=needed_steps(plan.steps, missing), outputs=missing)
        self._values |= zip((keys[name] for name in missing), run(rest, weights), strict=True)
        return tuple(self._values[keys[name]] for name in plan.outputs)
