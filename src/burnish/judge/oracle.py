"""The truth: a function run in float64, one operator at a time.

The function itself runs on its ordinary tensors, so it sees the dtypes, `finfo` constants and random numbers that it
always sees. Each storage that it fills gets a float64 shadow, and each operator runs a second time on the shadows.
A view is the same view of the shadow, which makes aliasing and mutation come out right with no more ado.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from burnish.core.errors import is_out_of_memory
from burnish.judge import attention, operators, piecewise, widened
from burnish.judge.internals import Mode, OpOverload
from burnish.judge.operators import Arguments
from burnish.judge.rounding import Rounding


class Oracle(Mode):
    """Run a function inside it, then ask for the `truth` of its results. A `rounding` disturbs every operator.

    An operator on more than a `block` of elements runs in pieces on the shadows, if it can. Unless memory `is_short`
    only attention does, whose scores may be far larger than any tensor.
    """

    def __init__(self, rounding: Rounding | None = None, block: int | None = None, is_short: bool = True) -> None:
        super().__init__()
        self._rounding, self._block, self._cuts_all = rounding, block, bool(block) and is_short
        self._shadows: WeakKeyDictionary[UntypedStorage, tuple[torch.dtype, Tensor]] = WeakKeyDictionary()
        self._promised: WeakKeyDictionary[UntypedStorage, Callable[[], None]] = WeakKeyDictionary()

    def truth(self, tensor: Tensor) -> Tensor:
        """In float64; for integers and masks, what follows from float64."""
        shadow = self._shadow(tensor)
        return tensor.detach().to(_wide(tensor.dtype)) if shadow is None else shadow

    def handle(self, op: OpOverload, arguments: Arguments) -> Any:
        operands = operators.tensors(arguments)
        if operators.is_view(op) or operators.is_factory(op):
            return op(**arguments)
        if not all(map(operators.is_plain, operands)):  # such as the nested tensors of a padded batch
            return op(**(self._rounding.jostled(op, arguments) if self._rounding else arguments))
        draws = operators.draws(op, arguments)
        # Pieces need the result's shape.
        is_ahead = self._cuts_all and not draws and not operators.written(op, arguments)
        result = op(**arguments) if is_ahead else None
        with operators.generators_at(draws):  # so that the ordinary run draws the same numbers
            wide = self._run_wide(op, arguments, operands, result)
        result = result if is_ahead else op(**arguments)
        if wide is None:
            return result
        if isinstance(result, float | int):  # `item`: the function goes on from the true number
            return wide
        for narrow, shadow in _paired(result, wide):
            is_new = operators.is_plain(narrow) and all(_storage(narrow) is not _storage(old) for old in operands)
            if is_new and narrow.shape == shadow.shape and _wide(narrow.dtype) == _wide(shadow.dtype):
                if self._rounding and operators.is_backward(op):
                    self._rounding.store(op, shadow, narrow.dtype)
                self._keep(narrow, shadow)
        if operators.is_fused_attention(op) and isinstance(result, tuple) and isinstance(wide, Tensor):
            self._promise_logsumexp(result[1], arguments)
        return result

    def _promise_logsumexp(self, saved: Tensor | None, arguments: Arguments) -> None:
        """It costs half an attention, and only a backward pass reads it. So its shadow is made when first asked for."""
        query = arguments["query"]
        if saved is None or not saved.numel() or attention.rows_of(saved, query).shape != query.shape[:-1]:
            return
        self._start_shadow(saved)
        rows, rounding = attention.rows_of(self.truth(saved), query), self._rounding
        wide, dtype, block = operators.mapped(Tensor, self.truth, arguments), query.dtype, self._block

        def fill() -> None:
            with rounding.standing_for(dtype) if rounding else nullcontext():
                found = piecewise.attended(attention.logsumexp, wide, block) if block else attention.logsumexp(wide)
            rows.copy_(found)

        self._promised[_storage(saved)] = fill

    def _run_wide(self, op: OpOverload, arguments: Arguments, operands: list[Tensor], ordinary: Any) -> Any:
        """The operator's result on the shadows, or None when the ordinary result is as good."""
        has_shadow = any(self._shadow(operand) is not None for operand in operands)
        inexact = [operand.dtype for operand in operands if operators.is_inexact(operand.dtype)]
        can_widen = widened.has_form(op) and not operators.is_random(op, arguments)  # draws depend on the dtype
        may_round = inexact and can_widen and operators.name(op) not in operators.EXACT
        is_open = operators.leaves_ties_open(op, arguments) or operators.name(op) == "threshold_backward"
        if not (has_shadow or may_round or (self._rounding and is_open)):
            return None
        targets = operators.tensors([arguments[key] for key in operators.written(op, arguments)])
        for target in targets:
            if self._shadow(target) is None:
                self._start_shadow(target)
        try:
            if can_widen:
                deciding = inexact[:1] if operators.is_backward(op) else inexact  # not the saved statistics
                run = partial(self._run_promoted, op, dtype=max(deciding, key=_precision, default=torch.float32))
                if self._block and operators.is_fused_attention(op):
                    return piecewise.attended(run, arguments, self._block)
                if self._block and isinstance(ordinary, Tensor):
                    return piecewise.filled(run, op, arguments, ordinary, self._block)
                return run(arguments)
        except Exception as error:  # mostly for want of a float64 kernel; any other fault shows again below
            if is_out_of_memory(error):
                raise
        return self._run_narrow(op, arguments, targets)

    def _run_promoted(self, op: OpOverload, arguments: Arguments, dtype: torch.dtype) -> Any:
        wide = operators.mapped(torch.dtype, _wide, operators.mapped(Tensor, self.truth, arguments))
        if "half_to_float" in wide:
            wide["half_to_float"] = False
        if operators.name(op) in ("_to_copy", "copy"):
            return _cast(op, arguments, wide)
        op, wide = widened.plain_attention(op, wide)
        return self._rounding.run(op, wide, dtype) if self._rounding else widened.kernel(op)(**wide)

    def _run_narrow(self, op: OpOverload, arguments: Arguments, targets: list[Tensor]) -> Any:
        """In its own dtype, on the truth so far."""
        copies = {id(tensor): self._narrowed(tensor) for tensor in operators.tensors(arguments)}
        result = op(**operators.mapped(Tensor, lambda tensor: copies[id(tensor)], arguments))
        for target in targets:
            if target.shape == copies[id(target)].shape:
                self.truth(target).copy_(copies[id(target)])
        return result

    def _narrowed(self, tensor: Tensor) -> Tensor:
        shadow = self._shadow(tensor)
        if shadow is None:
            return tensor
        copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
        operators.distinct(copy).copy_(operators.distinct(shadow))
        return copy

    def _shadow(self, tensor: Tensor) -> Tensor | None:
        if not operators.is_plain(tensor) or _storage(tensor) not in self._shadows:
            return None
        dtype, flat = self._shadows[_storage(tensor)]
        if fill := self._promised.pop(_storage(tensor), None):
            fill()
        if dtype != tensor.dtype.to_real() or flat.numel() * dtype.itemsize != _storage(tensor).nbytes():
            return None  # its bits are being read as another type, or it was resized
        if tensor.is_complex():
            flat = flat[: flat.numel() // 2 * 2].view(torch.complex128)
        view = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return view.conj() if tensor.is_conj() else view

    def _start_shadow(self, tensor: Tensor) -> None:
        real = tensor.dtype.to_real()
        flat = operators.whole_storage(tensor.conj() if tensor.is_conj() else tensor).view(real)
        self._shadows[_storage(tensor)] = real, flat.to(_wide(real), copy=True)

    def _keep(self, narrow: Tensor, shadow: Tensor) -> None:
        if shadow.dtype == _wide(narrow.dtype) and _layout(shadow) == _layout(narrow) and not narrow.is_complex():
            self._shadows[_storage(narrow)] = narrow.dtype, operators.whole_storage(shadow)
        else:
            if self._shadow(narrow) is None:  # several gradients may lie in one allocation
                self._start_shadow(narrow)
            operators.distinct(self.truth(narrow)).copy_(shadow[tuple(map(slice, operators.distinct(narrow).shape))])


def _paired(result: Any, wide: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """By position, since one may have None for a gradient that nobody asked for where the other has a tensor."""
    if isinstance(result, Tensor) and isinstance(wide, Tensor):
        yield result, wide
    elif isinstance(result, tuple | list) or isinstance(wide, tuple | list):
        sides = [side if isinstance(side, tuple | list) else [side] for side in (result, wide)]
        for pair in zip(*sides, strict=False):
            yield from _paired(*pair)


def _cast(op: OpOverload, arguments: Arguments, wide: Arguments) -> Tensor:
    """A cast that narrows is part of the function, so the truth keeps it."""
    if "src" in arguments:
        source, target = getattr(arguments["src"], "dtype", torch.float64), arguments["self"].dtype
    else:
        source, target = arguments["self"].dtype, arguments.get("dtype") or arguments["self"].dtype
    result = op(**wide)
    widens = source.is_floating_point and source.itemsize < target.itemsize
    if target.is_floating_point and source != target and not widens:
        result.copy_(result.to(target))
    return result


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def _precision(dtype: torch.dtype) -> float:
    return -torch.finfo(dtype).eps


def _storage(tensor: Tensor) -> UntypedStorage:
    return tensor.untyped_storage()


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.stride(), tensor.storage_offset(), _storage(tensor).nbytes() // tensor.itemsize
