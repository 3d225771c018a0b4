"""A plan: straight-line code over named tensors, as data.

One type serves the whole way. A captured graph is a plan of PyTorch calls, a region is a slice of it, a candidate
is a plan that also launches kernels, and the result is the graph with each region replaced by its winner.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, reduce
from typing import Any, Literal

import torch

import burnish.core.codes  # whoever reads a plan must know these operators
import burnish.core.literal  # noqa: F401

# A number, or a Python expression over the plan's symbols made of + - * // and %, such as "128*batch".
Size = int | str


def digest(*parts: object) -> str:
    """A stable name for values whose `repr` says all that matters about them."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Symbol:
    """A size that may vary between calls. Kernels serve its whole range, and are tuned for the typical value."""

    name: str
    low: int
    high: int
    typical: int


@dataclass(frozen=True)
class Spec:
    """All that is known of a tensor before it exists."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: torch.dtype
    device: str  # as `str(tensor.device)`

    @staticmethod
    def of(tensor: torch.Tensor) -> Spec:
        return Spec(tuple(tensor.shape), tuple(tensor.stride()), tensor.dtype, str(tensor.device))


@dataclass(frozen=True)
class Ref:
    """Stands for a named value among the arguments of a call."""

    name: str


def map_refs(argument: Any, change: Callable[[Ref], Any]) -> Any:
    if isinstance(argument, Ref):
        return change(argument)
    if isinstance(argument, tuple | list):
        return tuple(map_refs(item, change) for item in argument)
    if isinstance(argument, dict):
        return {key: map_refs(item, change) for key, item in argument.items()}
    return argument


@dataclass(frozen=True)
class Call:
    """One PyTorch operator. Arguments are `Ref`s, Python constants, torch's enumerations, and tuples of those."""

    op: str  # under `torch.ops`, such as "aten.addmm.default"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    writes: tuple[str, ...]  # a name for each result, used or not; a list of results is flattened
    origin: str = field(default="", compare=False, repr=False)  # the user's line, for reports

    @property  # not cached: an operator does not pickle
    def operator(self) -> Any:
        return reduce(getattr, self.op.split("."), torch.ops)

    @cached_property
    def reads(self) -> tuple[str, ...]:
        found: list[Ref] = []
        map_refs((self.args, self.kwargs), found.append)
        return tuple(dict.fromkeys(ref.name for ref in found))

    @property
    def is_view(self) -> bool:
        """Whether the results share the first argument's memory. `_unsafe_view` does, though its schema is silent."""
        return bool(self.operator.is_view) or self.op == "aten._unsafe_view.default"

    @property
    def has_effects(self) -> bool:
        """Whether it must run at every call and in its place: it writes to an argument, draws, or only asserts."""
        return self.draws or self.operator._schema.is_mutable or not self.writes

    @property
    def draws(self) -> bool:
        """Whether it takes random numbers. Attention and recurrent layers do so only for their dropout.

        Attention's backward is handed the seed of its forward.
        """
        if torch.Tag.nondeterministic_seeded not in self.operator.tags or "attention_backward" in self.op:
            return False
        rates = [value for name, value in self.given.items() if name in ("dropout_p", "dropout")]
        return any(rates) or not (rates or "attention" in self.op)

    @property
    def given(self) -> dict[str, Any]:
        """Its arguments by name, in their order, without those that are left at their defaults."""
        names = (argument.name for argument in self.operator._schema.arguments)
        return dict(zip(names, self.args, strict=False)) | self.kwargs

    def with_arguments(self, **changes: Any) -> Call:
        given = self.given | changes
        return replace(self, args=tuple(map(given.pop, [*given][: len(self.args)])), kwargs=given)

    def renamed(self, name: Callable[[str], str]) -> Call:
        args, kwargs = map_refs((self.args, self.kwargs), lambda ref: Ref(name(ref.name)))
        return replace(self, args=args, kwargs=kwargs, writes=tuple(map(name, self.writes)))


@dataclass(frozen=True, repr=False)
class Kernel:
    """Source that compiles on its own. Its parameters are a launch's tensors, and then its sizes as int64.

    Triton: a module with a `@triton.jit` function called `name`.
    CUDA: `extern "C" __global__ void name(...)`, for NVRTC.
    C++: `extern "C" int name(void* const* tensors, const int64_t* sizes, int threads)`, which returns nonzero when
    an index read from a tensor was out of range. It may include the headers in `burnish/runtime/include`.
    All may assume that every tensor has its spec's strides and starts at a multiple of 16 bytes.
    """

    name: str
    language: Literal["triton", "cpp", "cuda"]
    source: str
    warps: int = 4  # Triton's
    stages: int = 1
    block: tuple[int, ...] = ()  # CUDA's threads, in up to three dimensions
    shared_bytes: int = 0  # and its dynamic shared memory
    registers: int = field(default=0, metadata={"sparse": True})  # the most that a thread of Triton's may have, if set

    def __repr__(self) -> str:
        """Keys in the store are made of this, and those from before `registers` must stay as they are."""
        shown = [each.name for each in fields(self) if each.name != "registers" or self.registers]
        return f"Kernel({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"


@dataclass(frozen=True)
class Launch:
    """One run of a kernel. What it writes is memory of its own, which nothing that it reads overlaps."""

    kernel: Kernel
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    sizes: tuple[Size, ...] = ()  # names of symbols, or numbers
    grid: Size | tuple[Size, ...] = 1  # a tuple has up to three dimensions
    zeroed: tuple[str, ...] = ()  # writes that the kernel adds to, which must hold zeros beforehand
    # Writes that start as a copy of one of the reads, which has the same spec and which the kernel is not given.
    # That is how an update in place is said. Where nothing else needs the old value, no copy is made.
    resumed: tuple[tuple[str, str], ...] = ()

    @property
    def tensors(self) -> tuple[str, ...]:
        """What the kernel is given."""
        replaced = {old for _, old in self.resumed}
        return (*(name for name in self.reads if name not in replaced), *self.writes)

    def renamed(self, name: Callable[[str], str]) -> Launch:
        reads, writes, zeroed = (tuple(map(name, names)) for names in (self.reads, self.writes, self.zeroed))
        resumed = tuple((name(new), name(old)) for new, old in self.resumed)
        return replace(self, reads=reads, writes=writes, zeroed=zeroed, resumed=resumed)


Step = Call | Launch


@dataclass(frozen=True)
class Plan:
    """Each value is written once, and is named by a Python identifier.

    Mutation appears only as closing `aten.copy_` calls onto inputs, and inside operators that have no functional
    form. A value without a spec is not a tensor, or has a shape that depends on data; no kernel touches it.
    A `Ref` that names no value is a formula over the symbols, such as "batch" or "1 / (length - 1)".
    """

    inputs: tuple[str, ...]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]
    specs: Mapping[str, Spec]
    weights: tuple[str, ...] = ()  # the inputs that are the model's own tensors, and that the plan never writes to
    symbols: tuple[Symbol, ...] = ()

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(dict.fromkeys(step.kernel for step in self.steps if isinstance(step, Launch)))

    @cached_property
    def key(self) -> str:
        """Equal for plans that differ only in the names of their values."""
        plan = self.canonical()
        return digest(plan.inputs, plan.steps, plan.outputs, plan.specs, plan.weights, plan.symbols)

    @cached_property
    def weight_set(self) -> frozenset[str]:
        return frozenset(self.weights)

    @cached_property
    def places(self) -> Mapping[str, int]:
        """For each value that a step writes, the number of that step."""
        return {name: number for number, step in enumerate(self.steps) for name in step.writes}

    def names(self) -> Iterator[str]:
        yield from self.inputs
        for step in self.steps:
            yield from step.writes

    def renamed(self, names: Mapping[str, str]) -> Plan:
        def name(old: str) -> str:
            return names.get(old, old)

        return Plan(
            inputs=tuple(map(name, self.inputs)),
            steps=tuple(step.renamed(name) for step in self.steps),
            outputs=tuple(map(name, self.outputs)),
            specs={name(old): self.specs[old] for old in self.names() if old in self.specs},
            weights=tuple(name(old) for old in self.inputs if old in self.weight_set),
            symbols=self.symbols,
        )

    def canonical(self) -> Plan:
        """The same plan with its values numbered in order: x for arguments, w for weights, t for the rest."""
        letters = dict.fromkeys(self.inputs, "x") | dict.fromkeys(self.weights, "w")
        return self.renamed({old: f"{letters.get(old, 't')}{number}" for number, old in enumerate(self.names())})

    def between(self, inputs: Iterable[str], outputs: Iterable[str]) -> Plan:
        """The steps that lead from some of its values to others."""
        inputs, outputs = tuple(inputs), tuple(outputs)
        needed, kept = set(outputs).difference(inputs), []
        for step in reversed(self.steps):
            if needed.intersection(step.writes):
                needed.update(set(step.reads).difference(inputs))
                kept.append(step)
        return replace(self, inputs=inputs, steps=tuple(reversed(kept)), outputs=outputs).renamed({})

    def pruned(self) -> Plan:
        """Without the steps that nothing needs."""
        steps = needed_steps(self.steps, self.outputs)
        return replace(self, steps=steps).renamed({})


def needed_steps(steps: Iterable[Step], outputs: Iterable[str]) -> tuple[Step, ...]:
    needed, kept = set(outputs), []
    for step in reversed(tuple(steps)):
        if needed.intersection(step.writes) or (isinstance(step, Call) and step.has_effects):
            needed.update(step.reads)
            kept.append(step)
    return tuple(reversed(kept))


def unpacks(step: Step, plan: Plan) -> bool:
    """Whether a kernel spreads low-bit codes out. Freezing leaves that in each call, so that they stay small."""
    if not isinstance(step, Launch) or not step.reads:
        return False
    shapes = {name: plan.specs[name].shape for name in (*step.reads, *step.writes)}
    sizes = {name: math.prod(size for size in shape if isinstance(size, int)) for name, shape in shapes.items()}
    largest = max(step.reads, key=sizes.__getitem__)
    return plan.specs[largest].dtype == torch.int32 and any(sizes[name] > sizes[largest] for name in step.writes)


def op_names(plan: Plan) -> tuple[str, ...]:
    """Such as ("addmm", "gelu"). Views cost nothing, and are left out."""
    calls = [step for step in plan.steps if isinstance(step, Call) and not step.is_view]
    return tuple(call.op.removeprefix("aten.").rpartition(".")[0] for call in calls)
