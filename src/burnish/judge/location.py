"""Where the wrong elements of a result lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

Kind = Literal["one", "line", "tail", "head", "later", "border", "periodic", "triangle", "some", "scattered", "all"]

_CHANCE = 1e-3  # a pattern counts when scattered elements would show it less often than this
_MOSTLY = 0.3  # a ReLU or a clamp leaves many elements right by luck
_NEARLY_ALL = 0.9
_LONGEST_PERIOD = 1024


@dataclass(frozen=True)
class Pattern:
    kind: Kind
    words: str  # completes "They lie ..."
    start: int = 0  # for a tail, or for all but a head: the first index or offset that is wrong
    width: int = 0  # of a tail or a head, in indices along its dimension


def unravelled(offset: int, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(offset // math.prod(shape[dim + 1 :]) % size for dim, size in enumerate(shape))


def tally(mask: Tensor) -> int:
    """In blocks, because summing a mask first widens all of it to int64."""
    return sum(int(block.sum()) for block in mask.flatten().split(1 << 26))


def pattern(wrong: Tensor, count: int) -> Pattern:
    """Of a contiguous mask, in which so many are set."""
    if count == wrong.numel():
        return Pattern("all", "everywhere" if count > 1 else "in the only element")
    if count == 1 and wrong.view(-1)[-1]:
        return Pattern("tail", "in the last element", wrong.numel() - 1)
    if count <= 1:
        return Pattern("one", "in one element")
    along = [found for dim in range(wrong.ndim) if (found := _along(wrong, dim, count))]
    flat, plane = _flat(wrong, count), _plane(wrong, count)
    if flat and (len(along) != 1 or flat.start % wrong[0].numel()) and all(each.kind != "periodic" for each in along):
        return flat
    if along:
        first = min(along, key=lambda each: each.kind in ("line", "some"))
        return replace(first, words=", ".join(each.words for each in along))
    if plane:
        return plane
    if count <= _MOSTLY * wrong.numel():
        return Pattern("scattered", "here and there")
    return Pattern("all", "everywhere" if count > _NEARLY_ALL * wrong.numel() else "all over, among right ones")


def _along(wrong: Tensor, dim: int, count: int) -> Pattern | None:
    """What the indices along one dimension have in common."""
    size = wrong.size(dim)
    hit = wrong.view(math.prod(wrong.shape[:dim]), size, -1).any(2).any(0).nonzero().flatten()
    first, last, many = int(hit[0]), int(hit[-1]), len(hit)
    if many == size:
        return None
    noun = "element" if wrong.ndim == 1 else {1: "column", 2: "row"}.get(wrong.ndim - dim)
    one, several = (noun, f"{noun}s") if noun else ("index", "indices")
    of, width = "" if noun else f" of dimension {dim}", last - first + 1
    gap = int(hit.diff().max()) if many > 1 else 0
    is_solid = count * size == width * wrong.numel() and count > 4
    if is_solid or (many > _MOSTLY * width and gap <= max(1, width // 4) and _is_telling(width / size, count, size)):
        extent = one if width == 1 else f"{width} {several}"
        if last == size - 1 and width > size / 2:
            return Pattern("later", f"in all but the first {one if first == 1 else f'{first} {several}'}{of}", first)
        if last == size - 1:
            return Pattern("tail", f"in the last {extent}{of}", first, width)
        if first == 0:
            return Pattern("head", f"in the first {extent}{of}", 0, width)
        return Pattern("line", f"in {one} {first}{of}" if width == 1 else f"in {several} {first} to {last}{of}")
    if not _is_telling(many / size, count, size):
        return None
    if first == 0 and last == size - 1 and gap - 1 == size - many and gap > size / 3:
        return Pattern("border", f"in the first and last {several}{of}")
    for period in range(2, min(size // 3, _LONGEST_PERIOD) + 1) if many > 2 else ():
        if (period <= 16 or period & (period - 1) == 0) and len(phases := (hit % period).unique()) < period:
            share = len(phases) / period
            if many > 0.8 * share * size and _is_telling(share, many, period):
                return Pattern("periodic", f"in {len(phases)} of every {period} {several}{of}")
    return Pattern("some", f"in {many} of the {size} {several}{of}") if count >= 8 * many else None


def _flat(wrong: Tensor, count: int) -> Pattern | None:
    """Most of those from some offset on."""
    total, flat = wrong.numel(), wrong.view(-1)
    row = int(wrong.view(-1, wrong.size(-1)).any(1).byte().argmax()) * wrong.size(-1)
    start = row + int(flat[row : row + wrong.size(-1)].byte().argmax())
    length = total - start
    if wrong.ndim < 2 or count <= _MOSTLY * length or not _is_telling(length / total, count, total):
        return None
    if not flat[-max(1, length // 4) :].any() or (length > 2 * wrong.size(-1) and _skips_columns(wrong, row, start)):
        return None
    if length <= total / 2:
        return Pattern("tail", f"in the last {length} elements, from offset {start} on", start)
    return Pattern("later", f"in all but the first {start} elements", start)


def _skips_columns(wrong: Tensor, row: int, start: int) -> bool:
    """Whether what is right before the first wrong element is right in all later rows too."""
    return start > row and not wrong.view(-1, wrong.size(-1))[:, : start - row].any()


def _plane(wrong: Tensor, count: int) -> Pattern | None:
    """Shapes in the last two dimensions: a triangle, or all that is outside a rectangle."""
    if wrong.ndim < 2 or min(wrong.shape[-2:]) < 3:
        return None
    hit = wrong.view(-1, *wrong.shape[-2:]).any(0)
    height, width = hit.shape
    for side, other in (("above", torch.tril), ("below", torch.triu)):
        if height == width and _is_telling(0.6, count, 1) and not other(hit).any():
            return Pattern("triangle", f"{side} the diagonal")
    for y, x in ((0, 0), (height // 2, width // 2)):
        (top, bottom), (left, right) = _right_run(hit[:, x], y), _right_run(hit[y], x)
        share = (bottom - top) * (right - left) / hit.numel()
        if share and not hit[top:bottom, left:right].any() and _is_telling(1 - share, count, hit.numel()):
            if top or left:
                return Pattern("border", "on the border of the last two dimensions") if share > 0.25 else None
            if share > 0.25 and 2 * bottom > height and 2 * right > width:
                return Pattern("tail", f"in the last {height - bottom} rows and the last {width - right} columns")
            if hit.count_nonzero() > _MOSTLY * hit.numel():
                return Pattern("later", f"in all but the first tile of {bottom} by {right}")
    return None


def _right_run(line: Tensor, at: int) -> tuple[int, int]:
    """The bounds of the run of right elements around an index. It is empty when that one is wrong."""
    hits = line.nonzero().flatten()
    before, after = hits[hits < at], hits[hits >= at]
    stop = int(after[0]) if len(after) else len(line)
    return (at, at) if stop == at else (int(before[-1]) + 1 if len(before) else 0, stop)


def _is_telling(share: float, count: int, ways: int) -> bool:
    """Whether so many elements would hardly all fall into this share of the places, in any of so many ways."""
    return share**count * ways < _CHANCE or (share * count <= 1 and share**count * ways < 30 * _CHANCE)
