"""What the user gets."""

from __future__ import annotations

import copy
import os
import tempfile
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import starmap
from pathlib import Path
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor, nn

from burnish.core.errors import BurnishError
from burnish.core.report import Report
from burnish.core.tree import PLAIN_TENSORS, is_plain_tensor
from burnish.quant.twin import packed_in
from burnish.runtime import bundle, threads
from burnish.runtime.binaries import with_binaries, with_remaining_binaries
from burnish.runtime.bundle import Entry
from burnish.runtime.guards import SPELLING, guard
from burnish.runtime.misses import Misses
from burnish.runtime.permission import permitting
from burnish.runtime.recipe import Recipe
from burnish.runtime.spelling import Spelling
from burnish.runtime.stand_in import Container, StandIn

Miss = Callable[[str], None]

_MISFIT = "the model's weights do not fit the plan, since they were loaded, cast or moved"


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
        self.witness: _Witness | None = None
        self._modes_met: set[bool] = set()
        self._first_call = threading.RLock()
        self._misfit: str | None = None
        self._guard = guard(recipe.contract, engine.needs_gradients)
        self._respell = Spelling(model, recipe.contract.arguments)
        self._permission = permitting(recipe.granted)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = args, kwargs
        found = self._guard(args, kwargs)
        if found is SPELLING and (respelled := self._respell(args, kwargs)):
            call = respelled
            found = self._guard(*call)
        if not isinstance(found, str):
            self._catch_up()
            found = self._misfit or found
        if isinstance(found, str):
            self.misses.record(found)
            return self.model(*args, **kwargs)
        if (mode := torch.is_inference_mode_enabled()) in self._modes_met:
            with self._permission:
                return self.engine(found, *call, self.misses.record)
        # A first call may trace, which patches PyTorch for the whole process. A server's threads all start at once.
        with self._first_call, self._permission:
            results = self.engine(found, *call, self.misses.record)
        self._modes_met.add(mode)
        return results

    def twin(self, engine: Engine, policy: str) -> Guarded:
        """For a few calls that are not to be counted, by this engine or by one inside it."""
        self._catch_up()
        twin = copy.copy(self)
        twin.engine, twin.misses = engine, Misses(policy)
        return twin

    def _catch_up(self) -> None:
        if self.is_stale or (self.witness and self.witness.has_moved()):
            with suppress(BurnishError):
                self.refresh()

    def refresh(self) -> None:
        self.is_stale = True  # meanwhile, so that no other thread runs on the old weights
        try:
            self.engine.refresh()
            self._misfit = None
        except BurnishError:
            self._misfit, self.is_stale = _MISFIT, False  # to look again at each call would cost more than the model
            raise
        finally:
            self.witness = self.witness and _Witness(self.witness.table, self.witness.name)
        self.is_stale = False


class Optimized(StandIn):
    """Called like the model. It shares the model's parameters, submodules and attributes, so it can take its place."""

    report: Report

    def __new__(cls, model: Any = None, *_: Any, **__: Any) -> Any:
        has_items = isinstance(model, nn.Module) and isinstance(model, Sized)
        return super().__new__(OptimizedContainer if has_items and cls is Optimized else cls)

    def __init__(
        self,
        model: Callable[..., Any],
        recipe: Recipe,
        report: Report,
        guarded: Guarded | None,
        warm_up: Callable[..., Any] | None = None,
        source: Entry | None = None,
    ) -> None:
        """With no guarded engine, eager PyTorch has won and every call goes straight to the model.

        `source` is what it was loaded from. It then keeps to a limit on the CPU, which its tuning knew nothing of.
        """
        within: Any = threads.limited if source and recipe.device.kind == "cpu" else lambda function: function
        super().__init__(model, within(guarded or model))
        vars(self).update(report=report, _recipe=recipe, _guarded=guarded, _source=source, _within=within)
        vars(self).update(_warm_up=warm_up or guarded or model)

    @property
    def fallbacks(self) -> Counter[str]:
        """The calls that ran the original model, counted by reason."""
        return self._guarded.misses.counts if self._guarded else Counter()

    def refresh(self) -> None:
        """Takes up the present values of a frozen model's weights. A live model needs no refreshing."""
        if self._guarded:
            self._within(self._guarded.refresh)()

    def warmup(self, /, *args: Any, **kwargs: Any) -> None:
        """Does now what first calls would, with these arguments or with made-up ones. It changes nothing."""
        self._within(self._warm_up)(*args, **kwargs)

    def save(self, path: str | os.PathLike[str], *, binaries: bool = False, add: bool = False) -> None:
        """Writes a bundle for `burnish.load`. It holds no weights but quantised ones.

        Args:
            binaries: Put the built kernels in too, so that loading needs no compiler. Those that it came with are kept.
            add: Keep the plans that a bundle at `path` holds for other devices and versions.
        """

        def kept() -> Sequence[Entry]:
            return bundle.entries(path) if add and bundle.exists(path) else ()

        # What was loaded is saved as it came, so that it is checked again wherever it would have been.
        entry = with_remaining_binaries(self._source) if self._source else Entry(self._recipe, self.report)
        entry = replace(entry, weights=packed_in(self._original)) if self.report.quantisation else entry
        with tempfile.TemporaryDirectory() if binaries else nullcontext("") as scratch:
            entry = with_binaries(entry, Path(scratch)) if binaries else entry
            bundle.update(path, lambda: bundle.merged([*kept(), entry]))

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise BurnishError("An optimised model cannot be pickled or copied. Use its `save`, and `burnish.load`.")

    def extra_repr(self) -> str:
        return f"winner={self.report.winner!r}, kernels={len(self.report.kernels)}, frozen={self.report.frozen}"


class OptimizedContainer(Container, Optimized):
    pass


def original(model: Any) -> Any:
    return model._original if isinstance(model, Optimized) else model


def refresh_after_loading(guarded: Guarded, modules: Sequence[nn.Module]) -> None:
    """Makes `load_state_dict` on any of these, or `to` on them all, take effect for as long as `guarded` lives."""
    tables = (table for module in modules for table in (module._parameters, module._buffers))
    places = ((table, name) for table in tables for name, value in table.items() if _is_castable(value))
    guarded.witness = next(starmap(_Witness, places), None)
    hook = _AfterLoading(guarded)
    for module in modules:
        weakref.finalize(guarded, module.register_load_state_dict_post_hook(hook).remove)


def _is_castable(value: Any) -> bool:
    return is_plain_tensor(value) and value.is_floating_point() and value.numel() > 0


class _Witness:
    """One weight. `to` has no hook, and a look at every weight would be too slow for each call."""

    def __init__(self, table: Mapping[str, Any], name: str) -> None:
        self.table, self.name = table, name
        self._address = self._present_address()
        self._memory = self._address and table[name].detach()  # held, so that no other weight can take its address

    def has_moved(self) -> bool:
        return self._present_address() != self._address

    def _present_address(self) -> int:
        weight = self.table.get(self.name)
        return weight.data_ptr() if type(weight) in PLAIN_TENSORS else 0  # type: ignore[union-attr]


class _AfterLoading:
    def __init__(self, guarded: Guarded) -> None:
        self._guarded = weakref.ref(guarded)

    def __call__(self, *_: Any) -> None:
        if guarded := self._guarded():
            guarded.is_stale = True

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model gets a hook that does nothing, and that loads without Burnish."""
        return getattr, (nullcontext(), "__exit__")
