"""What the user gets."""

from __future__ import annotations

import os
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NoReturn, Protocol, Self

import torch
from torch import Tensor, nn

from burnish.core.errors import BurnishError
from burnish.core.report import Report
from burnish.runtime import bundle
from burnish.runtime.guards import SPELLING, guard
from burnish.runtime.misses import Misses
from burnish.runtime.permission import permitting
from burnish.runtime.recipe import Recipe
from burnish.runtime.spelling import Spelling

Miss = Callable[[str], None]

_SHARED = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_load_state_dict_post_hooks")


class Engine(Protocol):
    """Runs the calls that pass the guards."""

    def __call__(self, tensors: Sequence[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any], miss: Miss) -> Any:
        """`tensors` are those among the arguments. If it must fall back after all, it tells `miss` first."""

    def needs_gradients(self) -> bool:
        """Whether any weight does."""

    def refresh(self) -> None:
        """Takes up the present values of frozen weights."""


class Guarded:
    """Sends each call to the engine or to the original model."""

    def __init__(self, model: Callable[..., Any], recipe: Recipe, engine: Engine, policy: str) -> None:
        self.model, self.recipe, self.engine = model, recipe, engine
        self.misses = Misses(policy)
        self.is_stale = False
        self._guard = guard(recipe.contract, engine.needs_gradients)
        self._respell = Spelling(model, recipe.contract.arguments)
        self._permission = permitting(recipe.granted)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = args, kwargs
        found = self._guard(args, kwargs)
        if found is SPELLING and (respelled := self._respell(args, kwargs)):
            call = respelled
            found = self._guard(*call)
        if self.is_stale and not isinstance(found, str):
            found = self._refreshed() or found
        if isinstance(found, str):
            self.misses.record(found)
            return self.model(*args, **kwargs)
        with self._permission:
            return self.engine(found, *call, self.misses.record)

    def refresh(self) -> None:
        self.is_stale = True  # and so it stays, if the weights no longer fit
        self.engine.refresh()
        self.is_stale = False

    def _refreshed(self) -> str | None:
        try:
            self.refresh()
        except BurnishError:
            return "the weights that were loaded do not fit the plan"
        return None


class Optimized(nn.Module):
    """Called like the model. It shares the model's parameters, submodules and attributes, so it can take its place."""

    report: Report

    def __init__(self, model: Callable[..., Any], recipe: Recipe, report: Report, guarded: Guarded | None) -> None:
        """With no guarded engine, eager PyTorch has won and every call goes straight to the model."""
        super().__init__()
        own = vars(self)
        own.update(report=report, _original=model, _recipe=recipe, _guarded=guarded)
        if isinstance(model, nn.Module):
            own.update({name: vars(model)[name] for name in _SHARED})
            own.update(state_dict=model.state_dict, _load_from_state_dict=model._load_from_state_dict)
            own.update(load_state_dict=model.load_state_dict)
            del own["training"]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self._guarded is None:
            return self._original(*args, **kwargs)
        return self._guarded(*args, **kwargs)

    @property
    def fallbacks(self) -> Counter[str]:
        """The calls that ran the original model, counted by reason."""
        return self._guarded.misses.counts if self._guarded else Counter()

    def refresh(self) -> None:
        """Takes up the present values of a frozen model's weights. A live model needs no refreshing."""
        if self._guarded:
            self._guarded.refresh()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a bundle for `burnish.load`. It holds no weights."""
        bundle.write(path, self._recipe, self.report)

    def train(self, mode: bool = True) -> Self:
        if isinstance(self._original, nn.Module):
            self._original.train(mode)
            return self
        return super().train(mode)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(vars(self)["_original"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or "_original" not in vars(self):
            object.__setattr__(self, name, value)
        else:
            setattr(self._original, name, value)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise BurnishError("An optimised model cannot be pickled or copied. Use its `save`, and `burnish.load`.")

    def extra_repr(self) -> str:
        return f"winner={self.report.winner!r}, kernels={len(self.report.kernels)}, frozen={self.report.frozen}"


def original(model: Any) -> Any:
    return model._original if isinstance(model, Optimized) else model


def refresh_after_loading(guarded: Guarded, modules: Sequence[nn.Module]) -> None:
    """Makes `load_state_dict` on any of these take effect at the next call, for as long as `guarded` lives."""
    hook = _AfterLoading(guarded)
    for module in modules:
        weakref.finalize(guarded, module.register_load_state_dict_post_hook(hook).remove)


class _AfterLoading:
    def __init__(self, guarded: Guarded) -> None:
        self._guarded = weakref.ref(guarded)

    def __call__(self, *_: Any) -> None:
        if guarded := self._guarded():
            guarded.is_stale = True

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model gets a hook that does nothing, and that loads without Burnish."""
        return getattr, (nullcontext(), "__exit__")
