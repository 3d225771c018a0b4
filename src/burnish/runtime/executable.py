"""A plan made ready to call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from burnish.core.device import Device
from burnish.core.errors import BuildError, BurnishError
from burnish.core.plan import Plan, Spec, Step
from burnish.core.sizes import pinned
from burnish.runtime import tails, validation
from burnish.runtime.graphs import RECORDING, Function, Replay, Replays, graphable
from burnish.runtime.hoist import hoist
from burnish.runtime.kernels import build_native
from burnish.runtime.program import Allocator, Program
from burnish.runtime.shelf import Shelf


class Executable:
    """Runs a plan on the caller's stream, from any thread. It trusts its inputs to have their specs' shapes and types.

    Live, it takes all of the plan's inputs. Given `frozen_weights`, in the order of `plan.weights`, it does the work
    on those once and takes only the other inputs. With `cuda_graph` the first call records, and may raise BuildError.
    A `proven` plan has been recorded before, and is spared a precaution that would disturb other threads.
    An `allocator` is for checks: all that kernels write comes from it, and C++ kernels find NaN on the stack.
    `after_step` is for profiles: it is told of each step of a call as soon as that has been issued.
    With `takes_sizes` a call ends with the value of each symbol, by name; otherwise they are read off the inputs.
    Executables that are given one `shelf` share what they prepare alike. A `frugal` one has no arena.
    A `consuming` one takes a list of its inputs and empties it, so that each is freed after its last use.
    """

    run: Function  # what a call does, for those who count the cost of one more frame; `refresh` replaces it

    def __init__(
        self,
        plan: Plan,
        device: Device,
        frozen_weights: Sequence[torch.Tensor] | None = None,
        cuda_graph: bool = False,
        allocator: Allocator | None = None,
        after_step: Callable[[Step], None] | None = None,
        takes_sizes: bool = False,
        shelf: Shelf | None = None,
        frugal: bool = False,
        proven: bool = False,
        consuming: bool = False,
    ) -> None:
        validation.check(plan)
        build_native(plan, device)
        self.plan, self.device, self.cuda_graph = plan, device, cuda_graph
        self._is_on_card = any(spec.device.startswith("cuda") for spec in plan.specs.values())
        self._weights, self._takes_sizes, self._is_proven = frozen_weights, takes_sizes, proven
        prepare, steady = (None, plan) if frozen_weights is None else hoist(plan)
        if cuda_graph and not graphable(pinned(steady) if takes_sizes else steady):
            raise BuildError("The plan does something that a CUDA graph cannot replay. Run it without one.")
        constants = () if prepare is None else steady.weights
        self._prepare, self._allocator = prepare, allocator
        parts = (cuda_graph and tails.split(steady)) or (steady,)
        self._programs = [
            Program(part, device, constants, allocator, after_step, takes_sizes, frugal, recorded, consuming)
            for part, recorded in zip(parts, (cuda_graph, False), strict=False)
        ]
        weights = steady.weight_set
        self._is_weight = [name in weights for name in steady.inputs if not (constants and name in weights)]
        self.refresh(shelf=shelf)

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        return self.run(*inputs)

    @property
    def source(self) -> str:
        """The function that a call runs."""
        return "\n".join(program.source for program in self._programs)

    def refresh(self, weights: Sequence[torch.Tensor] | None = None, shelf: Shelf | None = None) -> None:
        """Do the work on frozen weights again: on these, or on the present values of those given last."""
        with torch.inference_mode(False), torch.no_grad():
            constants = self._prepared(self._weights if weights is None else weights, shelf)
            run, *rest = (program.bind(constants) for program in self._programs)
        if self._prepare is not None and self._is_on_card:
            with RECORDING:  # any stream may read the new constants, or still read the old
                torch.cuda.synchronize(self.device.index)
        if self.cuda_graph:
            tail = partial(_finish, rest[0], len(self._is_weight)) if rest else None
            kind = Replays if self._takes_sizes else Replay
            run = kind(run, self._is_weight, self.device.index, tail, self._is_proven, self._programs[0].arena)
        self.run = self._on_device(run)

    def _prepared(self, weights: Sequence[torch.Tensor] | None, shelf: Shelf | None) -> tuple[Any, ...]:
        if self._prepare is None or weights is None:
            return ()
        specs = [self.plan.specs[name] for name in self.plan.weights]
        if len(weights) != len(specs) or not all(map(_fits, weights, specs)):
            raise BurnishError("The weights have changed in number, shape, type or device. Optimise the model again.")
        self._weights = tuple(weights)
        # A detached weight holds on to its memory even when the parameter is given other data.
        detached = [weight.detach() for weight in weights]
        if shelf is None:
            return self._run_once(self._prepare, detached)
        return shelf.results(self._prepare, detached, self._run_once)

    def _run_once(self, plan: Plan, inputs: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        """Its arena goes with it."""
        return self._on_device(Program(plan, self.device, (), self._allocator).bind())(*inputs)

    def _on_device(self, function: Function) -> Function:
        if self._is_on_card and torch.cuda.device_count() > 1:
            return partial(_call_on, self.device.index, function)
        return function


def _fits(weight: torch.Tensor, spec: Spec) -> bool:
    return (weight.shape, weight.dtype, str(weight.device)) == (spec.shape, spec.dtype, spec.device)


def _finish(tail: Function, count: int, inputs: Sequence[Any], handed: Sequence[Any]) -> tuple[Any, ...]:
    """Sizes, if there are any, come last."""
    return tail(*inputs[:count], *handed, *inputs[count:])


def _call_on(index: int, function: Function, *inputs: Any) -> tuple[Any, ...]:
    with torch.cuda.device(index):
        return function(*inputs)
