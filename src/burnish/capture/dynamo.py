"""Runs a model under Dynamo, apart from every other use of Dynamo in the process, and with a bound on tracing."""

from __future__ import annotations

import builtins
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import CodeType, FunctionType
from typing import Any

from torch import fx

from burnish.capture import internals
from burnish.core.errors import first_line
from burnish.core.tree import Flat

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]
Miss = Callable[[str], None]
Scope = internals.Scope  # is entered around each stretch of tracing or compiling

TRACING_CALLS = 8  # calls that may stop to trace; Dynamo's own default, for the same reason
_TRACES_OF_A_FUNCTION = 64  # after a graph break, each layer of a model may need its own trace of shared code
_SETTINGS = {
    "recompile_limit": 1 << 30,  # at its limit Dynamo gives up on a function for the whole process
    "accumulated_recompile_limit": 1 << 30,
    "automatic_dynamic_shapes": False,
    "assume_static_by_default": True,
    "specialize_float": True,
    "specialize_int": True,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "suppress_errors": False,
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,  # else torch 2.11 misses a cast or a move of the weights
}
# As `torch.compile` has them. They are quicker, and miss some changes to a model.
USUAL_GUARDS = {"skip_nnmodule_hook_guards": True, "skip_tensor_guards_with_matching_dict_tags": True}

# What differs from those where sizes vary. Burnish's plans say for themselves which do, so Dynamo may fix none.
ALL_SIZES_VARY = {"assume_static_by_default": False, "specialize_int": False}
MARKED_SIZES_VARY = {"automatic_dynamic_shapes": True, "specialize_int": False}  # as in `torch.compile`


class _Overtaken(Exception):
    """While this call waited to trace, another thread did, and most likely the same."""


class Interceptor:
    """When a guard of Dynamo's fails it traces again, since the graph often turns out to be one that is known."""

    def __init__(
        self,
        model: Callable[..., Any],
        backend: Backend,
        tracing: Scope = nullcontext,
        marks: Sequence[tuple[int, int]] = (),
        **settings: Any,
    ) -> None:
        """`settings` are Dynamo's. Each of `marks` is a tensor among the arguments, and a dimension that varies."""
        self._backend, self._tracing, self._marks = backend, tracing, marks
        self._settings = _SETTINGS | settings
        self._compiled: list[Callable[..., Any]] = []
        self._traces: Counter[CodeType] = Counter()
        self._allowance = TRACING_CALLS
        self._traced = 0  # frames, by all threads
        self._call = threading.local()
        # Dynamo keeps backends and their results for good, so they must not keep the model and its packed weights.
        myself = weakref.proxy(self)
        entry = _own_entry(model)
        self._entry_code = entry.__code__
        self._entry = internals.intercepted(
            entry,
            backend=lambda module, inputs: myself._compile(module, inputs),
            gate=lambda frame, convert: myself._gate(frame, convert),
        )

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any], miss: Miss) -> Any:
        """`miss` is told once if any part of the call runs as it would without Burnish."""
        call = self._call
        while True:
            call.miss, call.has_traced, call.traced_before, call.arguments = miss, False, self._traced, (args, kwargs)
            try:
                return self._entry(*args, **kwargs)
            except _Overtaken:
                continue
            finally:
                call.arguments = None

    def renew(self) -> None:
        """What has been traced so far no longer counts against the bounds."""
        self._traces.clear()
        self._allowance = TRACING_CALLS

    def start_afresh(self) -> None:
        """The next call is traced from the model's start again, as far as the bounds allow."""
        internals.forget(self._entry_code)

    def listener(self) -> Miss | None:
        """Of the present call, unless it has missed already."""
        return self._call.miss

    def missed(self, reason: str) -> None:
        miss, self._call.miss = self._call.miss, None
        if miss:
            miss(reason)

    def _compile(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        myself, index = weakref.proxy(self), len(self._compiled)
        self._compiled.append(self._backend(module, inputs))
        return lambda *values: myself._compiled[index](*values)

    def _marking(self) -> AbstractContextManager[None]:
        tensors = Flat(self._call.arguments).tensors if self._marks else []
        return internals.marked_dynamic([(tensors[at], dim) for at, dim in self._marks])

    def _gate(self, frame: Any, convert: Callable[[], Any]) -> Any:
        """Stands before Dynamo's conversion of each frame for which it has no compiled code."""
        if not internals.has_tensor_in_frame(frame):
            return convert()
        if self._call.traced_before != self._traced:
            if frame.f_code is self._entry_code:  # nothing has run yet
                raise _Overtaken
            self._call.has_traced = True  # threads that start together count as one call
        if self._traces[frame.f_code] == _TRACES_OF_A_FUNCTION or not (self._allowance or self._call.has_traced):
            self.missed("the model's Python state keeps changing, and it is no longer traced again")
            return internals.run_as_it_is()
        self._traces[frame.f_code] += 1
        self._allowance -= not self._call.has_traced
        self._call.has_traced = True
        try:
            with self._tracing(), internals.config.patch(self._settings), self._marking(), internals.quiet():
                return convert()
        except Exception as error:  # if the fault is the model's own, it now raises in the usual way
            if frame.f_code is self._entry_code and isinstance(error.__context__, ImportError):
                # Dynamo cannot inline code of a module that is absent from `sys.modules`, but it can start there.
                return internals.start_further_in()
            failure = f"tracing failed with {first_line(getattr(error, 'inner_exception', error))}"
        finally:
            self._traced += 1
        self.missed(failure)
        return internals.run_as_it_is()


def _own_entry(model: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo's cache hangs on the code object and its results on the globals, so both are made anew."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs)

    namespace = {"__name__": __name__, "__builtins__": builtins}
    return FunctionType(entry.__code__.replace(), namespace, closure=entry.__closure__)
