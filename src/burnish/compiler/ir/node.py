"""What every node of the IR shares: it is immutable, and equal nodes are one object."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar
from weakref import WeakValueDictionary

if TYPE_CHECKING:
    from burnish.compiler.ir.index import Axis

N = TypeVar("N", bound="Node")


class Interned(type):
    """Makes equality a test of identity, so that common subexpressions are found as they are built."""

    _nodes: ClassVar[WeakValueDictionary[tuple[Any, ...], Node]] = WeakValueDictionary()

    def __call__(cls, *fields: Any) -> Any:
        # By its text a NaN equals itself, and the two zeros differ.
        key = (cls, *(repr(field) if isinstance(field, float) else field for field in fields))
        node = cls._nodes.get(key)
        if node is None:
            node = cls._nodes.setdefault(key, super().__call__(*fields))
            _ = node.free  # found now, while the children's are known, so that it never recurses
        return node


class Node(metaclass=Interned):
    @property
    def children(self) -> tuple[Node, ...]:
        return ()

    def rebuilt(self, new: Callable[[Any], Any]) -> Node:
        """This node over `new(child)` for each child, simplified."""
        return self

    @cached_property
    def free(self) -> frozenset[Axis]:
        """The axes along which it varies."""
        return frozenset().union(*(child.free for child in self.children))


def walk(
    roots: Iterable[Node], children: Callable[[Any], Iterable[Node]] = lambda node: node.children
) -> Iterator[Node]:
    """Each node once, after its children."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((child, False) for child in reversed(list(children(node))))


def find(roots: Iterable[Node], kind: type[N]) -> list[N]:
    return [node for node in walk(roots) if isinstance(node, kind)]


def rewrite(root: N, rule: Callable[[Any], Node | None]) -> N:
    """Rebuilds from the leaves up. `rule` gives a node's replacement, or None to keep it."""
    done: dict[Node, Any] = {}
    for node in walk([root]):
        changed = any(done[child] is not child for child in node.children)
        rebuilt = node.rebuilt(done.__getitem__) if changed else node
        replacement = rule(rebuilt)
        done[node] = rebuilt if replacement is None else replacement
    return done[root]


def replace_nodes(root: N, replacements: Mapping[Any, Node]) -> N:
    """Puts each replacement where its key stood in `root` as it is now, and looks no further inside either."""
    done: dict[Node, Any] = dict(replacements)
    for node in walk([root], lambda node: () if node in replacements else node.children):
        if node not in done:
            changed = any(done[child] is not child for child in node.children)
            done[node] = node.rebuilt(done.__getitem__) if changed else node
    return done[root]
