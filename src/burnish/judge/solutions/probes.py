"""Situations that a solution will meet in use, and that one plain call never sets up."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, UntypedStorage

from burnish.judge import operators, outcome, timing

_DELAYS = 100  # evictions of the cache, which keep a stream busy for some milliseconds
_KEPT_BYTES = 64 << 20


class EarlierResults:
    """Small ones are kept alive, as a caller may do. Large ones are watched while the solution itself keeps them."""

    def __init__(self) -> None:
        self._kept: list[UntypedStorage] = []
        self._watched: list[tuple[weakref.ref[UntypedStorage], int]] = []

    def add(self, results: Iterable[Tensor]) -> None:
        for storage in (result.untyped_storage() for result in results):
            self._watched.append((weakref.ref(storage), _fingerprint(storage)))
            if sum(kept.nbytes() for kept in (*self._kept, storage)) <= _KEPT_BYTES:
                self._kept.append(storage)

    def have_changed(self) -> bool:
        alive = ((reference(), before) for reference, before in self._watched)
        return any(storage is not None and _fingerprint(storage) != before for storage, before in alive)


class LateInputs:
    """The arguments get their values only after other work on the stream. Until then the floats among them are NaN.

    It holds those values, so it must live until the device is idle.
    """

    def __init__(self, arguments: Sequence[Tensor], busy: timing.Work, attempt: int) -> None:
        floats = [operators.distinct(tensor) for tensor in arguments if tensor.is_cuda and tensor.is_floating_point()]
        self._values = [tensor.clone() for tensor in floats]
        for tensor in floats:
            tensor.fill_(torch.nan)
        torch.cuda.synchronize()
        for _ in range(_DELAYS << 2 * attempt):
            busy()
        self._arrival = torch.cuda.current_stream().record_event()
        for tensor, value in zip(floats, self._values, strict=True):
            tensor.copy_(value)

    def have_arrived(self) -> bool:
        return self._arrival.query()


def _fingerprint(storage: UntypedStorage) -> int:
    return outcome.fingerprint(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))
