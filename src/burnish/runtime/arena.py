"""One block of memory for the intermediates of a call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch

from burnish.core import source
from burnish.core.plan import Call, Launch, Plan, Size, Spec, Step
from burnish.core.sizes import Sizes, spec_at, typical
from burnish.runtime import internals
from burnish.runtime.memory import span
from burnish.runtime.operators import aliased, is_empty, sources, takes_out, takes_views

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
    On a GPU they go back to PyTorch's allocator, which knows about streams.

    One that is `recorded` in a CUDA graph also holds the plan's results, and what PyTorch can be told to write there.
    The graph brings the block, and keeps it out of its pool, which grows in coarse steps that serve nobody else.

    `offsets` and `size` are for typical sizes. At others each buffer lies just above the same ones, however large.
    """

    def __init__(self, plan: Plan, recorded: bool = False) -> None:
        written = [name for step in plan.steps for name in _placeable(step, plan, recorded)]
        self.device = plan.specs[written[0]].device if written else "cpu"
        self.is_kept = self.device == "cpu" and not recorded
        buffers = _buffers(plan, self.device, recorded)
        rivals = _rivals(buffers)
        self.offsets = _place(buffers, rivals)
        self.size = max((self.offsets[buffer.name] + buffer.size for buffer in buffers), default=0)
        self.idle: list[tuple[Any, ...]] = []
        self.stack = _Stack(buffers, rivals, self.offsets) if plan.symbols else None
        places, needed = self.stack.levels if self.stack else self.offsets, _needed_as_tensors(plan)
        self._views: dict[tuple[int, Spec], int] = {}  # few, as equal layers use the same ones
        self.lent = {  # the values that are handed to PyTorch, with the numbers of their views
            name: self._views.setdefault((place, plan.specs[name]), len(self._views))
            for name, place in places.items()
            if name in needed
        }
        self._symbols = {symbol.name: f"s{number}" for number, symbol in enumerate(plan.symbols)}
        self.at = self.stack and _stacking(self._symbols, self.stack.floors, [spec for _, spec in self._views])
        self._allocate = internals.allocator(torch.device(self.device).type)
        _arenas.add(self)

    def size_at(self, sizes: Sizes) -> int:
        return self.at([sizes[name] for name in self._symbols])[0] if self.at else self.size

    def allocate(self, size: int) -> torch.Tensor:
        return self._allocate((size,), (1,), torch.uint8)

    def acquire(self, block: torch.Tensor | None) -> tuple[Any, ...]:
        """A block, unless one is given, then its address, and the tensors in it that are lent to PyTorch."""
        if block is None and not (self.is_kept or self._views):
            block = self._allocate((self.size,), (1,), torch.uint8)
            return block, block.data_ptr()
        try:
            return self.idle.pop()
        except IndexError:
            with torch.inference_mode(False):
                block = self.allocate(self.size) if block is None else block
                views = [_view(block, offset, spec.dtype, spec.shape, spec.strides) for offset, spec in self._views]
            return block, block.data_ptr(), *views

    def acquire_for(self, block: torch.Tensor | None, *sizes: int) -> tuple[Any, ...]:
        """The same for these values of the symbols. They follow the block, and then each level's address."""
        assert self.at
        try:
            frame = self.idle.pop()
        except IndexError:
            frame = block, None
        if frame[1] == sizes:
            return frame
        size, starts, layouts = self.at(sizes)
        with torch.inference_mode(False):
            if frame[0] is None or len(frame[0]) < size:
                del frame  # first, for its memory
                frame = (self.allocate(size),)
            block = frame[0]
            views = [
                _view(block, starts[level], spec.dtype, *layout)
                for (level, spec), layout in zip(self._views, layouts, strict=True)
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

    def __init__(self, buffers: list[_Buffer], rivals: Mapping[str, list[_Buffer]], offsets: Mapping[str, int]) -> None:
        self.levels: dict[str, int] = {}
        floors: dict[frozenset[tuple[int, Spec]], int] = {}
        for buffer in sorted(buffers, key=lambda buffer: offsets[buffer.name]):
            below = [other for other in rivals[buffer.name] if offsets[other.name] < offsets[buffer.name]]
            floor = frozenset((self.levels[other.name], other.spec) for other in below)
            self.levels[buffer.name] = floors.setdefault(floor, len(floors))
        self.height = len(floors)
        self.floors: list[_Tops] = [*floors, {(self.levels[buffer.name], buffer.spec) for buffer in buffers}]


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


def _buffers(plan: Plan, device: str, recorded: bool) -> list[_Buffer]:
    """What is certain not to outlive the use of the block."""
    lends = recorded or device == "cpu"  # elsewhere the views would be made anew at each call
    calls = [step for step in plan.steps if isinstance(step, Call)]
    given = [name for call in calls if not (lends and takes_views(call)) for name in call.reads]
    resumed = [pair for step in plan.steps if isinstance(step, Launch) for pair in step.resumed]
    copied = [name for new, old in resumed if new != old for name in (new, old)]
    escaping = sources(plan, [*(() if recorded else plan.outputs), *given, *copied])
    sizes = typical(plan.symbols)
    last = dict.fromkeys(plan.outputs, len(plan.steps))
    buffers = []
    for index, step in reversed(list(enumerate(plan.steps))):
        for name in step.reads:
            last.setdefault(name, index)
        for name in aliased(step) if isinstance(step, Call) else ():
            last[name] = max(last[name], index, *(last.get(view, index) for view in step.writes))
        for name in _placeable(step, plan, recorded):
            spec = plan.specs[name]
            if name not in escaping and spec.device == device and (size := _room(spec_at(spec, sizes))):
                buffers.append(_Buffer(name, spec, size, index, last.get(name, index)))
    return buffers


def _placeable(step: Step, plan: Plan, recorded: bool) -> list[str]:
    """The new values that it can write wherever it is told to."""
    if isinstance(step, Launch):
        return [name for name in step.writes if name not in step.reads and (recorded or name not in step.zeroed)]
    return [name for name in step.writes if recorded and name in plan.specs and (takes_out(step) or is_empty(step))]


def _needed_as_tensors(plan: Plan) -> set[str]:
    """A kernel makes do with an address."""
    groups = (step.zeroed if isinstance(step, Launch) else (*step.reads, *step.writes) for step in plan.steps)
    return set(plan.outputs).union(*groups)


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
