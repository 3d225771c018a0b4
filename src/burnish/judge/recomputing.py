"""An order for a graph's steps that holds little at once, because it runs some of them again."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Generic, TypeVar

Node = TypeVar("Node", bound=Hashable)


@dataclass(frozen=True)
class Graph(Generic[Node]):
    sources: Mapping[Node, Collection[Node]]  # what each reads, in an order in which they can run
    sizes: Mapping[Node, int]

    def order(self, share: int, once: Collection[Node] = ()) -> list[Node]:
        """In stretches that make about a `share` each. What only far stretches read is made again there, if it pays."""
        stretches = list(self._stretches(share))
        home = {node: number for number, stretch in enumerate(stretches) for node in stretch}
        kept, order = set(once), []
        for number, stretch in enumerate(stretches):
            reaches = {node: {home[reader] for reader in self._readers[node]} - {number} for node in stretch}
            far = {node for node, reach in reaches.items() if reach and number + 1 not in reach}
            entering = {source for node in stretch for source in self.sources[node] if home[source] < number}
            dropped = far if self._size(far) > self._size(entering) else set()
            kept.update(node for node, reach in reaches.items() if reach and node not in dropped)
            made: set[Node] = set()
            for node in stretch:
                order += sorted(self._missing(node, made, kept), key=self._places.__getitem__)
        return order

    def releases(self, order: Sequence[Node]) -> list[list[Node]]:
        """For each step of an order, what is no longer needed after it."""
        needed: set[Node] = set()
        found = []
        for node in reversed(order):
            found.append([each for each in (node, *self.sources[node]) if each not in needed])
            needed.discard(node)
            needed.update(self.sources[node])
        return found[::-1]

    def holdings(self, order: Sequence[Node]) -> Iterator[int]:
        """For each step of an order, the size of all that is held while it runs."""
        held = 0
        for node, released in zip(order, self.releases(order), strict=True):
            yield held + self.sizes[node]
            held += self.sizes[node] - self._size(released)

    def _stretches(self, share: int) -> Iterator[list[Node]]:
        """Each ends where the least is handed on, as between two layers."""
        nodes = list(self.sources)
        made = [0, *accumulate(map(self.sizes.__getitem__, nodes))]
        changes = [0] * (len(nodes) + 1)
        for node in nodes:
            for before, after in pairwise(map(self._places.__getitem__, (node, *self._readers[node]))):
                if made[after] - made[before + 1] <= share:
                    changes[before + 1] += self.sizes[node]
                    changes[after + 1] -= self.sizes[node]
        handed_on, start = list(accumulate(changes)), 0
        while start < len(nodes):
            last = max(start + 1, bisect_right(made, made[start] + share) - 1)
            first = min(last, max(start + 1, bisect_left(made, made[start] + share // 2)))
            end = min(range(last, first - 1, -1), key=handed_on.__getitem__)
            yield nodes[start:end]
            start = end

    def _missing(self, node: Node, made: set[Node], kept: set[Node]) -> list[Node]:
        """The node, and all that must run again for it. They count as `made` from here on."""
        found = [node]
        made.add(node)
        for each in found:
            sources = [source for source in self.sources[each] if source not in made and source not in kept]
            made.update(sources)
            found += sources
        return found

    def _size(self, nodes: Collection[Node]) -> int:
        return sum(map(self.sizes.__getitem__, nodes))

    @cached_property
    def _places(self) -> dict[Node, int]:
        return {node: place for place, node in enumerate(self.sources)}

    @cached_property
    def _readers(self) -> dict[Node, list[Node]]:
        readers: dict[Node, list[Node]] = {node: [] for node in self.sources}
        for node, sources in self.sources.items():
            for source in sources:
                readers[source].append(node)
        return readers
