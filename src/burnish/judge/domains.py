"""The values that each input may take, inferred from the example and from what the function does with it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Generator, Tensor

from burnish.judge import operators, uses
from burnish.judge.trace import Step, Trace, Value
from burnish.judge.uses import Role

Masks = Literal["random", "whole rows", "padded"]
Bound = Literal["none", "positive", "fraction"]

_DRAWABLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)

# They assert on values. On a GPU a failed assertion ends the context, so trying other values is out of the question.
_ASSERTING = {"binary_cross_entropy", "multinomial", "masked_scatter", "_assert_async", "poisson", "_ctc_loss"}
_INDEXING = ("index", "embedding", "gather", "scatter", "take", "nll_loss", "bincount", "repeat_interleave")
# These are defined for indices in any order, and with repeats. A plain scatter is not, and nor are offsets.
_LOOKUPS = ("index", "index_select", "gather", "embedding", "take")
_ACCUMULATIONS = ("index_add", "index_reduce", "scatter_add", "scatter_reduce", "embedding_dense_backward")
_LABELLED = ("nll_loss_forward", "nll_loss_backward", "nll_loss2d_backward")
_INDIFFERENT = (*_LOOKUPS, *_ACCUMULATIONS, *_LABELLED, "_to_copy", "copy", "cat", "stack", "repeat")
_SAVED_SCALES = ("rstd", "save_invstd", "save_var", "total_weight")


@dataclass(frozen=True)
class Real:
    """Floats, which take the hazards."""

    scale: float  # of the example; 0 for zeros
    was_nonnegative: bool
    bound: Bound
    masked: Tensor | None = None  # the example, when it has infinities or the like; they stay where they are
    structure: tuple[Callable[[Tensor], Tensor], ...] = ()  # each restores a property of the example, in place

    def confine(self, tensor: Tensor, generator: Generator, keeps_scale: bool = False) -> None:
        if self.bound == "fraction" and keeps_scale:
            (tensor.abs_() if self.was_nonnegative else tensor).clamp_(-0.99, 0.99)
        elif self.bound == "fraction":
            tensor.uniform_(0.01, 0.99, generator=generator)
        elif self.bound == "positive":
            tensor.abs_().masked_fill_(tensor == 0, 1.0)
        self.keep_structure(tensor)

    def keep_structure(self, tensor: Tensor) -> None:
        for restore in self.structure:
            restore(tensor)
        if self.masked is not None:
            tensor.copy_(torch.where(self.masked.abs() < _giant(tensor), tensor, self.masked))


@dataclass(frozen=True)
class TwoValued:
    """A mask of any type, or labels."""

    low: float
    high: float
    starts_high: bool

    def fill(self, tensor: Tensor, generator: Generator, masks: Masks) -> None:
        chosen = torch.empty_like(tensor, dtype=torch.bool).bernoulli_(0.5, generator=generator)
        if masks == "padded" and tensor.ndim:  # a model may take a path of its own for masks of this form
            length = tensor.size(-1)
            ends = torch.empty_like(chosen[..., :1], dtype=torch.int64).random_(1, length + 1, generator=generator)
            chosen = (torch.arange(length, device=tensor.device) < ends) == self.starts_high
        if masks == "whole rows" and tensor.ndim:  # either value may be the one that hides
            chosen[(0,) * (tensor.ndim - 1)] = True
            chosen[(-1,) * (tensor.ndim - 1)] = False
        tensor.fill_(self.low).masked_fill_(chosen, self.high)


@dataclass(frozen=True)
class Integers:
    """Integers that are only computed with."""

    largest: int
    has_zero: bool

    def fill(self, tensor: Tensor, generator: Generator, masks: Masks) -> None:
        tensor.random_(-self.largest, self.largest, generator=generator)
        if not self.has_zero:
            tensor.masked_fill_(tensor == 0, self.largest)


@dataclass(frozen=True)
class Shuffled:
    """Indices: the example's slices in another order, which keeps every range and sentinel."""

    example: Tensor
    may_repeat: bool = False  # then the hostile draws take a few slices often, and many never

    def fill(self, tensor: Tensor, generator: Generator, masks: Masks) -> None:
        dim = max(range(tensor.ndim), key=tensor.size)
        order = torch.randperm(tensor.size(dim), generator=generator, device=tensor.device)
        if self.may_repeat and masks != "random":
            odds = torch.empty_like(order, dtype=torch.float64).uniform_(generator=generator)
            order = order[(odds**3 * len(order)).long()]
        tensor.copy_(self.example.index_select(dim, order))


@dataclass(frozen=True)
class Fixed:
    example: Tensor

    def fill(self, tensor: Tensor, generator: Generator, masks: Masks) -> None:
        tensor.copy_(self.example)


@dataclass(frozen=True)
class Near:
    """Each element within a factor of two of the example's."""

    example: Tensor

    def fill(self, tensor: Tensor, generator: Generator, masks: Masks) -> None:
        tensor.uniform_(0.5, 1.5, generator=generator).mul_(self.example)


Domain = Real | TwoValued | Integers | Shuffled | Fixed | Near


def drawable(tensor: Tensor) -> Tensor:
    """The view of an input through which it is filled."""
    tensor = operators.distinct(tensor)
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def infer(examples: dict[int, Tensor], trace: Trace) -> dict[int, Domain]:
    """A float starts out bounded as it was. The draws find out whether it has to be."""
    is_fragile, only_computes = _is_fragile(trace.steps), all(map(_only_computes, trace.steps))
    return {index: _domain(example, is_fragile, only_computes) for index, example in examples.items()}


def takes_any_indices(trace: Trace) -> bool:
    """Whether no step may need integers to be sorted or distinct. What a lookup gives can reach any of them."""
    return all(
        uses.operator(step) in _INDIFFERENT or _only_computes(step) or operators.is_factory(step.op)
        for step in trace.steps
        if any(value.dtype in _SIGNED for value in step.operands)
    )


def loosened(domain: Domain, roles: Sequence[Role], is_weight: bool) -> Domain:
    """An example's indices may be sorted or distinct by chance, and a kernel must not count on that."""
    if is_weight and all(name in _LOOKUPS for name, _ in roles):  # such as positions, which are in order by design
        return domain
    is_index = all(name in _LOOKUPS + _ACCUMULATIONS and key in ("index", "indices") for name, key in roles)
    if roles and is_index and isinstance(domain, Shuffled | Fixed) and domain.example.numel() > 1:
        return Shuffled(domain.example, may_repeat=domain.example.dtype in _SIGNED)  # the others are masks
    return domain


def as_saved(domain: Domain, example: Tensor, roles: Sequence[Role]) -> Domain:
    """What a forward pass has left for a backward operator is not free: a pool's indices lie in their windows."""
    backward = [(name, key) for name, key in roles if "_backward" in name and "::" not in name]
    is_index = example.dtype in (*_SIGNED, torch.uint8, torch.uint64)
    if any(key == "logsumexp" or (is_index and name not in _INDIFFERENT) for name, key in backward):
        return Fixed(example.clone())
    return Near(example.clone()) if any(key in _SAVED_SCALES for _, key in backward) else domain


def structure(example: Tensor) -> tuple[Callable[[Tensor], Tensor], ...]:
    """What restores the example's triangles of zeros, or its symmetry. Zeros or a constant have them by accident."""
    if example.ndim < 2 or min(example.shape[-2:]) < 3:
        return ()
    below, above = (example[(..., *corner)].flatten()[0].item() for corner in ((2, 0), (0, 2)))
    is_square = example.size(-1) == example.size(-2)
    hints = (Tensor.triu_, below == 0), (Tensor.tril_, above == 0), (_mirror, is_square and below == above)
    found = tuple(restore for restore, may_be in hints if may_be and torch.equal(restore(example.clone()), example))
    return found if found and example.amin() < example.amax() else ()


def _mirror(tensor: Tensor) -> Tensor:
    return tensor.copy_(tensor.triu() + tensor.triu(1).mT)


def _domain(example: Tensor, is_fragile: bool, only_computes: bool) -> Domain:
    if example.numel() == 0 or example.dtype not in (*_DRAWABLE, *_SIGNED, torch.uint8, torch.bool):
        return Fixed(example.clone())
    corner = example[(0,) * example.ndim], example[(-1,) * example.ndim]
    low, high, first, last = torch.stack([*example.aminmax(), *corner]).tolist()
    if example.dtype in _DRAWABLE and not is_fragile:
        may_be = example.numel() > 2 and low < high and {first, last} <= {low, high}
        is_two_valued = may_be and bool(((example == low) | (example == high)).all())
        return TwoValued(low, high, first == high) if is_two_valued else _real(example, low, high)
    if not is_fragile and (example.dtype == torch.bool or (low >= 0 and high == 1 and example.numel() > 2)):
        return TwoValued(0, 1, first == 1)
    if example.dtype in _SIGNED and only_computes and (low, high) != (0, 0):
        return Integers(min(int(max(-low, high, 2)), torch.iinfo(example.dtype).max), bool((example == 0).any()))
    is_sorted = example.ndim == 0 or (example.ndim == 1 and bool((example[1:] >= example[:-1]).all()))  # offsets
    return Fixed(example.clone()) if is_sorted else Shuffled(example.clone())


def _real(example: Tensor, low: float, high: float) -> Real:
    is_masked = not (-_giant(example) < low and high < _giant(example))
    ordinary = example.where(example.abs() < _giant(example), 0) if is_masked else example
    norm = float(torch.linalg.vector_norm(ordinary, dtype=torch.promote_types(example.dtype, torch.float32)))
    scale = norm / math.sqrt(example.numel()) if norm < math.inf else 1.0
    is_fraction = low >= -1 and high <= 1
    bound: Bound = "fraction" if is_fraction else "positive" if low >= 0 else "none"
    return Real(scale, low >= 0, bound, example.clone() if is_masked else None)


def _giant(tensor: Tensor) -> float:
    return min(1e30, torch.finfo(tensor.dtype).max / 2)


def _is_fragile(steps: list[Step]) -> bool:
    """Whether values other than the example's might fail an assertion, or become an index out of range."""
    indexes = any(word in step.name for step in steps for word in _INDEXING)
    return any(step.name in _ASSERTING or _draws_with_odds(step) or (indexes and _truncates(step)) for step in steps)


def _draws_with_odds(step: Step) -> bool:
    return step.name == "bernoulli" and not isinstance(step.arguments.get("p"), float)


def _truncates(step: Step) -> bool:
    source = step.arguments.get("self")
    from_float = isinstance(source, Value) and source.dtype.is_floating_point
    return step.name == "_to_copy" and from_float and step.arguments.get("dtype") in _SIGNED


def _only_computes(step: Step) -> bool:
    if "shift" in step.name or step.name == "pow":
        return False
    return operators.is_pointwise(step.op) or operators.is_view(step.op) or step.name in operators.REDUCTIONS
