"""Lets `functools.lru_cache` remember answers about things that have no hash, such as plans."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from burnish.core.problem import Problem

T = TypeVar("T")


@dataclass(frozen=True)
class Keyed(Generic[T]):
    key: Hashable
    value: T = field(compare=False)


def keyed(problem: Problem) -> Keyed[Problem]:
    """A problem's own key leaves out the names of its values and the number of its device."""
    return Keyed((problem.key, problem.device, *problem.reference.names()), problem)
