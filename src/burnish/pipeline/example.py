"""The user's model and its example call, borrowed for a while and given back as they were."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from burnish.capture import Snapshot, State
from burnish.core.bounds import TooLarge
from burnish.core.device import Device
from burnish.core.errors import BurnishError, first_line, is_out_of_memory
from burnish.core.precision import Precision
from burnish.core.sizes import Sizes
from burnish.core.tree import Flat, Tree
from burnish.engines.samples import Sample
from burnish.judge import hold, released
from burnish.runtime.optimized import original
from burnish.runtime.permission import permitting


@dataclass(frozen=True, eq=False)
class Batch:
    """The arguments of one call. Where sizes vary, it has its own, and a label such as "batch=3, length=17"."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    sizes: Sizes = field(default_factory=dict)
    label: str = ""


class Example:
    def __init__(self, model: Any, args: Any, kwargs: Any) -> None:
        self.model, self.args, self.kwargs = original(model), *Sample.of(args, kwargs)
        if not callable(model) or isinstance(model, type):
            what = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
            raise BurnishError(f"The model is {what}. Give an instance of a module, or a function.")
        tensors = State({"model": self.model, "args": self.args, "kwargs": self.kwargs}).tensors
        if any(map(nn.parameter.is_lazy, tensors.values())):
            raise BurnishError("The model has lazy parameters with no shape yet. Call it once first.")
        self._devices = _devices(tensors)
        self.device = _main_device(self._devices)
        self.is_stateful = False  # whether a call changes Python state
        self.never_settles = False  # and every later call too
        self.other_calls: list[Batch] = []  # that the result must serve as well, and that are checked but not timed
        self._rewind: Callable[[], None] = lambda: None

    @contextmanager
    def borrowed(self, precision: str = "match") -> Iterator[None]:
        """Holds the device, and runs the model once to learn what it returns and what it changes."""
        cards = [self.device.index] if self.device.kind == "cuda" else []
        on_card = torch.cuda.device(cards[0]) if cards else nullcontext()
        permission = permitting(Precision.granted(precision, self.device.kind))
        with hold(self.device), on_card, permission, torch.random.fork_rng(cards), torch.no_grad(), self._room():
            self._snapshot = Snapshot(self.model, self.args, self.kwargs)
            try:
                self._rehearse()
                yield
            finally:
                self.restore()
                if cards:
                    with released(self.device):
                        gc.collect()  # compiled code that lost the race holds its buffers in cycles
                self.free_memory()

    def call(self, function: Callable[..., Any], batch: Batch | None = None) -> Any:
        given = batch or self
        return self.repeatable(function)(*given.args, **given.kwargs)

    def examined(self, function: Callable[..., Any], batch: Batch) -> Callable[..., Any]:
        """What the judge calls in its place."""
        return function

    def results_of(self, batch: Batch) -> Tree:
        with self.failing_on(batch), self._snapshot.watching():
            results = Flat(self.model(*batch.args, **batch.kwargs)).tree
        self.restore()
        return results

    @contextmanager
    def failing_on(self, batch: Batch) -> Iterator[None]:
        """Around a run of the model at other sizes than the example's."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, TooLarge):
                raise
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in Flat((batch.args, batch.kwargs)).tensors)
            raise BurnishError(
                f"The model fails at {batch.label} with {first_line(error)}. In that call the shapes are {shapes}. "
                "If one is wrong, give `dynamic` as a dict that describes each argument. Or else narrow the ranges, "
                'or give one a step, as in "32..512 by 32".'
            ) from error

    def repeatable(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A model whose Python state moves on at each call, as a growing cache does, starts afresh each time."""
        if not self.never_settles:
            return function

        def rewound(*args: Any, **kwargs: Any) -> Any:
            self._rewind()
            return function(*args, **kwargs)

        return rewound

    @property
    def reference(self) -> Callable[..., Any]:
        """The model as a bound method, with its own compiled parts in eager: Dynamo must not meet the judge's modes."""

        def call(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with torch.compiler.set_stance("force_eager"):
                return self.repeatable(model)(*args, **kwargs)

        return MethodType(call, self.model)

    def restore(self) -> None:
        self._snapshot.restore()

    def free_memory(self) -> None:
        """Other processes may be waiting for room on the card."""
        if self.device.kind == "cuda":
            torch.cuda.empty_cache()

    def _rehearse(self) -> None:
        results = Flat(self._run())
        self.results = results.tree
        self.records_gradients = any(tensor.grad_fn is not None for tensor in results.tensors)
        self.is_stateful = self._snapshot.change() is not None
        if self.is_stateful:
            after_one_call = Snapshot(self.model, self.args, self.kwargs)
            self._run()
            self.never_settles, self._rewind = after_one_call.change() is not None, self._snapshot.undoer()
        self.restore()

    def _run(self) -> Any:
        try:
            with self._snapshot.watching():
                return self.model(*self.args, **self.kwargs)
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error) or isinstance(error, TooLarge):
                raise
            remedy = "Make sure that `model(*args, **kwargs)` runs."
            if len(self._devices) > 1 and "device" in str(error):
                places = " and ".join(f"{path} is on {device}" for device, path in self._devices.items())
                remedy = f"Put the model and its arguments on one device: {places}."
            raise BurnishError(f"The model fails on the example with {first_line(error)}. {remedy}") from error

    @contextmanager
    def _room(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise BurnishError(
                f"Memory ran out on {self.device}: checking a model takes a few times what running it does. "
                "Use a smaller example, or free the device."
            ) from None


def _devices(tensors: Mapping[str, Tensor]) -> dict[torch.device, str]:
    """Each with a tensor that is on it. A function may reach others that it does not use, so few are asked."""
    telling = {
        path: tensor
        for path, tensor in tensors.items()
        if isinstance(tensor, nn.Parameter) or not path.startswith("model")
    }
    return {tensor.device: path for path, tensor in reversed(list((telling or tensors).items()))}


def _main_device(devices: Mapping[torch.device, str]) -> Device:
    """A model on a GPU may keep a few tensors, such as lengths, on the CPU."""
    cards = [device for device in devices if device.type != "cpu"]
    if len(cards) > 1:
        places = " and ".join(f"{devices[card]} is on {card}" for card in cards)
        raise BurnishError(f"Burnish optimises for one device, but {places}. Move them to one.")
    return Device.of(cards[0] if cards else "cpu")
