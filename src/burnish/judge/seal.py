"""Notices any change to a function's inputs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from burnish.judge import operators, outcome

_SMALL = 1 << 22  # bytes


class Seal:
    """Large tensors leave a fingerprint. Small ones, which may be a thousand, are copied and compared all at once."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        plain = [(index, tensor) for index, tensor in enumerate(tensors) if operators.is_plain(tensor)]
        owners = {tensor.untyped_storage(): index for index, tensor in reversed(plain)}
        self._sizes = {index: storage.nbytes() for storage, index in owners.items()}
        self._small = [
            index
            for index, size in self._sizes.items()
            if size <= _SMALL and tensors[index].device == plain[0][1].device
        ]
        self._copy = torch.cat(self._bytes()) if self._small else None
        self._prints = {index: outcome.fingerprint(tensors[index]) for index in self._sizes.keys() - self._small}

    def broken(self) -> int | None:
        """The position of a tensor that has changed."""
        tensors = self._tensors
        changed = [index for index, size in self._sizes.items() if tensors[index].untyped_storage().nbytes() != size]
        if not changed and self._copy is not None and not torch.equal(torch.cat(now := self._bytes()), self._copy):
            pairs = zip(self._small, now, self._copy.split([len(part) for part in now]), strict=True)
            changed = [index for index, one, other in pairs if not torch.equal(one, other)]
        changed += [index for index, before in self._prints.items() if outcome.fingerprint(tensors[index]) != before]
        return min(changed, default=None)

    def _bytes(self) -> list[Tensor]:
        return [operators.whole_storage(self._tensors[index]).view(torch.uint8) for index in self._small]
