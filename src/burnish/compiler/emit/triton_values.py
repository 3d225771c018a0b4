"""Prints expressions as Triton. Each is a tile, with a dimension for every entry of the current frame."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from burnish.compiler.axes import step
from burnish.compiler.emit.rounding import unfused
from burnish.compiler.emit.writer import Writer, grouped, shortest
from burnish.compiler.ir.index import Atom, Axis, Division, Index, Variable
from burnish.compiler.ir.nest import Store
from burnish.compiler.ir.node import Node, find, walk
from burnish.compiler.ir.values import Code, Const, Load, Lookup, Mask, Op, Position, Value
from burnish.compiler.lower.narrowing import ROUNDINGS
from burnish.compiler.matvec import streams_codes
from burnish.compiler.schedule.tiling import LANES_IN_A_WARP, elements
from burnish.compiler.tiles import Loop, Program, Var, operands, statements
from burnish.core.rounding import AS_A_PAIR

# The dimensions that every tile in an expression has. Each is one axis, or several flattened for a matmul.
Frame = tuple[tuple[Axis, ...], ...]

INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "quotient": "/", "trunc_div": "//", "trunc_mod": "%"},
    **{"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "and": "&", "or": "|", "xor": "^"},
    **{"shift_left": "<<", "shift_right": ">>"},
}
CALLS = {
    **{name: f"libdevice.{name}" for name in ["exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "pow"]},
    **{name: f"libdevice.{name}" for name in ["fmod", "trunc", "rsqrt"]},
    **{name: f"tl.{name}" for name in ["abs", "floor", "ceil", "where"]},
    **{"round": "libdevice.rint", "sqrt": "tl.sqrt_rn", "div": "tl.div_rn"},
    **{"fast_exp": "libdevice.fast_expf", "fade": "libdevice.fast_expf", "fast_quotient": "libdevice.fast_dividef"},
}
# What a kernel may call, with its parameters and its result. Triton's own max and min drop NaN.
HELPERS = {
    "max_of": ("a, b", "tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)"),
    "min_of": ("a, b", "tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)"),
    "mul_of": ("a, b", "a * b"),
    "or_of": ("a, b", "a | b"),
    "nearest_bfloat16": ("x", AS_A_PAIR),
}


def type_of(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch", "tl")


def literal(constant: Const) -> str:
    value = constant.value
    if isinstance(value, float):
        return shortest(value) if math.isfinite(value) else f'float("{value}")'
    return str(value)


def is_wide(index: Index) -> bool:
    """Whether it needs 64 bits, which are several times as dear as 32."""
    return max(index.high, -index.low) >= 2**31


class Values(Writer):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._main: Frame = tuple((axis,) for axis in _in_memory_order(program))
        self._frame = self._main
        self._helpers: dict[str, None] = {}
        self._own_frames: dict[Var, Frame] = {}  # of the tiles that are not held in the main one
        self._fetched: dict[Load, str] = {}  # at the start, and still in the type that they are stored as
        self._passes_left = [load for loop in program.body if isinstance(loop, Loop) for load in _loads(loop)]
        self._reread = {load for load in self._passes_left if self._passes_left.count(load) > 1}

    def _value(self, root: Value) -> str:
        """Prints what has not been printed yet, and gives the name or text of the result."""
        if isinstance(root, Const):
            if repr(root.value) == "-0.0":  # Triton drops the sign of that literal
                return "tl.full([], 0x80000000, tl.uint32).to(tl.float32, bitcast=True)"
            return f"tl.full([], {literal(root)}, {type_of(root.dtype)})"

        def unknown(node: Node) -> Iterable[Node]:
            return () if (self._frame, node) in self.names else node.children

        for node in walk([root], unknown):
            if (self._frame, node) not in self.names and isinstance(node, Op | Load | Position | Var | Lookup):
                self.names[self._frame, node] = self._named(self._expression(node))
        return self._named(self._mask(root)) if isinstance(root, Mask) else self.names[self._frame, root]

    def _expression(self, node: Op | Load | Position | Var | Lookup) -> str:
        match node:
            case Load():
                text = self._fetched.get(node) or self._load(node)
                return text + ("" if node.buffer.dtype == node.dtype else f".to({type_of(node.dtype)})")
            case Position():
                return f"tl.cast({self._index(node.index)}, {type_of(node.dtype)})"
            case Var():
                return self._reframed(node)
            case Lookup():
                return self._lookup(node)
        return self._operation(node)

    @contextmanager
    def _framed(self, frame: Frame) -> Iterator[None]:
        outside, self._frame = self._frame, frame
        yield
        self._frame = outside

    def _reframed(self, var: Var) -> str:
        """A tile in this frame, whichever it is held in."""
        text, frame = var.name, self._own_frames.get(var, self._main)
        spanned_dims = ([dim if var.free.intersection(dim) else () for dim in dims] for dims in (frame, self._frame))
        if operator.eq(*spanned_dims):
            return text
        wanted = [axis for dim in self._frame for axis in dim]
        own = [axis for dim in frame for axis in dim if axis in wanted]
        is_plain = frame == tuple((axis,) for axis in own) and len(own) == len(wanted)
        own += [axis for axis in wanted if axis not in own]
        if not is_plain:
            text = f"tl.reshape({text}, {self._shape(var.free, tuple((axis,) for axis in own))})"
        if own != wanted:
            text = f"tl.permute({text}, {[own.index(axis) for axis in wanted]})"
        if any(len(dim) != 1 for dim in self._frame):
            spanned = frozenset(axis for dim in self._frame if var.free.intersection(dim) for axis in dim)
            if not spanned <= var.free:
                text = f"tl.broadcast_to({text}, {self._shape(spanned, tuple((axis,) for axis in wanted))})"
            text = f"tl.reshape({text}, {self._shape(var.free)})"
        return text

    def _operation(self, node: Op) -> str:
        if (apart := unfused(node, self.shared)) is not node:
            return self._value(apart)
        if node.name in ROUNDINGS:
            return self._value(ROUNDINGS[node.name](node.args[0]))
        if node.name in INFIX:
            plain = sum(isinstance(x, Const) for x in node.args) == 1
            a, b = (literal(x) if plain and _is_plain(x) else self._value(x) for x in node.args)  # type: ignore[arg-type]
            return f"{a} {INFIX[node.name]} {b}"
        match node.name, node.args:
            case "fade", (Op("mul", (x, Const(scale))),):
                return f"tl.exp2({self._value(x)} * {shortest(scale * math.log2(math.e))})"
        args = [self._value(x) for x in node.args]
        match node.name:
            case "rounded_mul":  # LLVM would drop a plain `+ 0.0` after a square
                return f"tl.fma({args[0]}, {args[1]}, 0.0)"
            case "not":
                return f"~{args[0]}"
            case "cast":
                return f"{args[0]}.to({type_of(node.dtype)})"
            case "bitcast":
                return f"{args[0]}.to({type_of(node.dtype)}, bitcast=True)"
            case "narrow" if node.through:
                if is_loaded_as(node.args[0], node.through):
                    return args[0]
                if node.through == torch.bfloat16 and self.program.tiled(node.free):
                    return f"{self._helper('nearest_bfloat16')}({args[0]})"
                return f"{args[0]}.to({type_of(node.through)}).to({type_of(node.dtype)})"
            case "max" | "min":
                return f"{self._combiner(node.name)}({', '.join(args)})"
        return f"{CALLS[node.name]}({', '.join(args)})"

    def _before_rounding(self, value: Value, dtype: torch.dtype) -> Value:
        """For a value that is about to be converted to that type in any case, unless it is at hand as it is."""
        is_at_hand = (self._frame, value) in self.names
        return value.args[0] if isinstance(value, Op) and value.through == dtype and not is_at_hand else value

    def _load(self, load: Load) -> str:
        if known := self.names.get(load.buffer):
            return f"tl.full({self._shape(load.free)}, {known}, {type_of(load.buffer.dtype)})"
        mask = self._all([self._mask(load.mask), *self._inside(load.free)])
        arguments = [self._address(load)]
        if self._is_repeated_down(load):
            arguments[0] += f" + tl.zeros({self._shape(frozenset(self.program.nest.axes))}, tl.int32)"
        if mask:
            arguments.append(f"mask={mask}, other=0")
        if load in self._reread and load in self._passes_left:
            self._passes_left.remove(load)
            arguments.append(f'eviction_policy="evict_{"last" if load in self._passes_left else "first"}"')
        return f"tl.load({', '.join(arguments)})"

    def _is_repeated_down(self, load: Load) -> bool:
        """Whether each row of an elementwise tile had best load it anew, from the cache.

        Triton deals out a tile with an element for each thread in its own way, and would pass it through shared memory.
        """
        nest = self.program.nest
        whole, own = self._shape(frozenset(nest.axes)), self._shape(load.free)
        if nest.reduces or nest.scanned or own == whole or any(self._shape(x.free) != whole for x in nest.stores):
            return False
        is_along = own[-1] > 1 and step(load.offset, self._frame[-1][-1]) == 1
        return is_along and math.prod(own) >= self.program.schedule.warps * LANES_IN_A_WARP

    def _address(self, access: Load | Store) -> str:
        """What is the same for a whole tile is added first, and then one dimension's share at a time."""
        shares: dict[tuple[int, ...], Index] = {}
        # Added last, a constant becomes part of the instruction, and the taps of a window share one address.
        constant = (
            sum(factor for atoms, factor in access.offset.terms if not atoms) if self.program.schedule.unroll else 0
        )
        for atoms, factor in (access.offset - constant).terms:
            term = Index(((atoms, factor),))
            dims = tuple(number for number, dim in enumerate(self._frame) if term.free.intersection(dim))
            shares[dims] = Index((*shares[dims].terms, *term.terms)) if dims in shares else term
        parts = (grouped(self._index(shares[dims])) for dims in sorted(shares, key=lambda dims: (len(dims), dims)))
        address = " + ".join([self.buffers[access.buffer], *parts, *[str(constant)] * bool(constant)])
        spans = self.program.tiled(access.offset.free)
        if spans != self.program.tiled(access.free) or (self._frame and not spans):
            address += f" + tl.zeros({self._shape(access.free)}, tl.int32)"
        return address

    def _lookup(self, lookup: Lookup) -> str:
        value, extent = self._value(lookup.value), self._index(lookup.extent)
        if self.program.tiled(lookup.value.free) != self.program.tiled(lookup.free):  # its mask spans more
            value = self._named(self._spread(lookup.value, lookup.free))
        if isinstance(lookup, Code):
            return value
        valid = self._named(f"({value} >= 0) & ({value} < {extent})")
        used = self._all([self._mask(lookup.mask), *self._inside(lookup.free)])
        self.line(f'tl.device_assert({valid}{f" | ~({used})" if used else ""}, "index out of range")')
        return f"tl.where({valid}, {value}, 0){'' if is_wide(lookup.extent) else '.to(tl.int32)'}"

    def _index(self, index: Index) -> str:
        if is_wide(index):
            return index.text(lambda atom: f"tl.cast({self._atom(atom)}, tl.int64)")
        return index.text(self._atom)

    def _atom(self, atom: Atom) -> str:
        match atom:
            case Axis():
                return self._axis(atom)
            case Variable():
                return self.sizes[atom]
            case Division():
                return f"({grouped(self._index(atom.numerator))} {atom.sign} {grouped(self._index(atom.divisor))})"
            case Lookup():
                return self._value(atom)  # type: ignore[arg-type]
        return str(atom)

    def _axis(self, axis: Axis) -> str:
        tiling = self.tilings[axis]
        if tiling.tile == 1:
            return self._index(tiling.start) if not tiling.is_whole else "tl.full([], 0, tl.int32)"
        if (self._frame, axis) not in self.names:
            (dim,) = (dim for dim in self._frame if axis in dim)
            lanes = f"tl.arange(0, {elements(self.tilings, dim)})"
            if axis is not dim[-1]:
                lanes += f" // {elements(self.tilings, dim[dim.index(axis) + 1 :])}"
            if axis is not dim[0]:
                lanes += f" % {tiling.tile}"
            lanes = lanes if len(dim) == 1 else f"({lanes})"
            if len(self._frame) > 1:
                lanes += f"[{', '.join(':' if other is dim else 'None' for other in self._frame)}]"
            name = self.fresh(f"{axis}_")
            start = self._index(tiling.start)
            start = f"tl.cast({start}, tl.int64)" if is_wide(axis.extent + tiling.tile) else start
            self.line(f"{name} = {lanes if tiling.is_whole else f'{start} + {lanes}'}")
            self.names[self._frame, axis] = name
        return self.names[self._frame, axis]

    def _mask(self, mask: Mask) -> str:
        return self._all(list(map(self._margin, mask.margins)))

    def _margin(self, margin: Index) -> str:
        """Triton loads vectors under a bound that lies between two of them, but only if the index rises towards it."""
        ends = (axis for axis in margin.free if (margin + axis + 1).exactly_over(4) is not None)
        is_end = any(margin.stride(axis) is Index.of(-1) and self.tilings[axis].tile > 1 for axis in ends)
        return f"({self._index(-margin - 1)} < 0)" if is_end else f"({self._index(margin)} >= 0)"

    def _inside(self, axes: Iterable[Axis]) -> list[str]:
        ragged = [axis for axis in self.program.tiled(axes) if self.tilings[axis].is_ragged]
        return [f"({self._axis(axis)} < {self._index(axis.extent)})" for axis in ragged]

    def _spread(self, value: Value, axes: frozenset[Axis]) -> str:
        """The value as a tile that spans all of `axes`."""
        text, spans = self._value(value), self.program.tiled(value.free)
        if spans == self.program.tiled(axes) and (spans or not self._frame):
            return text
        return f"tl.broadcast_to({text}, {self._shape(axes)})"

    def _shape(self, axes: frozenset[Axis], frame: Frame | None = None) -> list[int]:
        return [elements(self.tilings, dim) if axes & set(dim) else 1 for dim in frame or self._frame]

    def _combiner(self, operation: str) -> str:
        return self._helper(f"{operation}_of")

    def _helper(self, name: str) -> str:
        self._helpers[name] = None
        return name

    def _definitions(self) -> list[str]:
        """Of the helpers that were called."""
        return ["\n@triton.jit\ndef {}({}):\n    return {}\n".format(name, *HELPERS[name]) for name in self._helpers]

    def _named(self, text: str) -> str:
        if text.isidentifier():
            return text
        name = self.fresh()
        self.line(f"{name} = {text}")
        return name

    @staticmethod
    def _all(conditions: Sequence[str]) -> str:
        return " & ".join(condition for condition in conditions if condition)


def _in_memory_order(program: Program) -> list[Axis]:
    """The axes of the main frame. Where Triton sees no contiguous one, it lays its threads along the first."""
    nest = program.nest
    if streams_codes(nest):
        # Threads then lie along the groups for the words as for the vector, or each unpacked tile would be transposed.
        axes = program.tiled(nest.axes)
        return [*sorted(axes[:-1], key=lambda axis: axis not in nest.reduced), *axes[-1:]]
    if not nest.matmuls:
        return program.tiled(nest.axes)
    axes = program.tiled(nest.matmuls[0].reduce.free)
    largest = next(access for access in nest.accesses if access in set(nest.epilogue))
    return sorted(axes, key=lambda axis: step(largest.offset, axis) or math.inf)


def is_loaded_as(value: Value, dtype: torch.dtype) -> bool:
    return isinstance(value, Load) and value.buffer.dtype == dtype


def _is_plain(value: Value) -> bool:
    """Whether it may be a bare literal. Triton takes one at either end of float32's range for a float64."""
    if not isinstance(value, Const) or isinstance(value.value, bool):
        return False
    return repr(value.value) in ("0", "0.0") or 1e-37 < abs(value.value) < 1e38


def _loads(loop: Loop) -> list[Load]:
    return find((root for statement in statements([loop]) for root in operands(statement)), Load)
