"""PyTorch's symbolic sizes, in the small language of `Size`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from burnish.capture.internals import holds
from burnish.core.plan import Size, Symbol

_SIGNS = {"Add": " + ", "Mul": "*", "FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%"}
_MOST_DENOMINATOR = 1 << 16  # of a float whose product with a size is exact


class Unspeakable(Exception):
    """The language has no words for this expression."""


class Speller:
    """A maximum or a minimum is settled for the sizes at hand, which may add a guard to the trace."""

    def __init__(self, sizes: Mapping[Symbol, torch.SymInt]) -> None:
        self.symbols = {size.node.expr: symbol.name for symbol, size in sizes.items()}
        self._shapes = next((size.node.shape_env for size in sizes.values()), None)
        self._known: dict[Any, Size] = {}

    def size(self, size: int | torch.SymInt) -> Size:
        if isinstance(size, int):
            return size
        if (expression := size.node.expr) not in self._known:
            settled = expression.replace(lambda part: _kind(part) in ("Max", "Min"), self._extreme)
            self._known[expression] = int(settled) if settled.is_Integer else self._spelled(settled)
        return self._known[expression]

    def _extreme(self, expression: Any) -> Any:
        best, *others = expression.args  # a number comes first, and gives way on a tie
        for other in others:
            if holds(self._shapes, other >= best if _kind(expression) == "Max" else other <= best):
                best = other
        return best

    def _spelled(self, expression: Any) -> str:
        if expression.is_Integer:
            return str(expression)
        if expression in self.symbols:
            return self.symbols[expression]
        kind = _kind(expression)
        if kind in ("FloorToInt", "CeilToInt", "TruncToInt"):
            above, below = _fraction(expression.args[0])
            if kind == "CeilToInt" or (kind == "TruncToInt" and not holds(self._shapes, above >= 0)):
                above += below - 1
            return f"{self._term(above)}//{below}"
        if kind in ("Pow", "PowByNatural") and (power := expression.args[1]).is_Integer and power > 0:
            return "*".join([self._term(expression.args[0])] * int(power))
        if kind not in _SIGNS:
            raise Unspeakable(expression)
        return _SIGNS[kind].join(map(self._term, expression.args))

    def _term(self, expression: Any) -> str:
        return self._spelled(expression) if expression.is_Atom else f"({self._spelled(expression)})"


def _fraction(real: Any) -> tuple[Any, int]:
    """An integer expression over a positive number. Floats round as it does, as in `ceil(n / 2)` or `int(n * 1.5)`."""
    kind, args = _kind(real), real.args
    if kind == "IntTrueDiv" and args[1].is_Integer and args[1] > 0:
        return args[0], int(args[1])
    if kind == "Mul" and list(map(_kind, args)) == ["Float", "ToFloat"]:
        above, below = float(args[0]).as_integer_ratio()
        if below <= _MOST_DENOMINATOR:
            return above * args[1].args[0], below
    raise Unspeakable(real)


def _kind(expression: Any) -> str:
    return type(expression).__name__
