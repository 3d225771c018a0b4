"""Lets PyTorch's own operators spend the precision that the user asked for by name, for the length of a call."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch

from burnish.core.precision import Precision


def permitting(granted: Precision) -> AbstractContextManager[Any]:
    """It may be entered any number of times. No flag permits bfloat16, so TF32 is the most that operators get."""
    return _TF32 if granted.tf32_matmul else nullcontext()


class _Tf32:
    """The flags belong to the process, so the first thread to come sets them and the last to leave puts them back."""

    def __init__(self) -> None:
        self._lock, self._inside, self._undo = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                cublas, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
                self._switch_on(cublas, cublas)
                self._switch_on(cudnn, cudnn.conv, cudnn.rnn)  # type: ignore[attr-defined]
            self._inside += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._undo.close()

    def _switch_on(self, older: Any, *newer: Any) -> None:
        """PyTorch has two kinds of flag. Inductor reads the older, which raises while they disagree."""
        before = [owner.fp32_precision for owner in newer]
        if before[0] == "tf32":
            return
        for owner, value in zip(newer, before, strict=True):
            self._undo.callback(_put_back, owner, value)
            owner.fp32_precision = "tf32"
        try:
            _ = older.allow_tf32
        except RuntimeError:
            older.allow_tf32 = True
            self._undo.callback(setattr, older, "allow_tf32", False)


def _put_back(owner: Any, value: str) -> None:
    """A flag that was never set reads as its parent does, and must go on following it."""
    owner.fp32_precision = "none"
    if owner.fp32_precision != value:
        owner.fp32_precision = value


_TF32 = _Tf32()
