"""The model that a bundle was made for, where an export takes the place of its `forward`."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from burnish.capture import State
from burnish.core import source
from burnish.core.errors import BurnishError
from burnish.core.tree import CONSTANTS
from burnish.engines.start import check_outline, engine_of
from burnish.export.carried.follower import as_setting, parts_of
from burnish.export.carried.weights import look_up
from burnish.export.plans import function
from burnish.export.subject import Subject
from burnish.runtime.recipe import Recipe

_KINDS = inspect.Parameter


class Original:
    def __init__(self, model: Any, subject: Subject) -> None:
        if not isinstance(model, nn.Module):
            raise BurnishError("--model gives a function, and this form replaces the `forward` of a module.")
        if model._forward_hooks or model._forward_pre_hooks:
            raise BurnishError("The model has hooks, which would run twice: the bundle's plan includes them.")
        self._model, self._subject = model, subject
        self.modes = _modes(model, subject.recipe)  # the values of `training` that the kernels are right for
        for path, *_ in subject.weights:
            if not isinstance(look_up(model, path), Tensor):
                raise BurnishError(f"The model reads {path}, which is none of its attributes. Make that a buffer.")

    def follower(self, may_need_gradients: bool) -> str:
        modules = self._model.train(self.modes[0]).named_modules(remove_duplicate=False)
        layers = "".join(f"\n    {path!r}: {self._layer(module)}," for path, module in modules)
        return f"follower = Follower(WEIGHTS, prepare, {{{layers}\n}}, {may_need_gradients=})"

    def forward(self) -> str:
        """With the model's own parameters, which it passes on the way that the example was written."""
        positional, keywords = self._subject.recipe.contract.arguments.items
        signature = inspect.signature(self._model.forward)
        if taken := {"self", "call", "follower", "unless_default"}.intersection(signature.parameters):
            raise BurnishError(f"The model's `forward` has a parameter called {min(taken)}. Rename it.")
        args, kwargs, lines = [], [], []
        for at, (name, each) in enumerate(signature.parameters.items()):
            if each.kind == _KINDS.VAR_POSITIONAL or (each.kind < _KINDS.VAR_POSITIONAL and at < len(positional.items)):
                args.append("*" * (each.kind == _KINDS.VAR_POSITIONAL) + name)
            elif each.kind == _KINDS.VAR_KEYWORD or name in keywords.keys:
                kwargs.append(f"**{name}" if each.kind == _KINDS.VAR_KEYWORD else f"{name!r}: {name}")
            else:
                lines.append(f"unless_default({name!r}, {name}, {_default(each)})")
        lines.append(f"return call(follower.held(self), {source.group(args)}, {{{', '.join(kwargs)}}})")
        bare = [each.replace(annotation=each.empty, default=_default(each)) for each in signature.parameters.values()]
        return function(f"forward(self, {str(inspect.Signature(bare))[1:-1]})", lines)

    def _layer(self, module: nn.Module) -> str:
        ignored = ["training"] * (len(self.modes) > 1)
        plain = {name: as_setting(value) for name, value in vars(module).items() if _is_setting(name, value, ignored)}
        attributes = ", ".join(f"{name!r}: {source.literal(value, str)}" for name, value in plain.items())
        return f"({type(module).__name__!r}, {parts_of(module)!r}, {{{attributes}}})"


def _modes(model: nn.Module, recipe: Recipe) -> list[bool]:
    """Raises unless it is the recipe's model in one of them."""
    check_outline(recipe.outline, State(model).outline())
    faults: dict[bool, BurnishError] = {}
    for mode in (False, True):
        for module in model.train(mode).modules():
            if isinstance(module, nn.RNNBase) and not module.dropout and not faults:
                module.eval()  # its mode would change the trace, and nothing that it computes
        try:
            engine_of(model, recipe)
        except BurnishError as fault:
            faults[mode] = fault
    if len(faults) == 2:
        raise faults[False]
    return [mode for mode in (False, True) if mode not in faults]


def _is_setting(name: str, value: Any, ignored: Collection[str]) -> bool:
    items = value if type(value) in (tuple, list) else [value]
    is_plain = inspect.isroutine(value) or all(type(item) in CONSTANTS and item == item for item in items)
    return is_plain and not name.startswith("_") and name not in ignored


class _Text(str):
    """A signature prints it as it is."""

    def __repr__(self) -> str:
        return str(self)


def _default(parameter: inspect.Parameter) -> Any:
    if parameter.default is parameter.empty:
        return parameter.empty
    if type(parameter.default) not in CONSTANTS:
        raise BurnishError(f"The default of {parameter.name} in the model's `forward` is no constant. Make it one.")
    return _Text(source.literal(parameter.default, str))
