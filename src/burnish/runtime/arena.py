"""One block of memory for the intermediates of a call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch

from burnish.core import source
from burnish.core.plan import Call, Launch, Plan, Size, Spec
from burnish.core.sizes import spec_at, typical
from burnish.runtime import internals
from burnish.runtime.memory import span
from burnish.runtime.operators import aliased, borrows, sources

_BUFFER_ALIGNMENT = 256

_Tops = Collection[tuple[int, Spec]]  # of buffers: the level at which each starts, and its spec
# From the symbols' values to the size of the block, where each level starts, and the shape and strides of what is lent.
_Stacking = Callable[[Sequence[int]], tuple[int, Sequence[int], Sequence[tuple[Any, Any]]]]


@dataclass(frozen=True)
class _Buffer:
    name: str
    spec: Spec
    size: int  # when the symbols are typical
    first: int  # the steps during which it holds a value
    last: int


class Arena:
    """One block for the intermediates of a call, in which those that are never alive together overlap.

    A call holds its block alone. On a CPU blocks are kept for the next call, since fresh pages cost a fault each.
    On a GPU they go back to PyTorch's allocator, which knows about streams and graphs.

    `offsets` and `size` are for typical sizes. At others each buffer lies just above the same ones, however large.
    """

    def __init__(self, plan: Plan) -> None:
        written = [name for step in plan.steps if isinstance(step, Launch) for name in step.writes]
        self.device = plan.specs[written[0]].device if written else "cpu"
        self.is_kept = self.device == "cpu"
        buffers = _buffers(plan, self.device, lend=self.is_kept)
        rivals = _rivals(buffers)
        self.offsets = _place(buffers, rivals)
        self.size = max((self.offsets[buffer.name] + buffer.size for buffer in buffers), default=0)
        called = {name for step in plan.steps if isinstance(step, Call) for name in step.reads}
        self.lent = {name: plan.specs[name] for name in self.offsets if name in called}
        self.idle: list[tuple[Any, ...]] = []
        self.stack = _Stack(plan, buffers, rivals, self.offsets, self.lent) if plan.symbols else None
        self._allocate = internals.allocator(torch.device(self.device).type)
        _arenas.add(self)

    def acquire(self) -> tuple[Any, ...]:
        """A block, its address, and the tensors in it that are lent to PyTorch."""
        if not self.is_kept:
            block = self._allocate((self.size,), (1,), torch.uint8)
            return block, block.data_ptr()
        try:
            return self.idle.pop()
        except IndexError:
            with torch.inference_mode(False):
                block = self._allocate((self.size,), (1,), torch.uint8)
                views = [
                    _view(block, self.offsets[name], spec.dtype, spec.shape, spec.strides)
                    for name, spec in self.lent.items()
                ]
            return block, block.data_ptr(), *views

    def acquire_for(self, *sizes: int) -> tuple[Any, ...]:
        """The same for these values of the symbols. They follow the block, and then each level's address."""
        assert self.stack
        try:
            frame = self.idle.pop()
        except IndexError:
            frame = None, None
        if frame[1] == sizes:
            return frame
        size, starts, layouts = self.stack.at(sizes)
        with torch.inference_mode(False):
            if frame[0] is None or len(frame[0]) < size:
                del frame  # first, for its memory
                frame = (self._allocate((size,), (1,), torch.uint8),)
            block = frame[0]
            views = [
                _view(block, starts[self.stack.levels[name]], spec.dtype, *layout)
                for (name, spec), layout in zip(self.lent.items(), layouts, strict=True)
            ]
        address = block.data_ptr()
        return block, sizes, *[address + start for start in starts], *views


_arenas: WeakSet[Arena] = WeakSet()


def drop_idle_blocks() -> None:
    """The next call of every plan then allocates all that it needs."""
    for arena in list(_arenas):
        arena.idle.clear()


class _Stack:
    """Buffers that rest on the same ones share a level, so a model's equal layers need few."""

    def __init__(
        self,
        plan: Plan,
        buffers: list[_Buffer],
        rivals: Mapping[str, list[_Buffer]],
        offsets: Mapping[str, int],
        lent: Collection[str],
    ) -> None:
        self.levels: dict[str, int] = {}
        floors: dict[frozenset[tuple[int, Spec]], int] = {}
        for buffer in sorted(buffers, key=lambda buffer: offsets[buffer.name]):
            below = [other for other in rivals[buffer.name] if offsets[other.name] < offsets[buffer.name]]
            floor = frozenset((self.levels[other.name], other.spec) for other in below)
            self.levels[buffer.name] = floors.setdefault(floor, len(floors))
        self.height = len(floors)
        tops = {(self.levels[buffer.name], buffer.spec) for buffer in buffers}
        symbols = {symbol.name: f"s{number}" for number, symbol in enumerate(plan.symbols)}
        self.at = _stacking(symbols, [*floors, tops], [plan.specs[name] for name in lent])


def _stacking(symbols: Mapping[str, str], floors: Sequence[_Tops], lent: Sequence[Spec]) -> _Stacking:
    """Straight-line arithmetic, since in real traffic most calls bring new sizes. The last floor is the block's end."""

    def spelled(sizes: Sequence[Size]) -> list[str]:
        return [f"({source.size(size, symbols)})" for size in sizes]

    def room(spec: Spec) -> str:
        shape, strides = spelled(spec.shape), spelled(spec.strides)
        extent = " + ".join(["1", *(f"({size} - 1) * {stride}" for size, stride in zip(shape, strides, strict=True))])
        rounded = f"(({extent}) * {spec.dtype.itemsize} + {_BUFFER_ALIGNMENT - 1}) & -{_BUFFER_ALIGNMENT}"
        return f"{rounded} if {' and '.join(shape) or True} else 0"

    rooms = {spec: f"room{number}" for number, spec in enumerate({spec for _, spec in floors[-1]})}
    *levels, end = names = [f"level{level}" for level in range(len(floors))]
    lines = [f"{', '.join(symbols.values())}, = sizes", *(f"{name} = {room(spec)}" for spec, name in rooms.items())]
    for name, floor in zip(names, floors, strict=True):
        ends = [f"{names[level]} + {rooms[spec]}" for level, spec in floor] or ["0"]
        lines.append(f"{name} = max({source.group(ends)})")
    layouts = [source.group([source.group(spelled(sizes)) for sizes in (spec.shape, spec.strides)]) for spec in lent]
    lines.append(f"return {end}, {source.group(levels)}, {source.group(layouts)}")
    scope: dict[str, Any] = dict(source.FUNCTIONS)
    exec(compile("\n    ".join(["def at(sizes):", *lines]), "<burnish arena>", "exec", dont_inherit=True), scope)
    return scope.pop("at")


def _room(spec: Spec) -> int:
    return (size := span(spec)) + -size % _BUFFER_ALIGNMENT


def _view(block: torch.Tensor, offset: int, dtype: torch.dtype, shape: Any, strides: Any) -> torch.Tensor:
    return block.view(dtype).as_strided(shape, strides, offset // dtype.itemsize)


def _buffers(plan: Plan, device: str, lend: bool) -> list[_Buffer]:
    """What kernels write that is certain not to outlive the call."""
    calls = [step for step in plan.steps if isinstance(step, Call)]
    given = [name for call in calls if not (lend and _can_borrow(call)) for name in call.reads]
    resumed = [pair for step in plan.steps if isinstance(step, Launch) for pair in step.resumed]
    copied = [name for new, old in resumed if new != old for name in (new, old)]
    escaping = sources(plan, [*plan.outputs, *given, *copied])
    sizes = typical(plan.symbols)
    last: dict[str, int] = {}
    buffers = []
    for index, step in reversed(list(enumerate(plan.steps))):
        for name in step.reads:
            last.setdefault(name, index)
        if isinstance(step, Call):
            for name in aliased(step):
                last[name] = max(last[name], index, *(last.get(view, index) for view in step.writes))
            continue
        for name in step.writes:
            spec = plan.specs[name]
            is_blank = name not in step.zeroed and name not in step.reads
            if is_blank and name not in escaping and spec.device == device and (size := _room(spec_at(spec, sizes))):
                buffers.append(_Buffer(name, spec, size, index, last.get(name, index)))
    return buffers


def _can_borrow(call: Call) -> bool:
    # `as_strided` counts its offset from the start of the storage, which would be the block's.
    # `copy`, `slice_scatter` and their like clone the whole storage.
    return borrows(call) and not any(mark in call.op for mark in ("as_strided", "_scatter.", "aten.copy."))


def _rivals(buffers: list[_Buffer]) -> dict[str, list[_Buffer]]:
    """For each buffer, those that are alive with it."""
    rivals: dict[str, list[_Buffer]] = {}
    alive: list[_Buffer] = []
    for buffer in sorted(buffers, key=lambda buffer: buffer.first):
        alive = [other for other in alive if other.last >= buffer.first]
        rivals[buffer.name] = list(alive)
        for other in alive:
            rivals[other.name].append(buffer)
        alive.append(buffer)
    return rivals


def _place(buffers: list[_Buffer], rivals: Mapping[str, list[_Buffer]]) -> dict[str, int]:
    """Largest first, each into the lowest gap between its rivals."""
    offsets: dict[str, int] = {}
    for buffer in sorted(buffers, key=lambda buffer: (-buffer.size, buffer.first)):
        offset = 0
        for start, size in sorted((offsets[one.name], one.size) for one in rivals[buffer.name] if one.name in offsets):
            if offset + buffer.size <= start:
                break
            offset = max(offset, start + size)
        offsets[buffer.name] = offset
    return offsets
