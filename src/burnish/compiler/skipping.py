"""Leaves out the tiles of a matmul that its epilogue discards, such as those below the diagonal of a triangle."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from burnish.compiler.ir.nest import Nest
from burnish.compiler.ir.node import Node, find, walk
from burnish.compiler.ir.values import Load, Op, Reduce, Value
from burnish.compiler.tiles import Loop, Program, Statement, When


def without_discarded_tiles(program: Program) -> Program:
    """Their sums stay zero, and are not checked."""
    nest = program.nest
    wanted = _wanted(nest) if nest.matmuls and not nest.prologue else None
    if wanted is None or any(program.tilings[axis].is_looped for axis in nest.matmuls[0].reduce.free):
        return program

    def guarded(statement: Statement) -> Statement:
        if isinstance(statement, When):
            return replace(statement, condition=statement.condition & wanted)
        is_product = isinstance(statement, Loop) and statement.axis in nest.matmuls[0].reduce.axes
        return When(wanted, (statement,), is_rare=False) if is_product else statement

    return replace(program, body=tuple(map(guarded, program.body)))


def _wanted(nest: Nest) -> Value | None:
    """A test of row and column alone, such that no result depends on an element of the matmul that fails it."""
    matmul = nest.matmuls[0]
    for choice in (node for node in nest.epilogue if isinstance(node, Op) and node.name == "where"):
        test = choice.args[0]
        if test.free & matmul.rows and test.free & matmul.columns and not find([test], Load):
            for wanted, otherwise in ((test, choice.args[2]), (~test, choice.args[1])):
                if not _reaches_a_product(nest, choice, otherwise):
                    return wanted
    return None


def _reaches_a_product(nest: Nest, choice: Op, branch: Value) -> bool:
    """If the choice took this branch. A reduction on the way would bring in other elements than the choice's own."""

    def children(node: Node) -> Iterable[Node]:
        return (branch,) if node is choice else node.children

    products = {matmul.reduce for matmul in nest.matmuls}
    return not products.isdisjoint(walk([nest], children)) or not products.issuperset(find([choice], Reduce))
