"""Prints a relay as Triton: a function for each leg, and a kernel that calls them."""

from __future__ import annotations

from burnish.compiler.emit.triton import Triton
from burnish.compiler.ir.values import Load
from burnish.compiler.relay import Relay
from burnish.compiler.tiles import Program

KERNEL = """\
if program < {programs}:
    reduce_share(program, {0})
    tl.debug_barrier()
    row = program // {shares}
    if tl.atomic_add({counts} + row, 1, sem="acq_rel") == {shares} - 1:
        combine_row(row, {1})
        tl.debug_barrier()
        tl.atomic_add({counts} + row, 1, sem="release")
earlier = program - {behind}
if earlier >= 0:
    while tl.atomic_add({counts} + earlier // {shares}, 0, sem="acquire") <= {shares}:
        pass
    finish_share(earlier, {2})"""


def emit(relay: Relay, name: str) -> str:
    return _Relay(relay).source(name)


class _Relay(Triton):
    program: Relay

    def _program(self) -> None:
        relay, arguments = self.program, []
        first, _, last = relay.legs
        twice = [load for load in first.nest.loads if load in last.nest.loads and load.free >= first.nest.parallel]
        for leg, name in zip(relay.legs, ("reduce_share", "combine_row", "finish_share"), strict=True):
            writer = _Leg(leg, twice, is_last=leg is last)
            self._functions.append(writer.function(name))
            self._combiners |= writer._combiners
            arguments.append(", ".join(self.buffers[buffer] for buffer in writer.buffers))
        numbers = {"programs": first.number.extent, "behind": relay.number.extent - first.number.extent}
        text = KERNEL.format(*arguments, **numbers, shares=relay.shares, counts=self.buffers[relay.counts])
        for line in text.splitlines():
            self.line(line)


class _Leg(Triton):
    def __init__(self, program: Program, twice: list[Load], is_last: bool) -> None:
        super().__init__(program)
        self._reread, self._passes_left = set(twice), twice * (1 if is_last else 2)
        self._is_streaming = is_last

    def function(self, name: str) -> str:
        self._program()
        return "\n".join([f"\n@triton.jit\ndef {name}(program, {', '.join(self.buffers.values())}):", *self.lines, ""])
