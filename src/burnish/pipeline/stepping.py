"""The example of a model that trains: each call is a forward and a backward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import MethodType
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from burnish.capture import State
from burnish.capture.internals import without_saved_tensor_hooks
from burnish.core.errors import BurnishError, first_line, is_out_of_memory
from burnish.judge.gradients import Backward, roots
from burnish.pipeline.example import Batch, Example


@dataclass(frozen=True, eq=False)
class Use(Batch):
    """A way to call the model on the example's arguments."""

    backward: Backward | None = None  # without one, gradients are off
    training: bool | None = None  # what `train` is given beforehand, if it is called


class TrainingExample(Example):
    def __init__(self, model: Any, args: Any, kwargs: Any, other_modes: bool) -> None:
        super().__init__(model, args, kwargs)
        if torch.is_inference_mode_enabled():
            raise BurnishError("No gradient is recorded under `inference_mode`. Optimise for training outside it.")
        state = State(self.model)
        if any(isinstance(module, DistributedDataParallel) for module in state.modules):
            # Each rank would run it another number of times, and wait for the others for ever.
            raise BurnishError("Optimise the model first, and then wrap the result in DistributedDataParallel.")
        self._modules, self._other_modes = state.modules, other_modes
        self._step = Use(self.args, self.kwargs, backward=Backward(state.leaves, from_loss=True))

    @contextmanager
    def borrowed(self, precision: str = "match") -> Iterator[None]:
        with without_saved_tensor_hooks(), super().borrowed(precision):
            yield

    def call(self, function: Callable[..., Any], batch: Batch | None = None) -> Any:
        use = self._use(batch)
        with self._in_mode(use):
            function = self.repeatable(function)
            return (partial(use.backward.run, function) if use.backward else function)(*use.args, **use.kwargs)

    def examined(self, function: Callable[..., Any], batch: Batch) -> Callable[..., Any]:
        use = self._use(batch)

        def shown(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with self._in_mode(use):
                return (partial(use.backward.shown, inner) if use.backward else inner)(*args, **kwargs)

        return MethodType(shown, function)  # through which the judge finds the model

    def _use(self, batch: Batch | None) -> Use:
        return batch if isinstance(batch, Use) else self._step

    def _run(self) -> Any:
        with torch.enable_grad(), self._in_mode(self._step):
            return super()._run()

    def _rehearse(self) -> None:
        super()._rehearse()
        try:
            returned, gradients = self._watched(self._step)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise BurnishError(f"The model's backward pass fails on the example with {first_line(error)}.") from error
        if all(gradient is None for gradient in gradients.values()):
            raise BurnishError(
                "There is nothing to train: no result depends on a weight or an argument that requires gradients."
            )
        self.other_calls = [use for use in self._other_uses(returned) if self._works(use)]

    def _other_uses(self, returned: Any) -> Iterator[Use]:
        step = self._step
        assert step.backward
        ranks = [root.ndim for root in roots(returned).values()]
        if 0 < ranks.count(0) < len(ranks):
            yield replace(step, label="a step from all results", backward=replace(step.backward, from_loss=False))
        if (ranks.count(0) or len(ranks)) > 1:
            yield replace(step, label="a step from one result", backward=replace(step.backward, from_first=True))
        if self._other_modes:
            if self._modules and not any(module.training for module in self._modules):
                yield replace(step, label="a step after train()", training=True)
            yield replace(step, label="a call after eval()", backward=None, training=False)

    def _works(self, use: Use) -> bool:
        try:
            self._watched(use)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return False
        return True

    def _watched(self, use: Use) -> Any:
        try:
            with self._snapshot.watching():
                return self.call(self.model, use)
        finally:
            self.restore()

    @contextmanager
    def _in_mode(self, use: Use) -> Iterator[None]:
        """A reentrant checkpoint can only add to `grad` attributes. The other kind computes the same."""
        before = [] if use.training is None else [(module, module.training) for module in self._modules]
        torch.clear_autocast_cache()  # a real step casts its weights anew
        try:
            for module, _ in reversed(before):  # the outermost has the last word
                module.train(bool(use.training))
            with patch.object(CheckpointFunction, "apply", _without_reentry):
                yield
        finally:
            torch.clear_autocast_cache()
            for module, was_training in before:
                module.training = was_training


def _without_reentry(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
    """As with it, nothing inside gets a gradient unless an argument does."""
    is_reached = any(isinstance(each, torch.Tensor) and each.requires_grad for each in args)
    with torch.set_grad_enabled(is_reached and torch.is_grad_enabled()):
        return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state)
