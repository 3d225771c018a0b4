"""A plan's parts as Python text. Nothing is written out that was not first checked to be what it claims."""

from __future__ import annotations

import ast
import keyword
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from burnish.core.errors import BurnishError
from burnish.core.plan import Call, Plan, Ref, Size, Spec, Step

_ARITHMETIC = (ast.BinOp, ast.UnaryOp, ast.Add, ast.Sub, ast.Mult, ast.FloorDiv, ast.Mod, ast.USub, ast.Load)
_LOGIC = (ast.BoolOp, ast.boolop, ast.Not, ast.Compare, ast.cmpop, ast.IfExp, ast.Call, ast.Div, ast.Pow)
FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (min, max, abs, round, float, math.floor, math.ceil, math.trunc, math.sqrt, math.log2)
}


def malformed(fault: str) -> BurnishError:
    return BurnishError(f"The plan is malformed: {fault}. Optimise the model again to make a new one.")


def size(value: Size, symbols: Mapping[str, str]) -> str:
    """A size as an expression, with each symbol replaced by the text given for it."""
    return str(value) if type(value) is int else _checked(value, symbols, "size", _ARITHMETIC, (int,))


def formula(text: str, symbols: Mapping[str, str]) -> str:
    """The same for a float or a truth that follows from sizes. It may call `FUNCTIONS`."""
    names = {name: name for name in FUNCTIONS} | dict(symbols)
    return _checked(text, names, "formula", _ARITHMETIC + _LOGIC, (int, float, bool))


def _checked(
    value: object, names: Mapping[str, str], what: str, nodes: tuple[type, ...], constants: tuple[type, ...]
) -> str:
    try:
        tree = ast.parse(str(value), mode="eval").body
    except (SyntaxError, ValueError):
        raise malformed(f"{value!r} is not a {what}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in names:
            node.id = names[node.id]
        elif not isinstance(node, nodes) and not (isinstance(node, ast.Constant) and type(node.value) in constants):
            raise malformed(f"{value!r} is not a {what} over the symbols {[*names]}")
    return ast.unparse(tree)


def typical(value: Size, plan: Plan) -> int:
    """A size when every symbol has its typical value."""
    if isinstance(value, int):
        return value
    return int(eval(size(value, {symbol.name: str(int(symbol.typical)) for symbol in plan.symbols}), {}))


def literal(value: Any, name: Callable[[str], str]) -> str:
    """An argument of a call, as an expression that needs only `torch`."""
    match value:
        case Ref():
            return name(value.name)
        case tuple() | list():
            return group([literal(item, name) for item in value])
        case float():
            return repr(float(value)) if math.isfinite(value) else f"float('{float(value)}')"
        case complex():
            return f"complex({literal(value.real, name)}, {literal(value.imag, name)})"
        case torch.dtype() | torch.layout() | torch.memory_format():
            return str(value)
        case torch.device():
            return f"torch.device({str(value)!r})"
    if value is None or type(value) in (bool, int, str):
        return repr(value)
    raise malformed(f"a {type(value).__name__} cannot be the argument of a call")


def group(items: list[str]) -> str:
    """A tuple display."""
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def arguments(call: Call, name: Callable[[str], str]) -> str:
    def named(key: str, text: str) -> str:
        return f"{key}={text}" if key.isidentifier() and not keyword.iskeyword(key) else f"**{{{key!r}: {text}}}"

    keywords = [named(key, literal(value, name)) for key, value in call.kwargs.items()]
    return ", ".join([*(literal(value, name) for value in call.args), *keywords])


def show(plan: Plan) -> str:
    """The plan as straight-line Python, for people to read."""
    lines = ["def plan("]
    for name in plan.inputs:
        lines.append(f"    {name},{_remark(plan, (name,))}{', weight' * (name in plan.weights)}")
    lines.append("):")
    lines += [f"    # {symbol.low} <= {symbol.name} <= {symbol.high}" for symbol in plan.symbols]
    for step in plan.steps:
        target = f"{', '.join(step.writes)} = " if step.writes else ""
        lines.append(f"    {target}{_expression(step)}{_remark(plan, step.writes)}")
    lines.append(f"    return {group(list(plan.outputs))}")
    return "\n".join(lines) + "\n"


def _expression(step: Step) -> str:
    if isinstance(step, Call):
        return f"{step.op}({arguments(step, str)})"
    kernel, resumed = step.kernel, [old for _, old in step.resumed]
    shared = f", {kernel.shared_bytes}" if kernel.shared_bytes else ""
    shape = {"cpp": "", "triton": f"[{step.grid}]", "cuda": f"[{step.grid}, {kernel.block}{shared}]"}[kernel.language]
    given = [*(name for name in step.reads if name not in resumed), *map(str, step.sizes)]
    if resumed:
        given.append(f"resuming={group(resumed)}")
    return f"{kernel.name}{shape}({', '.join(given)})"


def _remark(plan: Plan, names: tuple[str, ...]) -> str:
    return "  # " + "; ".join(described(plan.specs.get(name)) for name in names) if names else ""


def described(spec: Spec | None) -> str:
    if spec is None:
        return "?"
    return f"{str(spec.dtype).removeprefix('torch.')}[{', '.join(map(str, spec.shape))}]"
