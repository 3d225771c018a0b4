"""A module that passes for another in all but how it computes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Self

import torch
from torch import nn

from burnish.runtime import internals

_SHARED = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_load_state_dict_post_hooks")
_DELEGATED = ("state_dict", "load_state_dict", "_load_from_state_dict")


def _delegated(name: str) -> Callable[..., Any]:
    """A method that changes a module and returns it. The model's class may have its own, for tensors that it keeps."""

    def method(self: StandIn, /, *args: Any, **kwargs: Any) -> StandIn:
        if isinstance(self._original, nn.Module):
            getattr(self._original, name)(*args, **kwargs)
        else:
            getattr(nn.Module, name)(self, *args, **kwargs)
        return self

    method.__name__ = name
    return method


class StandIn(nn.Module):
    """It shares the model's parameters, submodules and attributes, and shows its class and its signature."""

    _original: Any

    def __init__(self, model: Callable[..., Any], call: Callable[..., Any]) -> None:
        super().__init__()
        own = vars(self)
        own.update(forward=_forward(model, call), _original=model)
        if isinstance(model, nn.Module):
            own.update({name: vars(model)[name] for name in _SHARED})
            own.update({name: getattr(model, name) for name in _DELEGATED})
            del own["training"]

    train, eval, _apply = map(_delegated, ("train", "eval", "_apply"))
    to, cpu, cuda, half, bfloat16 = map(_delegated, ("to", "cpu", "cuda", "half", "bfloat16"))

    @property  # type: ignore[misc]
    def __class__(self) -> type[Self]:
        """What `isinstance` asks once `type` has not matched."""
        model = vars(self).get("_original")
        return model.__class__ if isinstance(model, nn.Module) else type(self)  # type: ignore[return-value]

    def _get_name(self) -> str:
        return type(self).__name__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(vars(self)["_original"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or "_original" not in vars(self):
            object.__setattr__(self, name, value)
        else:
            setattr(self._original, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            object.__delattr__(self, name)
        else:
            delattr(self._original, name)

    def __dir__(self) -> list[str]:
        return sorted({*dir(type(self)), *vars(self), *dir(self._original)})


class Container:
    """For the stand-in of a model that has items, as a Sequential does. Python looks for these on the class alone."""

    _original: Any

    def __len__(self) -> int:
        return len(self._original)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._original)

    def __getitem__(self, key: Any) -> Any:
        return self._original[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._original[key] = value


def _is_traced() -> bool:
    """`is_compiling` alone is true of every thread while any one compiles."""
    return torch.compiler.is_dynamo_compiling() or (torch.compiler.is_compiling() and internals.is_transforming())


def _forward(model: Callable[..., Any], call: Callable[..., Any]) -> Callable[..., Any]:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return model(*args, **kwargs) if _is_traced() else call(*args, **kwargs)

    with suppress(TypeError, ValueError):  # a builtin that does not tell
        vars(forward)["__signature__"] = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    return forward
