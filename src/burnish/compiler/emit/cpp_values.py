"""Prints expressions as C++, for one point or for one vector of points along an axis."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from burnish.compiler.emit.rounding import unfused
from burnish.compiler.emit.writer import Writer, grouped, shortest
from burnish.compiler.ir.index import Atom, Axis, Division, Index, Variable
from burnish.compiler.ir.node import Node, walk
from burnish.compiler.ir.values import (
    BOOL,
    EVERYWHERE,
    FLOAT,
    INT,
    LONG,
    Code,
    Const,
    Load,
    Lookup,
    Mask,
    Op,
    Position,
    Value,
)
from burnish.compiler.matvec import matrices_of
from burnish.compiler.schedule.cpu import widest_step
from burnish.compiler.tiles import Program, Var
from burnish.core.device import Device

TYPES = {
    **{FLOAT: "float", torch.bfloat16: "bf16", torch.float16: "f16", BOOL: "bool", LONG: "int64_t", INT: "int32_t"},
    **{torch.int16: "int16_t", torch.int8: "int8_t", torch.uint8: "uint8_t"},
}
INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "/", "and": "&", "or": "|", "xor": "^"}
INFIX["fast_quotient"] = "/"
CALLS = {
    **{name: name for name in ["lt", "le", "eq", "ne", "trunc_div", "trunc_mod", "shift_left", "shift_right"]},
    **{name: f"{name}_" for name in ["abs", "sqrt", "rsqrt", "floor", "ceil", "trunc", "round", "pow", "fmod"]},
    **{name: f"{name}_" for name in ["exp", "fade", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"]},
    **{"max": "maximum", "min": "minimum", "not": "logical_not", "where": "select", "fast_exp": "exp_"},
}
MOST_PICKED = 64  # entries of a table that is held in registers


@dataclass(frozen=True)
class Place:
    """An element of a buffer, or of an array on the stack."""

    pointer: str
    offset: Index


def literal(constant: Const) -> str:
    value = constant.value
    if constant.dtype == FLOAT:
        special = {"inf": "INFINITE", "-inf": "-INFINITE", "nan": "NOT_A_NUMBER"}
        return f"{shortest(value)}f" if math.isfinite(value) else special[str(value)]
    if constant.dtype == BOOL:
        return str(value).lower()
    # The most negative integer has no literal.
    return f"{TYPES[constant.dtype]}({f'{value + 1} - 1' if value == -(2**63) else value})"


def _unmasked(code: Code) -> Value:
    """`pick` looks only at the low bits anyway."""
    match code.value:
        case Op("and", (field, Const(mask))) if mask == code.extent.high - 1:
            return field
    return code.value


class Values(Writer):
    """Inside a vector loop, a value that varies along the loop's axis is a vector, and any other is a scalar."""

    def __init__(self, program: Program, device: Device) -> None:
        super().__init__(program)
        self._lanes_in_vector = device.lanes
        self.arrays: dict[Var, Place] = {}
        self._streams = {matrix for reduce in program.nest.reduces for matrix in matrices_of(reduce)}  # read once
        self.along: Axis | None = None
        self.has_tail = False  # whether only the first `count` lanes are real

    def value(self, root: Value | Lookup, as_vector: bool = False) -> str:
        def unknown(node: Node) -> Iterable[Node]:
            return () if node in self.names else node.children

        for node in walk([root], unknown):
            if node not in self.names and isinstance(node, Op | Load | Position | Var | Lookup):
                self.names[node] = self._named(node, self._expression(node))
        if isinstance(root, Const | Mask):
            text = literal(root) if isinstance(root, Const) else self._mask(root)
        else:
            text = self.names[root]
        return f"splat({text})" if as_vector and not self._varies(root) else text

    def read(self, place: Place, mask: Mask = EVERYWHERE) -> str:
        if not self._varies(place.offset) and not self._varies(mask):
            text = f"get({self.address(place)})"
            return f"{self._mask(mask)} ? {text} : 0" if mask.margins else text
        if 1 < (stride := self.stride(place)) <= widest_step(self._lanes_in_vector):
            if mask.margins:
                return f"load_every_where<{stride}>({self.address(place)}, {self.active(mask)})"
            return f"load_every_of<{stride}>({self.address(place)}, {'count' if self.has_tail else 'LANES'})"
        if stride != 1:
            return f"gather({place.pointer}, {self._lanes(place.offset, LONG)}, {self.active(mask)})"
        if mask.margins:
            return f"load_where({self.address(place)}, {self.active(mask)})"
        return f"load({self.address(place)}{', count' * self.has_tail})"

    def write(self, place: Place, text: str, mask: Mask = EVERYWHERE) -> None:
        if self.along is None:
            self.line(f"{self.provided(mask)}put({self.address(place)}, {text});")
        elif self.stride(place) == 1 and self._varies(mask):
            self.line(f"store_where({self.address(place)}, {text}, {self.active(mask)});")
        elif self.stride(place) == 1:
            self.line(f"{self.provided(mask)}store({self.address(place)}, {text}{', count' * self.has_tail});")
        else:
            self.line(f"scatter({place.pointer}, {self._lanes(place.offset, LONG)}, {text}, {self.active(mask)});")

    def stride(self, place: Place) -> int:
        """From lane to lane, or 0 if that is no constant."""
        stride = self.along and place.offset.stride(self.along)
        return (stride and stride.constant) or 0

    def provided(self, mask: Mask) -> str:
        """What goes before a statement that runs only where the mask is true, which it is in all lanes or none."""
        return f"if {self._mask(mask)} " if mask.margins else ""

    def address(self, place: Place) -> str:
        return f"{place.pointer} + {grouped(self.index(place.offset))}" if place.offset.terms else place.pointer

    def active(self, mask: Mask = EVERYWHERE) -> str:
        """The lanes that are real, and where the mask is true."""
        conditions = ["first(count)"] * self.has_tail + [self.value(mask, as_vector=True)] * bool(mask.margins)
        return " & ".join(conditions) or "splat(true)"

    def index(self, index: Index, lane: str = "") -> str:
        def name(atom: Atom) -> str:
            match atom:
                case Variable():
                    return self.sizes[atom]
                case Division(sign, numerator, divisor):
                    parts = grouped(self.index(numerator, lane)), grouped(self.index(divisor))
                    return f"({parts[0]} {sign[0]} {parts[1]})"
                case Lookup():
                    return self.value(atom) + (f"[{lane}]" if self._varies(atom) else "")
            return f"({atom} + {lane})" if lane and atom is self.along else str(atom)

        return index.text(name)

    def _expression(self, node: Op | Load | Position | Var | Lookup) -> str:
        match node:
            case Load() if (code := self._picked(node)) is not None:
                table = self.address(Place(self.buffers[node.buffer], node.offset - code))
                return f"pick<{code.extent}>({table}, {self.value(_unmasked(code))})"
            case Code():
                return self.value(node.value)
            case Load():
                place = Place(self.buffers[node.buffer], node.offset)
                if node in self._streams and self.stride(place) == 1:
                    self.line(f"fetch_ahead({self.address(place)});")
                return self.read(place, node.mask)
            case Var():
                return self.read(self.arrays[node])
            case Position():
                return self._lanes(node.index, node.dtype) if self._varies(node) else self.index(node.index)
            case Lookup():
                used = self.active(node.mask) if self._varies(node) else self._mask(node.mask)
                return (
                    f"checked({self.value(node.value, self._varies(node))}, {self.index(node.extent)}, {used}, failed)"
                )
        return self._operation(node)

    def _picked(self, load: Load) -> Code | None:
        """The code by which each lane takes an entry of one small table."""
        codes = (atom for atom in load.offset.children if isinstance(atom, Code) and atom.extent.high <= MOST_PICKED)
        is_plain = self._varies(load) and not load.mask.margins
        return next((code for code in codes if is_plain and not self._varies(load.offset - code)), None)

    def _operation(self, node: Op) -> str:
        if (apart := unfused(node, self.shared)) is not node:
            return self.value(apart)
        args, result = [self.value(x, self._varies(node)) for x in node.args], TYPES[node.dtype]
        match node.name:
            case name if name in INFIX:
                return f" {INFIX[name]} ".join(args)
            case "rounded_mul":
                return f"target::rounded({args[0]} * {args[1]})"
            case "cast":
                return f"{'from_bool' if node.args[0].dtype == BOOL else 'to'}<{result}>({args[0]})"
            case "bitcast":
                return f"bit_cast<{self._type(node)}>({args[0]})"
            case "narrow" if node.through:
                return f"narrow<{TYPES[node.through]}>({args[0]})"
        return f"{CALLS[node.name]}({', '.join(args)})"

    def _mask(self, mask: Mask) -> str:
        if not self._varies(mask):
            return f"({' && '.join(f'{self.index(margin)} >= 0' for margin in mask.margins) or 'true'})"
        dtype = INT if all(max(m.high, -m.low) < 2**30 for m in mask.margins) else LONG
        return f"({' & '.join(f'le(vec<{TYPES[dtype]}>{{}}, {self._lanes(m, dtype)})' for m in mask.margins)})"

    def _lanes(self, index: Index, dtype: torch.dtype) -> str:
        assert self.along
        kind, stride = TYPES[dtype], index.stride(self.along)
        if stride is None or (self._varies(index) and not stride.terms):
            return f"generate([&](int l) {{ return {kind}({self.index(index, 'l')}); }})"
        return f"ramp<{kind}>({self.index(index)}, {self.index(stride)})"

    def _named(self, node: Value | Lookup, text: str) -> str:
        name = self.fresh()
        self.line(f"{self._type(node)} {name} = {text};")
        return name

    def _type(self, node: Value | Lookup) -> str:
        dtype = INT if isinstance(node, Code) else LONG if isinstance(node, Lookup) else node.dtype
        return TYPES[dtype] if not self._varies(node) else "mask" if dtype == BOOL else f"vec<{TYPES[dtype]}>"

    def _varies(self, node: Node) -> bool:
        return self.along in node.free
