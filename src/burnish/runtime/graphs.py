"""Replays a whole plan as one CUDA graph, or as one for each of the sizes that it meets often."""

from __future__ import annotations

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

import torch

from burnish.core.errors import BuildError
from burnish.core.garbage import not_collecting
from burnish.core.plan import Call, Plan, Spec
from burnish.core.sizes import Sizes
from burnish.runtime import internals, operators
from burnish.runtime.arena import Arena

T = TypeVar("T")
Function = Callable[..., tuple[Any, ...]]
Tail = Callable[[Sequence[Any], Sequence[Any]], tuple[Any, ...]]

MOST_GRAPHS, MOST_BYTES = 128, 256 << 20  # for one plan whose sizes vary
_CALLS_BEFORE_RECORDING = 2  # sizes that never come again are not worth it
_CALLS_BEFORE_STARTING_AFRESH = 64 * MOST_GRAPHS  # that found no graph

# A process records one graph at a time, which the end of another, or a wait for the whole device, would spoil.
RECORDING = threading.RLock()


def graphable(plan: Plan) -> bool:
    """Whether a replay, with its arguments copied in and its results copied out, does all that the plan does."""
    copied = [name for name in plan.inputs if name not in plan.weights] + list(plan.outputs)
    return (
        stays_on_the_card(plan)
        and not any(operators.mutated(step) for step in plan.steps if isinstance(step, Call))
        and all(is_dense(plan.specs[name]) and 0 not in plan.specs[name].shape for name in copied)
        and has_separate_outputs(replace(plan, outputs=tuple(set(plan.outputs))))
    )


def stays_on_the_card(plan: Plan, may_draw: bool = False) -> bool:
    """Whether a graph can replay it, if its caller keeps the arguments where they are. It may update them."""
    used = {name for step in plan.steps for name in step.reads}.union(plan.inputs, plan.outputs)
    if plan.symbols or not plan.steps or not used.issubset(plan.specs):
        return False
    devices = {plan.specs[name].device for name in used}
    calls = [step for step in plan.steps if isinstance(step, Call) and step.op != "aten.copy_.default"]
    is_on_one_card = len(devices) == 1 and devices.pop().startswith("cuda")
    return is_on_one_card and all(_is_recordable(call, plan, may_draw) for call in calls)


def _is_recordable(call: Call, plan: Plan, may_draw: bool) -> bool:
    if not operators.is_builtin(call) or operators.mutated(call) or "linalg" in call.op:
        return False
    tags = call.operator.tags
    if torch.Tag.nondeterministic_seeded in tags:
        # This attention keeps its seed on the card while it is recorded, and its backward might look on the host.
        return not call.draws or (may_draw and "efficient_attention" not in call.op)
    if call.op.startswith(("aten.index.", "aten.index_put.")):  # a mask's positions are counted on the host
        return all(plan.specs[index.name].dtype not in (torch.bool, torch.uint8) for index in call.args[1] if index)
    return torch.Tag.dynamic_output_shape not in tags and torch.Tag.data_dependent_output not in tags


def is_dense(spec: Spec) -> bool:
    """Whether `clone` keeps its strides."""
    expected: Any = 1
    for stride, size in sorted(zip(spec.strides, spec.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def has_separate_outputs(plan: Plan) -> bool:
    taken = set(plan.inputs)
    for output in plan.outputs:
        memory = operators.sources(plan, [output])
        if taken & memory:
            return False
        taken |= memory
    return True


@dataclass(frozen=True)
class _Recording:
    graph: Any
    slots: list[tuple[int, torch.Tensor]]  # for the arguments, with their positions
    results: tuple[torch.Tensor, ...]
    block: torch.Tensor | None  # its arena's

    @property
    def kept(self) -> list[torch.Tensor]:
        """What it uses outside its pool, apart from weights."""
        return [slot for _, slot in self.slots] + ([] if self.block is None else [self.block])

    def __call__(self, inputs: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        for position, slot in self.slots:
            argument = inputs[position]
            slot.copy_(argument.detach() if argument.requires_grad else argument)
        self.graph.replay()
        return self.results


class Replay:
    """Records `run` at its first call, and again whenever a weight has moved: weights are read where they lie.

    The results are copied out of the graph's memory; or `tail`, given the inputs and those, makes the true ones.
    Unless `run` is `proven` to be recordable it is tried first, in a mode that makes other threads' waits raise too.
    If it has an `arena`, it is recorded with a `block` for that.
    """

    def __init__(
        self,
        run: Function,
        is_weight: Sequence[bool],
        index: int,
        tail: Tail | None = None,
        proven: bool = False,
        arena: Arena | None = None,
    ) -> None:
        self._run, self._index, self._tail, self._is_proven, self._arena = run, index, tail, proven, arena
        self._weights = [position for position, flag in enumerate(is_weight) if flag]
        self._arguments = [position for position, flag in enumerate(is_weight) if not flag]
        self._lock = threading.Lock()
        self._current_stream = internals.stream_getter()
        self._stream = torch.cuda.current_stream(index)  # the one that used the graphs' memory last
        self._users: set[int] = set()  # the streams that the allocator knows to use all of it
        self._addresses: list[int] | None = None
        self._recordings: dict[tuple[int, ...], _Recording] = {}  # by sizes
        count_in(self)

    @property
    def kept_bytes(self) -> int:
        """Outside its pool."""
        kept = {id(tensor): tensor.nbytes for each in list(self._recordings.values()) for tensor in each.kept}
        return sum(kept.values())

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        if torch.cuda.is_current_stream_capturing():
            return self._step_by_step(inputs)
        with self._lock:
            if self._current_stream(self._index) != self._stream.cuda_stream:
                self._change_stream()
            addresses = [inputs[position].data_ptr() for position in self._weights]
            if addresses != self._addresses:
                self._forget()
                self._addresses = addresses
            if recording := self._recording(inputs):
                return self._finish(inputs, recording(inputs))
        return self._step_by_step(inputs)

    def _step_by_step(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        with torch.no_grad():
            return self._finish(inputs, self._run(*inputs))

    def _finish(self, inputs: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        """A tensor may be returned twice, as each of a `ModelOutput`'s is: by key, and as an attribute."""
        if self._tail:
            return self._tail(inputs, results)
        copies: dict[int, torch.Tensor] = {}
        for result in results:
            if id(result) not in copies:
                copies[id(result)] = result.clone()
        return tuple([copies[id(result)] for result in results])

    def _recording(self, inputs: Sequence[Any]) -> _Recording | None:
        return self._recordings.get(()) or self._recordings.setdefault((), self._record(inputs))

    def _forget(self) -> None:
        self._stream.synchronize()
        with RECORDING:
            self._recordings.clear()

    def _change_stream(self) -> None:
        stream = torch.cuda.current_stream(self._index)
        stream.wait_stream(self._stream)
        self._stream = stream
        if stream.cuda_stream not in self._users:
            self._users.add(stream.cuda_stream)
            for recording in self._recordings.values():
                for tensor in (*recording.kept, *recording.results):
                    tensor.record_stream(stream)

    def _record(self, inputs: Sequence[Any]) -> _Recording:
        """Recordings share their memory: only one is replayed at a time, and its results are used up at once."""
        pool = next((recording.graph.pool() for recording in self._recordings.values()), None)
        with RECORDING, torch.inference_mode(False), torch.no_grad():
            slots = {position: inputs[position].clone() for position in self._arguments}
            fixed = [slots.get(position, tensor) for position, tensor in enumerate(inputs)]
            block = self._block(inputs)
            run = partial(self._run, *fixed) if block is None else partial(self._run, *fixed, block=block)
            graph, results = rehearsed(run, self._index, pool, self._is_proven)
        self._is_proven = True
        self._users.clear()
        return _Recording(graph, list(slots.items()), results, block)

    def _block(self, inputs: Sequence[Any]) -> torch.Tensor | None:
        """The latest recording's, if that is enough. Earlier ones keep theirs, so blocks grow in few, large steps."""
        if not (self._arena and self._arena.size):
            return None
        size = self._arena.size_at(inputs[-1]) if self._arena.stack else self._arena.size
        latest = next((recording.block for recording in reversed(self._recordings.values())), None)
        if latest is None:
            return self._arena.allocate(size)
        return latest if len(latest) >= size else self._arena.allocate(max(size, 2 * len(latest)))


class Keeper(Protocol):
    @property
    def kept_bytes(self) -> int:
        """For its graphs, outside their pool."""


_keepers: WeakSet[Keeper] = WeakSet()


def count_in(keeper: Keeper) -> None:
    """In `held_bytes`, for as long as it lives."""
    with RECORDING:
        _keepers.add(keeper)


class Replays(Replay):
    """For a `run` whose last argument is its sizes. Those that it has no graph for are run step by step."""

    _unserved: Counter[tuple[int, ...]]  # the first call sets these, by forgetting
    _unserved_calls: int
    _room: int

    def _recording(self, inputs: Sequence[Any]) -> _Recording | None:
        sizes: Sizes = inputs[-1]
        if recording := self._recordings.get(key := tuple(sizes.values())):
            return recording
        self._unserved[key] += 1
        self._unserved_calls += 1
        if self._unserved_calls > _CALLS_BEFORE_STARTING_AFRESH:  # the traffic has moved on
            self._forget()
        if self._unserved[key] < _CALLS_BEFORE_RECORDING or self._room <= 0 or len(self._recordings) >= MOST_GRAPHS:
            return None
        try:
            recording = self._recordings[key] = self._record(inputs)
        except (BuildError, torch.OutOfMemoryError):
            if not self._is_proven:
                raise
            self._room = 0
            return None
        self._room = MOST_BYTES - self.kept_bytes - pooled_bytes(recording.graph.pool())
        return recording

    def _forget(self) -> None:
        super()._forget()
        self._unserved, self._unserved_calls, self._room = Counter(), 0, MOST_BYTES


class Recorder:
    """Records work that has state, and so may not be rehearsed. It must have run before. One graph is kept."""

    def __init__(self, device: torch.device) -> None:
        self._index = device.index
        self._graph: Any = None  # which keeps the pool for the next

    def __call__(self, run: Callable[[], T]) -> Callable[[], T]:
        """What replays it, and returns the same tensors each time."""
        # A recording resets the offset of random draws, which all graphs read as they run.
        main, side = torch.cuda.current_stream(self._index), _side_stream(self._index)
        with RECORDING, torch.cuda.stream(side):
            side.wait_stream(main)
            graph, results = _recorded(run, self._graph and self._graph.pool())
            self._graph = graph
            main.wait_stream(side)

        def replay() -> T:
            graph.replay()
            return results

        return replay


def held_bytes() -> int:
    """All that the process's CUDA graphs keep between calls: their pools, and what Burnish's keep beside those."""
    with RECORDING:
        return pooled_bytes() + sum(keeper.kept_bytes for keeper in _keepers)


def pooled_bytes(pool: tuple[int, int] | None = None) -> int:
    """What the graphs of one pool keep for themselves, or all graphs."""
    pools = [(tuple(each["segment_pool_id"]), each["total_size"]) for each in torch.cuda.memory_snapshot()]
    return sum(size for owner, size in pools if (owner == tuple(pool) if pool else owner != (0, 0)))


@cache
def _side_stream(index: int) -> torch.cuda.Stream:
    """Always the same, since the allocator reuses a block only within one stream.

    PyTorch deals out 32 streams of each priority in turn, and what another thread did on this one would be recorded
    in place of being run. So it has a priority that neither the default nor "high" stands for.
    """
    return torch.cuda.Stream(index, priority=-2)


def rehearsed(run: Callable[[], T], index: int, pool: Any = None, is_proven: bool = False) -> tuple[Any, T]:
    """The graph of work that may be run several times first, and its results. Raises BuildError."""
    with RECORDING:
        torch.cuda.current_stream(index).synchronize()
        with torch.cuda.stream(side := _side_stream(index)):
            try:
                return _capture(run, pool, is_proven)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                raise BuildError(f"The plan cannot be recorded as a CUDA graph: {error}") from error
            finally:
                side.synchronize()


def _capture(run: Callable[[], T], pool: Any, is_proven: bool) -> tuple[Any, T]:
    run()  # libraries choose their algorithms and load their code
    if not is_proven:
        with refusing_to_wait():  # a recording that fails half-way leaves the allocator and the generator unusable
            run()
    torch.cuda.current_stream().synchronize()
    if not pool:
        internals.drop_cublas_workspaces()
        torch.cuda.empty_cache()  # a recording cannot reclaim cached memory
    return _recorded(run, pool)


def _recorded(run: Callable[[], T], pool: Any) -> tuple[Any, T]:
    # cuBLAS must take its workspace from the graph's own pool. `torch.compile` frees the shared one when it records.
    internals.drop_cublas_workspaces()
    graph = torch.cuda.CUDAGraph()
    with not_collecting():  # destroying another graph in the middle of a recording would spoil it
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            return graph, run()
        finally:
            graph.capture_end()
            internals.drop_cublas_workspaces()


@contextmanager
def refusing_to_wait() -> Iterator[None]:
    """Makes an operator raise if it waits for the device, which none may do in a graph."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
