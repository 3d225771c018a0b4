"""Prints low-bit codes, and a matmul's operand that is made of them and the scales of their groups, as Triton."""

from __future__ import annotations

import math

import torch

from burnish.compiler.emit.triton_values import Values, is_loaded_as, type_of
from burnish.compiler.ir.index import Atom, Axis, Division, Index
from burnish.compiler.ir.nest import Matmul
from burnish.compiler.ir.node import find, replace_nodes
from burnish.compiler.ir.values import Const, Load, Lookup, Op, Value, narrow, op
from burnish.compiler.lower.unpacking import bits_of, in_mantissa
from burnish.compiler.schedule.tiling import LANES_IN_A_WARP
from burnish.compiler.tiles import Program

HALF = 16  # bits
LEAST_COPY = 4  # bytes that a thread can have fetched ahead, into shared memory
AND_THEN_OR = 0xEA  # as a table of truth


class Codes(Values):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._coarse: dict[Atom, str] = {}  # while a load is printed that has one element for each run

    def _operation(self, node: Op) -> str:
        match node:
            case Op("level", (word, Const(int(bit)), Const(int(bits)))):
                field, mask, base = in_mantissa(word, bit, bits)
                instruction = f"lop3.b32 $0, $1, {mask:#x}, {bits_of(base):#x}, {AND_THEN_OR:#x};"
                return f"{_assembly(instruction, self._value(field), 'tl.float32', 1)} - {base + (1 << bits - 1)}"
        return super()._operation(node)

    def _two_at_a_time(self, value: Value, matmul: Matmul) -> str | None:
        """Integer codes times a scale, made two at a time in the matrix unit's type, with the same one rounding."""
        dtype, mantissa = matmul.operands, round(-math.log2(torch.finfo(matmul.operands).eps))
        match value:
            case Op("mul", (Op("level", (field, Const(int(bit)), Const(int(bits)))), scale)):
                is_exact = bits <= mantissa and _fits(scale, dtype)
            case _:
                return None
        if not is_exact or 8 * dtype.itemsize != HALF or self._shape(field.free) != self._shape(value.free):
            return None
        shift = bit % HALF if bit % HALF + bits <= HALF else 0
        field = op("shift_right", field, bit - shift) if bit > shift else field
        halves = f"{self._value(field)}.to(tl.uint16)"
        if shift:  # what comes down from the other half is masked off
            halves = self._named(_assembly(f"shr.b32 $0, $1, {shift};", halves, "tl.uint16"))
        base = 1 << mantissa  # the float whose last bit is worth one
        mask, filling = (f"{0x10001 * half:#x}" for half in ((1 << bits) - 1, bits_of(base, dtype)))
        raised = _assembly(f"lop3.b32 $0, $1, {mask}, {filling}, {AND_THEN_OR:#x};", halves, type_of(dtype))
        return f"(({self._named(raised)} - {base + (1 << bits - 1)}) * {self._value(scale)}.to({type_of(dtype)}))"

    def _load_runs(self, value: Value, depth: Axis) -> None:
        for load in find([value], Load):
            if (self._frame, load) not in self.names and (run := _run_of(load, depth)):
                self.names[self._frame, load] = self._named(self._by_runs(load, run, depth))

    def _by_runs(self, load: Load, run: Division, depth: Axis) -> str:
        """Given a load for every element, Triton would compute the operand in its layout, and not the matrix unit's.

        Yet it fetches no tile ahead that is too small for all threads to share, so such a one is loaded several times.
        """
        tiling, dim, shape = self.tilings[depth], self._frame.index((depth,)), self._shape(load.free)
        length = min(run.divisor.high, tiling.tile)
        shared = LEAST_COPY * LANES_IN_A_WARP * self.program.schedule.warps // load.buffer.dtype.itemsize
        copies = min(max(shared * length // math.prod(shape), 1), length)
        lanes = f"tl.arange(0, {tiling.tile // length})[{'None, :' if dim else ':, None'}]"
        number = self._named(f"{self._index(tiling.start)} // {run.divisor} + {lanes}")
        self._coarse = {run: number, depth: f"{number} * {run.divisor}"}
        address, mask = self._address(load), self._all([self._mask(load.mask), *self._inside(load.free)])
        self._coarse = {}

        def runs(*parts: int) -> list[int]:
            return [*shape[:dim], tiling.tile // length, *parts, *shape[dim + 1 :]]

        def repeated(text: str, *parts: int) -> str:
            return f"tl.broadcast_to(tl.expand_dims({text}, {dim + len(parts)}), {runs(*parts)})"

        arguments = repeated(address, copies) + (f", mask={repeated(mask, copies)}, other=0" if mask else "")
        loaded = self._named(f"tl.load({arguments}).to({type_of(load.dtype)})")
        return f"tl.reshape({repeated(loaded, copies, length // copies)}, {shape})"

    def _atom(self, atom: Atom) -> str:
        return self._coarse.get(atom) or super()._atom(atom)

    def _axis(self, axis: Axis) -> str:
        return self._coarse.get(axis) or super()._axis(axis)


def _run_of(load: Load, depth: Axis) -> Division | None:
    """The quotient through which alone it varies with the depth, as a group's scale does."""
    for atom in find([load], Division):
        is_even = atom.sign == "//" and (atom.divisor.constant or 0).bit_count() == 1
        is_run = is_even and atom.numerator is Index.of(depth) and not find([load], Lookup)
        if is_run and depth not in replace_nodes(load, {atom: Index.of(0)}).free:
            return atom
    return None


def _fits(value: Value, dtype: torch.dtype) -> bool:
    return narrow(value, dtype) is value or is_loaded_as(value, dtype)


def _assembly(instruction: str, tile: str, result: str, pack: int = 2) -> str:
    """Left to itself, Triton gives each half of a register an instruction of its own, and each constant too."""
    return f'tl.inline_asm_elementwise("{instruction}", "=r,r", [{tile}], {result}, is_pure=True, pack={pack})'
