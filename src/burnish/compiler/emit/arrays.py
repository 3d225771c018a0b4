"""Chooses which values a CPU keeps as arrays. Triton holds every tile; C++ computes a value anew in each loop."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from burnish.compiler.ir.nest import Store
from burnish.compiler.ir.node import Node, replace_nodes, walk
from burnish.compiler.ir.values import Op, Value
from burnish.compiler.tiles import Assign, Dot, Fold, Loop, Program, Running, Statement, Var, When, operands

CHEAP = {"add", "sub", "mul", "abs", "max", "min", "where", "cast", "lt", "le", "eq", "ne", "and", "or", "not"}
MOST_CHEAP_OPERATIONS = 2  # that are done again sooner than stored and loaded


def with_arrays(program: Program) -> Program:
    return replace(program, body=_block(program, program.body, count()))


def _block(program: Program, body: Sequence[Statement], numbers: Iterator[int]) -> tuple[Statement, ...]:
    result: list[Statement] = []
    arrays: dict[Node, Node] = {}
    for position, statement in enumerate(body):
        if isinstance(statement, Loop | When):
            result.append(replace(statement, body=_block(program, statement.body, numbers)))
            continue
        later = Counter(node for other in body[position + 1 :] for node in walk(_roots(other)))
        for value in _worth_keeping(program, statement, later, arrays):
            var = Var(f"kept{next(numbers)}", value.dtype, value.free)
            result.append(Assign((var,), (replace_nodes(value, arrays),)))
            arrays[value] = var
        result.append(_using(statement, arrays))
    return tuple(result)


def _worth_keeping(program: Program, statement: Statement, later: Counter[Node], arrays: dict[Node, Node]) -> list[Op]:
    """Costly values that a later statement needs too, or that are broadcast, innermost first."""

    def below(node: Node) -> tuple[Node, ...]:
        return () if node in arrays else node.children

    def is_costly(value: Op) -> bool:
        names = [node.name for node in walk([value], below) if isinstance(node, Op) and node not in arrays]
        return len(names) > MOST_CHEAP_OPERATIONS or not CHEAP.issuperset(names)

    nodes = list(walk(_roots(statement), below))
    wanted: set[Node] = {root for root in _roots(statement) if later[root]}
    for user in nodes:
        for node in below(user):
            is_broadcast = len(program.tiled(node.free)) < len(program.tiled(user.free))
            if is_broadcast or later[node] > later[user]:
                wanted.add(node)
    return [node for node in nodes if node in wanted and isinstance(node, Op) and is_costly(node)]


def _roots(statement: Statement) -> tuple[Node, ...]:
    return () if isinstance(statement, Dot | When) else operands(statement)


def _using(statement: Assign | Fold | Running | Dot | Store, arrays: dict[Node, Node]) -> Statement:
    def changed(value: Value) -> Value:
        return replace_nodes(value, arrays)

    match statement:
        case Assign():
            return replace(statement, values=tuple(map(changed, statement.values)))
        case Fold():
            return replace(statement, value=changed(statement.value))
        case Store():
            return replace_nodes(statement, arrays)
    return statement
