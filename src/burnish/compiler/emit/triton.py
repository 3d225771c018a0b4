"""Prints a tile program as Triton."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch

from burnish.compiler.emit.writer import Writer, first_position, grouped, shortest, trip_limits
from burnish.compiler.ir.index import Atom, Axis, Division, Index, Variable
from burnish.compiler.ir.nest import Matmul, Store
from burnish.compiler.ir.node import Node, find, walk
from burnish.compiler.ir.reducers import identity
from burnish.compiler.ir.values import FLOAT, LONG, Const, Load, Lookup, Mask, Op, Position, Value
from burnish.compiler.schedule.tiling import elements
from burnish.compiler.tiles import Assign, Dot, Fold, Loop, Program, Statement, Var, When, operands, statements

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
}
# Triton's own max and min drop NaN.
COMBINERS = {
    "max": "tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "min": "tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "mul": "a * b",
}
HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"


def emit(program: Program, name: str) -> str:
    return _Triton(program).source(name)


def _type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch", "tl")


def _literal(constant: Const) -> str:
    value = constant.value
    if isinstance(value, float):
        return shortest(value) if math.isfinite(value) else f'float("{value}")'
    return str(value)


class _Triton(Writer):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        depths = {matmul.depth for matmul in program.nest.matmuls}
        self._main: Frame = tuple((axis,) for axis in program.tiled(self.tilings.keys() - depths))
        self._frame = self._main
        self._combiners: dict[str, None] = {}
        self._matrices = {s.var: s.matmul for s in statements(program.body) if isinstance(s, Dot)}
        indices = [*find([program.nest], Index), *(t.axis.extent + t.tile for t in self.tilings.values())]
        self._is_wide = any(max(index.high, -index.low) >= 2**31 for index in indices)
        self._passes_left = [load for loop in program.body if isinstance(loop, Loop) for load in _loads(loop)]
        self._reread = {load for load in self._passes_left if self._passes_left.count(load) > 1}

    def source(self, name: str) -> str:
        for size in () if self._is_wide else self.sizes.values():
            self.line(f"{size} = tl.cast({size}, tl.int32)")
        if self.program.blocks:
            self.line(f"program = {self._wide('tl.program_id(0)')}")
        for block, place in self.program.blocks.items():
            self.line(f"{block} = {self._index(place)}")
        for tiling in self.tilings.values():
            if tiling.block and not tiling.is_looped:
                self.line(f"{tiling.start} = {self._index(first_position(tiling))}")
        self._body(self.program.body)
        helpers = [f"\n@triton.jit\ndef {op}_of(a, b):\n    return {COMBINERS[op]}\n" for op in self._combiners]
        parameters = ", ".join([*self.buffers.values(), *self.sizes.values()])
        return "\n".join([HEADER, *helpers, f"\n@triton.jit\ndef {name}({parameters}):", *self.lines, ""])

    def _body(self, body: Iterable[Statement]) -> None:
        for statement in body:
            match statement:
                case Assign():
                    self._assign(statement)
                case Fold():
                    self._fold(statement)
                case Dot():
                    self._dot(statement)
                case Store():
                    self._store(statement)
                case Loop():
                    self._loop(statement)
                case When(condition, inner):
                    found = self._all([self._value(condition), *self._inside(condition.free)])
                    with self.block(f"if tl.max(({found}).to(tl.int32)) > 0:"):
                        self._body(inner)

    def _loop(self, loop: Loop) -> None:
        tiling = self.tilings[loop.axis]
        limits = [self._index(limit) for limit in trip_limits(tiling)]
        trips, trip = limits[0] if len(limits) == 1 else f"tl.minimum({', '.join(limits)})", f"{loop.axis}_trip"
        with self.block(f"for {trip} in range({trips}):"):
            number = self._wide(f"({trips} - 1 - {trip})" if loop.backwards else trip)
            first = f"{self._index(first_position(tiling))} + " if tiling.block else ""
            self.line(f"{tiling.start} = {first}{number} * {tiling.tile}")
            self._body(loop.body)

    def _assign(self, assign: Assign) -> None:
        inside = self._all(self._inside(assign.inside))
        texts = []
        for var, value in zip(assign.vars, assign.values, strict=True):
            if isinstance(value, Const):
                shape = self._shape(var.free, self._sides(self._matrices[var]) if var in self._matrices else None)
                texts.append(f"tl.full({shape}, {_literal(value)}, {_type(var.dtype)})")
            else:
                text = self._spread(value, var.free)
                texts.append(f"tl.where({inside}, {text}, {var.name})" if inside else text)
        self.line(f"{', '.join(var.name for var in assign.vars)} = {', '.join(texts)}")

    def _fold(self, fold: Fold) -> None:
        text = self._spread(fold.value, fold.var.free | fold.axes)
        if inside := self._all(self._inside(fold.inside)):
            text = f"tl.where({inside}, {text}, {self._value(identity(fold.operation, fold.var.dtype))})"
        for axis in reversed(self.program.tiled(fold.axes)):
            dim = self._frame.index((axis,))
            if fold.operation == "add":
                text = f"tl.sum({text}, {dim}, keep_dims=True)"
            else:
                text = f"tl.reduce({text}, {dim}, {self._combiner(fold.operation)}, keep_dims=True)"
        self.line(f"{fold.var.name} = {text}")

    def _dot(self, dot: Dot) -> None:
        matmul, var = dot.matmul, dot.var.name
        (rows, columns), depth = self._sides(matmul), (matmul.depth,)
        precision = ', input_precision="ieee"' if matmul.operands == FLOAT else ""
        apart = len(matmul.products) > 1
        sums = var if dot.accumulate and not apart else None
        pairs = [
            (self._operand(a, (rows, depth), matmul), self._operand(b, (depth, columns), matmul))
            for a, b in matmul.products
        ]
        for a, b in pairs:
            target = f"{var}_step" if dot.accumulate and apart else var
            self.line(f"{target} = tl.dot({a}, {b}{f', {sums}' if sums else ''}{precision})")
            sums = target
        if sums != var:
            self.line(f"{var} += {sums}")

    def _operand(self, value: Value, frame: Frame, matmul: Matmul) -> str:
        key = frame, value, matmul.operands
        if key not in self.names:
            self._frame = frame
            if isinstance(value, Load) and value.buffer.dtype == matmul.operands:
                text = self._load(value)
            else:
                text = self._spread(value, frozenset().union(*frame))
                if inside := self._all(self._inside([matmul.depth])):
                    text = f"tl.where({inside}, {text}, 0.0)"
                text += f".to({_type(matmul.operands)})"
            self.names[key] = self._named(text)
            self._frame = self._main
        return self.names[key]

    def _store(self, store: Store) -> None:
        value, mask = self._value(store.value), self._all(self._inside(store.free))
        arguments = f"{self._address(store)}, {value}{f', mask={mask}' if mask else ''}"
        self.line(f'tl.atomic_add({arguments}, sem="relaxed")' if store.accumulate else f"tl.store({arguments})")

    def _value(self, root: Value) -> str:
        """Prints what has not been printed yet, and gives the name or text of the result."""
        if isinstance(root, Const):
            return f"tl.full([], {_literal(root)}, {_type(root.dtype)})"

        def unknown(node: Node) -> Iterable[Node]:
            return () if (self._frame, node) in self.names else node.children

        for node in walk([root], unknown):
            if (self._frame, node) not in self.names and isinstance(node, Op | Load | Position | Var | Lookup):
                self.names[self._frame, node] = self._named(self._expression(node))
        return self._named(self._mask(root)) if isinstance(root, Mask) else self.names[self._frame, root]

    def _expression(self, node: Op | Load | Position | Var | Lookup) -> str:
        match node:
            case Load():
                return self._load(node) + ("" if node.buffer.dtype == node.dtype else f".to({_type(node.dtype)})")
            case Position():
                return f"tl.cast({self._index(node.index)}, {_type(node.dtype)})"
            case Var() if node in self._matrices and self._sides(self._matrices[node]) != self._frame:
                return f"tl.reshape({node.name}, {self._shape(node.free)})"
            case Var():
                return node.name
            case Lookup():
                return self._lookup(node)
        return self._operation(node)

    def _operation(self, node: Op) -> str:
        if node.name in INFIX:
            plain = sum(isinstance(x, Const) for x in node.args) == 1
            a, b = (_literal(x) if plain and _is_plain(x) else self._value(x) for x in node.args)  # type: ignore[arg-type]
            return f"{a} {INFIX[node.name]} {b}"
        args = [self._value(x) for x in node.args]
        match node.name:
            case "not":
                return f"~{args[0]}"
            case "cast":
                return f"{args[0]}.to({_type(node.dtype)})"
            case "bitcast":
                return f"{args[0]}.to({_type(node.dtype)}, bitcast=True)"
            case "narrow" if node.through:
                return f"{args[0]}.to({_type(node.through)}).to({_type(node.dtype)})"
            case "max" | "min":
                return f"{self._combiner(node.name)}({', '.join(args)})"
        return f"{CALLS[node.name]}({', '.join(args)})"

    def _load(self, load: Load) -> str:
        mask = self._all([self._mask(load.mask), *self._inside(load.free)])
        arguments = [self._address(load)]
        if mask:
            arguments.append(f"mask={mask}, other=0")
        if load in self._reread and load in self._passes_left:
            self._passes_left.remove(load)
            arguments.append(f'eviction_policy="evict_{"last" if load in self._passes_left else "first"}"')
        return f"tl.load({', '.join(arguments)})"

    def _address(self, access: Load | Store) -> str:
        address = f"{self.buffers[access.buffer]} + ({self._index(access.offset)})"
        spans = self.program.tiled(access.offset.free)
        if spans != self.program.tiled(access.free) or (self._frame and not spans):
            address += f" + tl.zeros({self._shape(access.free)}, tl.int32)"
        return address

    def _lookup(self, lookup: Lookup) -> str:
        value, extent = self._value(lookup.value), self._index(lookup.extent)
        valid = self._named(f"({value} >= 0) & ({value} < {extent})")
        used = self._all([self._mask(lookup.mask), *self._inside(lookup.free)])
        self.line(f'tl.device_assert({valid}{f" | ~({used})" if used else ""}, "index out of range")')
        return f"tl.where({valid}, {value}, 0){'' if self._is_wide else '.to(tl.int32)'}"

    def _index(self, index: Index) -> str:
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
            lanes = self._wide(lanes if len(dim) == 1 else f"({lanes})")
            if len(self._frame) > 1:
                lanes += f"[{', '.join(':' if other is dim else 'None' for other in self._frame)}]"
            name = self.fresh(f"{axis}_")
            self.line(f"{name} = {lanes if tiling.is_whole else f'{tiling.start} + {lanes}'}")
            self.names[self._frame, axis] = name
        return self.names[self._frame, axis]

    def _mask(self, mask: Mask) -> str:
        return self._all([f"({self._index(margin)} >= 0)" for margin in mask.margins])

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

    def _sides(self, matmul: Matmul) -> Frame:
        return tuple(self.program.tiled(matmul.rows)), tuple(self.program.tiled(matmul.columns))

    def _combiner(self, operation: str) -> str:
        self._combiners[operation] = None
        return f"{operation}_of"

    def _named(self, text: str) -> str:
        if text.isidentifier():
            return text
        name = self.fresh()
        self.line(f"{name} = {text}")
        return name

    def _wide(self, text: str) -> str:
        return f"tl.cast({text}, {_type(LONG)})" if self._is_wide else text

    @staticmethod
    def _all(conditions: Sequence[str]) -> str:
        return " & ".join(condition for condition in conditions if condition)


def _is_plain(value: Value) -> bool:
    """Whether it may be a bare literal. Triton takes one at either end of float32's range for a float64."""
    if not isinstance(value, Const) or isinstance(value.value, bool):
        return False
    return repr(value.value) in ("0", "0.0") or 1e-37 < abs(value.value) < 1e38


def _loads(loop: Loop) -> list[Load]:
    return find((root for statement in statements([loop]) for root in operands(statement)), Load)
