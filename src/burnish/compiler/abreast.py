"""Kernels that need nothing of each other, in one launch on a GPU. Each takes a range of its programs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from burnish.compiler.ir.index import Coordinate, total
from burnish.compiler.ir.nest import Nest, Store, volume
from burnish.compiler.ir.node import Node
from burnish.compiler.matvec import is_matrix_vector
from burnish.compiler.tiles import Program

ABREAST = "_abreast"  # after the first one's name: the choice between one launch and several
MOST_ABREAST = 4
BRIEF = 1 << 15  # elements, which take less time than a launch


@dataclass(frozen=True, eq=False)
class Abreast(Nest):
    """Its members are alike, and follow one schedule. Their axes have nothing to do with each other."""

    members: tuple[Nest, ...]

    @staticmethod
    def of(members: Sequence[Nest]) -> Abreast:
        stores: tuple[Store, ...] = tuple(store for member in members for store in member.stores)
        return Abreast(stores, tuple(members))

    def rebuilt(self, new: Callable[[Any], Any]) -> Node:
        return Abreast.of(list(map(new, self.members)))

    @property
    def largest(self) -> Nest:
        return max(self.members, key=lambda member: volume(member.axes).typical)


@dataclass(frozen=True)
class Row(Program):
    members: tuple[Program, ...] = ()

    @staticmethod
    def of(nest: Abreast, members: Sequence[Program]) -> Row:
        number = Coordinate("number", total(member.number.extent for member in members))
        tilings = {axis: tiling for member in members for axis, tiling in member.tilings.items()}
        body = tuple(statement for member in members for statement in member.body)
        return Row(nest, members[0].schedule, tilings, number, {}, body, tuple(members))


def runs_abreast(kernels: Sequence[Nest], is_whole: Callable[[Nest], bool]) -> list[list[Nest]]:
    """Each kernel moves up to the first that it can share a launch with, if both are whole: not in stages."""
    runs: list[list[Nest]] = []
    for kernel in kernels:
        passed = list(takewhile(lambda run: all(_commute(kernel, other) for other in run), reversed(runs)))  # noqa: B023
        hosts = (run for run in reversed(passed) if len(run) < MOST_ABREAST and _kind(run[0]) == _kind(kernel))
        if _kind(kernel) and is_whole(kernel) and (host := next((run for run in hosts if is_whole(run[0])), None)):
            host.append(kernel)
        else:
            runs.append([kernel])
    return runs


def _kind(nest: Nest) -> str | None:
    """Those of one kind are served by one schedule."""
    if is_matrix_vector(nest):
        return "products"
    if nest.matmuls or nest.scanned or volume(nest.axes).typical > BRIEF:
        return None
    return "reductions" if nest.reduces else "elementwise"


def _commute(a: Nest, b: Nest) -> bool:
    def is_untouched(nest: Nest, by: Nest) -> bool:
        changed = {*(buffer.name for buffer in by.writes), *by.bases}
        return changed.isdisjoint([*(buffer.name for buffer in nest.reads), *nest.bases])

    return is_untouched(a, b) and is_untouched(b, a)
