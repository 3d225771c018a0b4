"""Lets a kernel start while the one before it still runs, and fetch its weights meanwhile. From sm_90 on.

It waits for that kernel just before it first touches anything but a frozen weight. Every kernel waits at some point,
so when one has ended, all before it have too.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from burnish.core.plan import Kernel, Launch, Plan, Step
from burnish.runtime.hoist import hoist
from burnish.runtime.triton_worker import STARTS_EARLY

FIRST_CAPABILITY = 90
_LET_NEXT_START, _WAIT = "tl.extra.cuda.gdc_launch_dependents()", "tl.extra.cuda.gdc_wait()"


def started_early(plan: Plan, with_matmuls: bool = True) -> Plan:
    """For a frozen plan. Its Triton kernels change, but not those that run only once.

    A matmul has few programs, which crowd onto the first multiprocessors that come free. So it may be better left out.
    """
    steady = hoist(plan)[1]

    def changed(step: Step) -> Step:
        if not isinstance(step, Launch) or step.kernel.language != "triton" or step.writes[0] not in steady.places:
            return step
        if "tl.dot(" in step.kernel.source and not with_matmuls:
            return step
        changing = frozenset(at for at, name in enumerate(step.tensors) if name not in steady.weight_set)
        return replace(step, kernel=_waiting(step.kernel, changing))

    return replace(plan, steps=tuple(map(changed, plan.steps)))


def in_turn(source: str) -> str:
    """The kernel as it was, for a card or a launcher that cannot start it early."""
    if STARTS_EARLY not in source:
        return source
    added = {STARTS_EARLY, _LET_NEXT_START, _WAIT}
    return "".join(line for line in source.splitlines(keepends=True) if line.strip() not in added)


@lru_cache(1024)
def _waiting(kernel: Kernel, changing: frozenset[int]) -> Kernel:
    """`changing` are the places of the parameters that another kernel may write, or read."""
    lines, module = kernel.source.splitlines(), ast.parse(kernel.source)
    function = next((x for x in module.body if isinstance(x, ast.FunctionDef) and x.name == kernel.name), None)
    if function is None or "import triton.language as tl" not in lines:
        return kernel
    names = {parameter.arg for at, parameter in enumerate(function.args.args) if at in changing}
    first, last = function.body[0], function.body[-1]
    waits = list(_first_touches(function.body, names))
    if any(lines[each.lineno - 1][: each.col_offset].strip() for each in (first, *waits)):
        return kernel  # a statement shares its line
    additions = [(each.lineno - 1, each.col_offset, _WAIT) for each in waits]
    if not any(each in function.body for each in waits):
        additions.append((last.end_lineno or len(lines), last.col_offset, _WAIT))
    for place, indent, text in sorted(additions, reverse=True):
        lines.insert(place, " " * indent + text)
    lines.insert(first.lineno - 1, " " * first.col_offset + _LET_NEXT_START)
    return replace(kernel, source="\n".join([*lines, STARTS_EARLY, ""]))


def _first_touches(body: Sequence[ast.stmt], names: set[str]) -> Iterator[ast.stmt]:
    """The statements to wait before. A branch waits for itself, and what follows it must then wait again."""

    def touches(node: ast.AST) -> bool:
        parts = list(ast.walk(node))
        if any(isinstance(each, ast.Attribute) and each.attr == "make_tensor_descriptor" for each in parts):
            return True  # that writes to scratch memory, which the kernel before may still hold
        return any(isinstance(each, ast.Return) or (isinstance(each, ast.Name) and each.id in names) for each in parts)

    for statement in filter(touches, body):
        if not isinstance(statement, ast.If) or statement.orelse or touches(statement.test):
            yield statement
            return
        yield from _first_touches(statement.body, names)
