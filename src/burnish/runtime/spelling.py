"""`f(x, 2)`, `f(x, scale=2)` and, where 2 is the default, `f(x)` are one call."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from burnish.core.tree import CONSTANTS, Tree

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_KINDS = inspect.Parameter


class Spelling:
    """Rewrites a call the way that the example was written."""

    def __init__(self, model: Callable[..., Any], example: Tree) -> None:
        positional, keywords = example.items
        self._count, self._keywords = len(positional.items), keywords.keys
        try:
            self._signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
        except (TypeError, ValueError):  # a builtin that does not tell
            self._signature = inspect.signature(lambda *args, **kwargs: None)
        parameters = self._signature.parameters.values()
        self._defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        self._positional = [each.name for each in parameters if each.kind < _KINDS.VAR_POSITIONAL][: self._count]
        self._rest, self._extra = (
            next((each.name for each in parameters if each.kind == kind), None)
            for kind in (_KINDS.VAR_POSITIONAL, _KINDS.VAR_KEYWORD)
        )

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """None when no spelling would make the two agree."""
        try:
            given = self._signature.bind(*args, **kwargs).arguments
        except TypeError:
            return None
        rest, extra = given.pop(self._rest, ()), given.pop(self._extra, {})  # type: ignore[arg-type]
        spelled = {*self._positional, *self._keywords}
        if any(name not in spelled and not _same(value, self._defaults.get(name)) for name, value in given.items()):
            return None
        if list(extra) != [name for name in self._keywords if name not in self._signature.parameters]:
            return None  # the model can see their order
        values = self._defaults | given | extra
        return (*(values[name] for name in self._positional), *rest), {name: values[name] for name in self._keywords}


def _same(value: Any, default: Any) -> bool:
    return value is default or (type(value) in CONSTANTS and repr(value) == repr(default))
