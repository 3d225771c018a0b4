"""GPTQ (Frantar et al., 2022): each column is rounded in turn, and the later ones make up for its error."""

from __future__ import annotations

import torch
from torch import Tensor

from burnish.quant.rounding import Grid

DAMPING = 0.01  # of the mean diagonal
_BLOCK = 128  # columns, whose errors reach the rest in one matmul


def codes_for(weights: Tensor, grid: Grid, moments: Tensor) -> Tensor:
    """For weights in groups, and the second moments of their inputs. The columns that matter most go first."""
    rows, _, group = weights.shape
    order = moments.diagonal().argsort(descending=True, stable=True)
    spread = _spread(moments[order][:, order])
    columns = weights.flatten(1).T[order].contiguous()
    codes = torch.empty_like(columns, dtype=torch.uint8)
    groups = (order // group).tolist()
    for start in range(0, len(columns), _BLOCK):
        stop = min(start + _BLOCK, len(columns))
        for at in range(start, stop):
            code, value = grid.rounded(columns[at].view(rows, 1, 1), slice(groups[at], groups[at] + 1))
            codes[at] = code.flatten()
            columns[at].sub_(value.flatten()).div_(spread[at, at])  # from here on it holds its error
            columns[at + 1 : stop].addr_(spread[at, at + 1 : stop], columns[at], alpha=-1)
        columns[stop:].addmm_(spread[start:stop, stop:].T, columns[start:stop], alpha=-1)
    return codes[order.argsort()].T.reshape(weights.shape)


def _spread(moments: Tensor) -> Tensor:
    """The upper Cholesky factor of their inverse. Too little text leaves them singular, and calls for more damping."""
    moments = moments / moments.diagonal().mean().clamp(min=torch.finfo(torch.float32).tiny)
    identity = torch.eye(len(moments), device=moments.device)
    for damping in (DAMPING, 10 * DAMPING, 100 * DAMPING):
        lower, fault = torch.linalg.cholesky_ex((moments + damping * identity).flip(0, 1))
        if not fault:
            return torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True)
    return identity
