"""Shows the profiler what it cannot see for itself: native functions, and the work of Triton's Python side."""

from __future__ import annotations

import ctypes
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Any

from torch.profiler import record_function

from burnish.judge.solutions.timeline import FAILED, GENERATED, INTERPRETED, OWN

_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "triton"}


@contextmanager
def native_calls() -> Iterator[None]:
    """Puts a span around each call of an extension's function, a ctypes function or an interpreted Triton kernel."""
    entered: list[AbstractContextManager[None]] = []
    interpreter: Any = sys.modules.get("triton.runtime.interpreter")

    def listen(caller: FrameType, event: str, function: Any) -> None:
        module = getattr(function, "__module__", None) if event.startswith("c_") else None
        if not isinstance(module, str) or module.partition(".")[0] in _LIBRARIES:
            return
        if event == "c_call":
            entered.append(_span(_whose(caller), f"{module}.{function.__name__}"))
            entered[-1].__enter__()
        elif entered:
            if event == "c_exception":
                _fail()
            entered.pop().__exit__(None, None, None)

    def foreign(call: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
        with _span(_whose(sys._getframe(2)), getattr(function, "__name__", "a ctypes function")):
            return call(function, *args, **kwargs)

    def interpreted(run: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _span(INTERPRETED, kernel.fn.__name__), _listener(None):  # it makes millions of calls
            result = run(kernel, *args, **kwargs)
            if kwargs.get("warmup") or 0 in interpreter.interpreter_builder.grid_dim:
                _fail()
            return result

    with ExitStack() as stack:
        for kind in ctypes._CFuncPtr.__subclasses__():  # type: ignore[attr-defined]  # each library has its own
            stack.enter_context(_wrapped(kind, "__call__", foreign))
        if interpreter:
            stack.enter_context(_wrapped(interpreter.InterpretedFunction, "run", interpreted))
        with _listener(listen):
            yield


@contextmanager
def autotuned() -> Iterator[dict[str, str]]:
    """The configs with which Triton's autotuners launch, by the kernel's name."""
    chosen: dict[str, str] = {}

    def note(run: Callable[..., Any], tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = run(tuner, *args, **kwargs)
        name = getattr(result, "name", tuner.base_fn.__name__)
        config = ", ".join(f"{key}={value}" for key, value in tuner.best_config.all_kwargs().items())
        chosen[name] = "; ".join(dict.fromkeys([*chosen.get(name, config).split("; "), config]))
        return result

    with ExitStack() as stack:
        if autotuner := sys.modules.get("triton.runtime.autotuner"):
            stack.enter_context(_wrapped(autotuner.Autotuner, "run", note))
        yield chosen


def _whose(caller: FrameType) -> str:
    return GENERATED if str(caller.f_globals.get("__name__")).startswith("torch.") else OWN


@contextmanager
def _span(prefix: str, name: str) -> Iterator[None]:
    with record_function(prefix + re.sub(r'["\\]', "", name)):  # the profiler writes names into JSON as they are
        try:
            yield
        except BaseException:
            _fail()
            raise


def _fail() -> None:
    """Says that the span around it launched nothing, as when a solution falls back on PyTorch after an error."""
    with record_function(FAILED):
        pass


@contextmanager
def _listener(listen: Callable[[FrameType, str, Any], None] | None) -> Iterator[None]:
    before = sys.getprofile()
    sys.setprofile(listen)
    try:
        yield
    finally:
        sys.setprofile(before)


@contextmanager
def _wrapped(owner: type, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """The wrapper gets the method as its first argument."""
    method, is_inherited = getattr(owner, name), name not in vars(owner)
    setattr(owner, name, lambda *args, **kwargs: wrapper(method, *args, **kwargs))
    try:
        yield
    finally:
        delattr(owner, name) if is_inherited else setattr(owner, name, method)
