"""Chooses a matrix's levels and scales, and rounds to them. Each group's clipping is searched."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.core.codes import INTEGER
from burnish.core.formats import Format

_BLOCK = 1 << 20  # weights that are searched at once
_CLIPPINGS = 12
_REFITS, _ROUNDS = 2, 6  # of a learned table against its scales, and of k-means in each
_BENDS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6)  # the cube's share of a curve
_LARGEST_E4M3 = 448.0


@dataclass(frozen=True)
class Levels:
    """A table for all rows, or one for each."""

    table: Tensor  # (1 or rows, codes)
    usable: Tensor  # the codes that may be chosen
    is_integer: bool = False

    @cached_property
    def _ranked(self) -> tuple[Tensor, Tensor]:
        values, order = self.table[:, self.usable].sort(stable=True)
        return ((values[:, 1:] + values[:, :-1]) / 2).contiguous(), self.usable[order]

    def nearest(self, ratios: Tensor) -> Tensor:
        """The code for each of (rows, n) numbers."""
        if self.is_integer:
            return (ratios.round() + self.table.shape[1] // 2).clamp_(self.usable[0], self.usable[-1]).long()
        bounds, codes = self._ranked
        places = torch.searchsorted(bounds[0] if len(bounds) == 1 else bounds, ratios.contiguous())
        return codes.expand(len(ratios), -1).gather(1, places)

    def values(self, codes: Tensor) -> Tensor:
        return self.table.expand(len(codes), -1).gather(1, codes)

    def of_rows(self, rows: slice) -> Levels:
        return self if len(self.table) == 1 else replace(self, table=self.table[rows])


@dataclass(frozen=True)
class Grid:
    """The values that each weight of a matrix may take."""

    levels: Levels
    other: Levels | None  # for a negative scale, whose size alone then counts
    scales: Tensor  # (rows, groups), each exact in its type
    overall: float  # by which all scales are multiplied

    def rounded(self, weights: Tensor, groups: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
        """The codes of (rows, groups, n) weights, and what they stand for."""
        scales = self.scales[:, groups, None]
        sizes = (scales.abs() if self.other else scales) * self.overall
        ratios = (weights / sizes).nan_to_num_(0.0, 0.0, 0.0).flatten(1)
        codes = self.levels.nearest(ratios)
        codes, values = codes.view_as(weights), self.levels.values(codes).view_as(weights)
        if self.other:
            others = self.other.nearest(ratios)
            codes = others.view_as(weights).where(scales < 0, codes)
            values = self.other.values(others).view_as(weights).where(scales < 0, values)
        return codes, values * sizes

    def of_rows(self, rows: slice) -> Grid:
        return replace(self, levels=self.levels.of_rows(rows), scales=self.scales[rows])


def in_groups(matrix: Tensor, format: Format) -> Tensor:
    """In float32, with zeros to fill up the last."""
    group = format.group_in(matrix.shape[-1])
    return F.pad(matrix.float(), (0, -matrix.shape[-1] % group)).unflatten(-1, (-1, group))


def blocks(weights: Tensor) -> Iterator[slice]:
    count = max(1, (_BLOCK << 5 * weights.is_cuda) // weights[0].numel())
    return (slice(start, start + count) for start in range(0, len(weights), count))


def grid_for(weights: Tensor, format: Format, dtype: torch.dtype, importance: Tensor | None = None) -> Grid:
    """For weights `in_groups`. Errors count by the `importance` of their columns. Levels are exact in `dtype`."""
    importance = torch.ones_like(weights[0]) if importance is None else importance

    def levels(table: Tensor) -> Levels:
        usable = torch.tensor([code for code in range(1 << format.bits) if code not in format.unused])
        exact = table.to(torch.bfloat16 if format.fitted else dtype).to(dtype).float()
        return Levels(exact.to(weights.device), usable.to(weights.device), format.rule == INTEGER)

    own = levels(torch.tensor([format.values]))
    other = levels(torch.tensor([format.other_levels])) if format.other_levels else None
    top = float(own.table[:, own.usable].abs().max())
    overall = float(weights.abs().max() / top / _LARGEST_E4M3) if format.scale == "e4m3" else 1.0
    overall = float(torch.tensor(overall).bfloat16()) or 1.0

    def searched(levels: Levels, rows: slice = slice(None)) -> tuple[Grid, float]:
        start, part = Grid(levels, other, weights[rows, :, 0], overall), weights[rows]
        found = [_best_scales(part[at], start.of_rows(at), format, importance) for at in blocks(part)]
        return replace(start, scales=torch.cat([scales for scales, _ in found])), sum(error for _, error in found)

    if format.fitted == "cubic":
        line, some = own.table / top, next(blocks(weights))
        curves = [levels((1 - bend) * line + bend * line**3) for bend in _BENDS]
        own = min(curves, key=lambda curve: searched(curve, some)[1])
    grid = searched(own)[0]
    for _ in range(_REFITS if format.fitted == "rows" else 0):
        tables = [_clustered(weights[at], grid.of_rows(at), importance) for at in blocks(weights)]
        kept = replace(grid, levels=levels(torch.cat(tables)))
        found = [_best_scales(weights[at], kept.of_rows(at), format, importance, True)[0] for at in blocks(weights)]
        grid = replace(kept, scales=torch.cat(found))
    return grid


def _best_scales(
    weights: Tensor, grid: Grid, format: Format, importance: Tensor, keeps: bool = False
) -> tuple[Tensor, float]:
    """And their error. With `keeps`, the grid's own compete."""
    factors = importance.sqrt() / (float(weights.abs().max()) or 1)  # so that no square leaves the range of floats

    def error(scales: Tensor) -> Tensor:
        return replace(grid, scales=scales).rounded(weights)[1].sub_(weights).mul_(factors).square_().sum(-1)

    offers = [*[grid.scales] * keeps, *_offers(weights, grid, format)]
    least, best = torch.stack(list(map(error, offers))).min(0)
    return torch.stack(offers).gather(0, best[None])[0], float(least.sum())


def _offers(weights: Tensor, grid: Grid, format: Format) -> Iterator[Tensor]:
    """A group's largest weight goes to the largest level, or beyond. With a signed scale, to its side too."""

    def peak(values: Tensor) -> Tensor:
        return values.gather(-1, values.abs().argmax(-1, keepdim=True))[..., 0]

    for sign, levels in ((1, grid.levels), (-1, grid.other)):
        if levels is None:
            continue
        ideal = peak(weights) / peak(levels.table[:, levels.usable])[:, None] / grid.overall
        if format.scale == "e8m0":
            exponents = ideal.abs().log2().round()
            yield from (torch.exp2((exponents + step).clamp(-126, 127)) for step in (0, 1, -1))
            continue
        ideal = sign * ideal.abs() if grid.other or format.scale == "e4m3" else ideal
        least, most = {2: (0.3, 1.0), 3: (0.55, 1.1)}.get(format.bits, (1 - 4 / 2**format.bits, 1 + 2 / 2**format.bits))
        most = 1.5 if format.scale == "e4m3" else most  # FP4's two largest levels lie so far apart
        for factor in (1.0, *torch.linspace(least, most, _CLIPPINGS).tolist()):
            if format.scale == "e4m3":
                yield (ideal * factor).clamp(-_LARGEST_E4M3, _LARGEST_E4M3).to(torch.float8_e4m3fn).float()
            else:
                yield (ideal * factor).bfloat16().float()


def _clustered(weights: Tensor, grid: Grid, importance: Tensor) -> Tensor:
    """A table for each row, by k-means on what its weights are of their scales."""
    scales, levels = grid.scales[..., None], grid.levels
    ratios = (weights / scales).nan_to_num_(0.0, 0.0, 0.0).flatten(1)
    shares = ((scales / (float(scales.abs().max()) or 1)) ** 2 * importance).flatten(1)
    for _ in range(_ROUNDS):
        codes, table = levels.nearest(ratios), levels.table.expand(len(weights), -1)
        sums, totals = (torch.zeros_like(table).scatter_add_(1, codes, each) for each in (ratios * shares, shares))
        levels = replace(levels, table=(sums / totals).where(totals > 0, table))
    return levels.table
