"""The names under which the store keeps measurements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from burnish.core.plan import digest
from burnish.core.problem import Proposer


@cache
def source() -> str:
    """Burnish is known by its source, not its number: an edit to the judge or the compiler outdates what they said."""
    return digest([path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))])


def pytorch() -> str:
    return f"{torch.__version__} for CUDA {torch.version.cuda}" if torch.version.cuda else str(torch.__version__)


def versions() -> str:
    return digest(source(), pytorch())


def search_key(attempts: str, force: bool, policy: type, proposers: Sequence[Proposer]) -> str:
    """It starts with the key of its attempts, since it must not outlive them."""
    return f"{attempts}/{digest(force, policy.__name__, [proposer.name for proposer in proposers])}"
