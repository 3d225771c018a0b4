"""Layers that hold codes. They compute with the weights that those stand for, and so are what kernels are judged by."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from burnish.core import codes
from burnish.core.formats import Format
from burnish.core.plan import digest
from burnish.quant.activations import ALIGNMENT, FEWEST_ROWS, product
from burnish.quant.rounding import Grid

PANEL = 32  # rows. On a CPU their words lie side by side, so that a vector's lanes are rows.
_MOST_LOOKED_UP = 6  # bits of a small float, whose table then fits a CPU's registers
_MARKED_ROWS = 4
_ROTATIONS = (64, 16, 4, 1)  # sizes of a block, whose roots are powers of two


@dataclass(frozen=True)
class Outline:
    format: Format
    rows: int
    width: int
    is_rotated: bool = False
    mark: str = ""  # of the weights that it was made from
    activations: str | None = None


class Packed(nn.Module):
    """A matrix. Its tensors have the shape (panels, PANEL, groups, ...), whatever their order in memory."""

    words: Tensor
    scales: Tensor
    table: Tensor | None
    other_table: Tensor | None
    overall: Tensor | None
    peaks: Tensor | None  # of its rows, for products in eight bits
    rotation: Tensor | None

    def __init__(
        self, outline: Outline, tensors: Mapping[str, Tensor], dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__()
        self.outline, self.dtype = outline, dtype
        for name in ("words", "scales", "table", "other_table", "overall", "peaks"):
            tensor = tensors.get(name)
            is_cast = tensor is not None and name != "scales" and tensor.is_floating_point()
            self.register_buffer(
                name, None if tensor is None else _laid_out(tensor, dtype if is_cast else None, device)
            )
        is_rotated = outline.is_rotated and outline.width % 4 == 0
        self.register_buffer("rotation", rotation(outline.width, dtype, device) if is_rotated else None, False)

    @staticmethod
    def of(outline: Outline, grid: Grid, chosen: Tensor, dtype: torch.dtype) -> Packed:
        format = outline.format
        tensors = {"words": codes.packed(chosen, format.bits), "scales": _encoded(grid.scales, format)[..., None]}
        if format.fitted == "rows":
            tensors["table"] = grid.levels.table.expand(len(chosen), -1)[:, None]
        fill = (0, 0, 0, 0, 0, -outline.rows % PANEL)
        tensors = {name: F.pad(tensor, fill).unflatten(0, (-1, PANEL)) for name, tensor in tensors.items()}
        if format.rule == codes.TABLE or (format.rule != codes.INTEGER and format.bits <= _MOST_LOOKED_UP):
            tensors.setdefault("table", grid.levels.table[0])
        tensors |= {"other_table": grid.other.table[0]} if grid.other else {}
        tensors |= {"overall": torch.tensor([grid.overall])} if format.scale == "e4m3" else {}
        made = Packed(outline, tensors, dtype, chosen.device)
        if outline.activations and not (len(chosen) % ALIGNMENT or chosen[0].numel() % ALIGNMENT):
            made.peaks = made(made.words).abs().amax(1)
        return made

    def forward(self, after: Tensor, rows: Tensor | None = None) -> Tensor:
        """The matrix, still rotated and with its last group filled up; or only some of its rows."""
        format = self.outline.format

        def part(tensor: Tensor) -> Tensor:
            return tensor if rows is None or tensor.ndim == 1 else tensor[rows // PANEL, rows % PANEL]

        def levels(words: Tensor, table: Tensor | None, bits: int, rule: str) -> Tensor:
            table = None if table is None else part(table)
            return torch.ops.burnish.levels(part(words), table, after.detach(), bits, rule, self.dtype)

        looks_up = format.rule == codes.TABLE or self.words.is_cpu  # a GPU computes a small float sooner
        values = levels(self.words, self.table if looks_up else None, format.bits, format.rule)
        scales = (
            part(self.scales).to(self.dtype)
            if format.scale == "bfloat16"
            else levels(self.scales, None, 8, format.scale)
        )
        if self.other_table is not None:
            values = levels(self.words, self.other_table, format.bits, codes.TABLE).where(scales < 0, values)
            scales = scales.abs()
        matrix = (values * (scales if self.overall is None else scales * self.overall)).flatten(-2)
        return matrix.flatten(0, 1)[: self.outline.rows] if rows is None else matrix

    def dense(self, after: Tensor, rows: Tensor | None = None) -> Tensor:
        """The weights that it stands for."""
        matrix = self(after, rows)[..., : self.outline.width]
        return matrix if self.rotation is None else rotated(matrix, self.rotation.T)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast changes the type that it computes in, and leaves the scales as exact as they were."""
        scales, self.dtype = self.scales, fn(self.words.new_empty(0, dtype=self.dtype)).dtype
        super()._apply(fn, recurse)
        self.scales = scales.to(self.words.device)
        return self

    def extra_repr(self) -> str:
        return f"{self.outline.rows} x {self.outline.width}, {self.outline.format.name}"


class PackedLinear(nn.Module):
    def __init__(self, packed: Packed, bias: Tensor | None, is_transposed: bool = False) -> None:
        super().__init__()
        self.packed, self.bias, self._is_transposed = packed, bias, is_transposed
        self.in_features, self.out_features = packed.outline.width, packed.outline.rows

    @property
    def weight(self) -> Tensor:
        """For a model that reads it itself. That works, but is not fast."""
        dense = self.packed.dense(self.packed.words)
        return dense.T if self._is_transposed else dense

    def forward(self, x: Tensor) -> Tensor:
        x = x if self.packed.rotation is None else rotated(x, self.packed.rotation)
        matrix = self.packed(x)
        spare = matrix.shape[1] - self.in_features
        x, kind = F.pad(x, (0, spare)) if spare else x, self.packed.outline.activations
        # Rounding has no gradient, and autocast has chosen another type.
        is_plain = (torch.is_grad_enabled() and x.requires_grad) or torch.is_autocast_enabled(x.device.type)
        if is_plain or not kind or self.packed.peaks is None or x.numel() // x.shape[-1] < FEWEST_ROWS:
            return F.linear(x, matrix, self.bias)
        y = product(x.reshape(-1, x.shape[-1]), matrix, self.packed.peaks, kind).view(*x.shape[:-1], -1)
        return (y if self.bias is None else y + self.bias).to(x.dtype)


class PackedEmbedding(nn.Module):
    """One that is tied to a linear layer."""

    def __init__(self, packed: Packed) -> None:
        super().__init__()
        self.packed, self.num_embeddings, self.embedding_dim = packed, packed.outline.rows, packed.outline.width

    @property
    def weight(self) -> Tensor:
        return self.packed.dense(self.packed.words)

    def forward(self, tokens: Tensor) -> Tensor:
        # One out of range must not reach the rows that fill up the last panel, or count from the end.
        is_known = (tokens >= 0) & (tokens < self.num_embeddings)
        return self.packed.dense(tokens, tokens.where(is_known, self.num_embeddings + PANEL))


def mark_of(matrix: Tensor) -> str:
    """A digest of some rows. It tells a fine-tuned model from its base, without reading all of either."""
    return digest(matrix[:: -(-len(matrix) // _MARKED_ROWS)].bfloat16().view(torch.int16).tolist())


@cache
def rotation(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A Hadamard matrix with rows of pseudo-random sign, for blocks of a row. Its entries are exact in any float."""
    size = next(size for size in _ROTATIONS if width % size == 0)
    signs = [1 - 2 * ((row * 0x9E3779B1 >> 7).bit_count() % 2) for row in range(size)]
    entries = [[sign * (-1) ** (row & column).bit_count() for column in range(size)] for row, sign in enumerate(signs)]
    with torch.inference_mode(False):
        return (torch.tensor(entries, dtype=torch.float64) / size**0.5).to(device, dtype)


def rotated(x: Tensor, by: Tensor) -> Tensor:
    return (x.reshape(-1, len(by)) @ by).view(x.shape)


def turned(x: Tensor) -> Tensor:
    """By the rotation for its width."""
    return rotated(x, rotation(x.shape[-1], x.dtype, x.device))


def _encoded(scales: Tensor, format: Format) -> Tensor:
    if format.scale == "bfloat16":
        return scales.bfloat16()
    return scales.to(torch.float8_e4m3fn if format.scale == "e4m3" else torch.float8_e8m0fnu).view(torch.uint8)


def _laid_out(tensor: Tensor, dtype: torch.dtype | None, device: torch.device) -> Tensor:
    tensor = tensor.to(device, dtype)
    if device.type != "cpu" or tensor.ndim == 1:
        return tensor.contiguous()
    return tensor.new_empty(tensor.movedim(1, -1).shape).movedim(-1, 1).copy_(tensor)
