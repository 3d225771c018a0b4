"""Prints a meeting as Triton: a function for each of its parts, and a kernel that calls them."""

from __future__ import annotations

from collections.abc import Iterable

from burnish.compiler.emit.triton import Triton
from burnish.compiler.ir.nest import Store
from burnish.compiler.ir.node import Node, walk
from burnish.compiler.ir.values import Load, Op, Value
from burnish.compiler.meeting import Meeting
from burnish.compiler.tiles import Program

PATIENCE = 256  # looks at the count, each a trip to the cache: many times the usual wait

# The program's own share comes last in the rare branch, so that it needs no registers for a second one.
KERNEL = """\
row = program // {shares}
{held}reduce_share(program, {before})
tl.debug_barrier()
arrived = tl.atomic_add({arrivals} + row, 1, sem="acq_rel") + 1
looks = 0
while (arrived < {shares}) & (looks < {patience}):
    arrived = tl.atomic_add({arrivals} + row, 0, sem="acquire")
    looks += 1
if arrived < {shares}:
    for other in tl.range({shares}, num_stages=1):
        {held}reduce_share(row * {shares} + (program + 1 + other) % {shares}, {before})
    tl.debug_barrier()
    tl.atomic_add({arrivals} + row, {shares}, sem="release")
{totals} = combine_row(row, {combine})
finish_share(program, {after})"""


def emit(meeting: Meeting, name: str) -> str:
    return _Meeting(meeting).source(name)


class _Meeting(Triton):
    program: Meeting

    def _program(self) -> None:
        meeting = self.program
        held = {value: f"held{number}" for number, value in enumerate(_held(meeting))}
        given: dict[Value, str] = held | {var: var.name for var in meeting.totals}
        text = KERNEL.format(
            before=self._function("reduce_share", meeting.before, {}, held),
            combine=self._function("combine_row", meeting.combine, {}, ()),
            after=self._function("finish_share", meeting.after, given, ()),
            held=f"{', '.join(held.values())} = " if held else "",
            totals=", ".join(map(str, meeting.totals)),
            arrivals=self.buffers[meeting.arrivals],
            shares=meeting.number.extent // meeting.arrivals.elements,
            patience=PATIENCE,
        )
        for line in text.splitlines():
            self.line(line)

    def _function(self, name: str, program: Program, given: dict[Value, str], results: Iterable[Value]) -> str:
        """Prints one, and gives its arguments."""
        part = _Part(program)
        part.buffers = {buffer: self.buffers[buffer] for buffer in part.buffers if buffer in self.buffers}
        part.names.update({(part._frame, value): text for value, text in given.items()})
        part._program()
        if returned := [*map(part._value, results), *part.results]:
            part.line(f"return {', '.join(returned)}")
        arguments = ", ".join([*part.buffers.values(), *given.values()])
        self._functions.append("\n".join([f"\n@triton.jit\ndef {name}(program, {arguments}):", *part.lines, ""]))
        self._helpers |= part._helpers
        return arguments


class _Part(Triton):
    """Returns what it would store to a buffer that the launch does not have."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.results: list[str] = []

    def _store(self, store: Store) -> None:
        if store.buffer in self.buffers:
            super()._store(store)
        else:
            self.results.append(self._value(store.value))


def _held(meeting: Meeting) -> list[Value]:
    """The last values along the row that both passes compute."""
    tiled = set(meeting.tiled(meeting.tilings))
    first = {node for node in walk([meeting.before.nest]) if isinstance(node, Op | Load) and node.free & tiled}

    def below(node: Node) -> Iterable[Node]:
        return () if node in first else node.children

    return [node for node in walk([meeting.after.nest], below) if isinstance(node, Value) and node in first]
