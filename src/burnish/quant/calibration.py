"""What a model's layers meet on calibration data."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from burnish.core.errors import BurnishError, first_line, is_out_of_memory
from burnish.core.tree import Flat
from burnish.quant.experts import as_matrix
from burnish.quant.layers import turned
from burnish.quant.quality import Use
from burnish.quant.text import Window
from burnish.quant.twin import Layer

MOST_BYTES = 4 << 30  # of moments at a time. For the rest, the model runs again.

Watcher = Callable[[Layer, Tensor, Tensor], Tensor | None]  # is given a layer's input and its output


def moments(model: nn.Module, layers: Sequence[Layer], uses: Sequence[Use], rotates: bool) -> Iterator[Tensor]:
    """For each layer, the sum of the outer products of its inputs. Zeros for one that is never called."""
    sums: dict[Layer, Tensor] = {}

    def add(layer: Layer, x: Tensor, _: Tensor) -> None:
        x = _rows(x, rotates)
        sums[layer].addmm_(x.T, x)

    for number, layer in enumerate(layers):
        if not sums:
            for later in layers[number:]:
                if sum(each.nbytes for each in sums.values()) < MOST_BYTES:
                    sums[later] = later.matrix.new_zeros([later.matrix.shape[1]] * 2, dtype=torch.float32)
            for use in uses:  # each may end by putting the model back as it was, with no hooks
                with _watching(list(sums), add):
                    use(model)
        yield sums.pop(layer)


def sensitivities(
    model: nn.Module, layers: Sequence[Layer], uses: Sequence[Use], rotates: bool
) -> dict[Layer, tuple[Tensor, Tensor]]:
    """For each row and each column. A weight's squared error, times both, is in proportion to the loss that it causes.

    That is the Fisher information, taken as diagonal and as a product (Martens and Grosse, 2015). No hook sees what
    an expert's matrix meets, so there it comes from the weights' own gradients.
    """
    found = {layer: tuple(layer.weight.new_zeros(n, dtype=torch.float32) for n in layer.shape) for layer in layers}
    calls: list[tuple[Layer, Tensor]] = []
    counts, stacked = dict.fromkeys(layers, 0.0), [layer for layer in layers if layer.stack]

    def note(layer: Layer, x: Tensor, y: Tensor) -> Tensor:
        x = _rows(x.detach(), rotates)
        found[layer][1].add_(x.square().sum(0))
        counts[layer] += len(x)
        calls.append((layer, y if y.requires_grad else y.detach().requires_grad_()))
        return calls[-1][1].clone()  # which the model may change in place

    dice = torch.Generator(layers[0].weight.device).manual_seed(0)
    linear = [layer for layer in layers if not layer.stack]
    for use in uses:
        with _watching(linear, note), _with_gradients(stacked) as weights, torch.enable_grad():
            try:
                probe = _probe(use(model), isinstance(use, Window), dice)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                raise BurnishError(
                    f"A choice among formats needs gradients, which fail with {first_line(error)}."
                ) from error
            if (wanted := [*calls, *zip(stacked, weights, strict=True)]) and probe.requires_grad:
                slopes = torch.autograd.grad(probe, [y for _, y in wanted], materialize_grads=True)
                for (layer, _), slope in zip(wanted, slopes, strict=True):
                    if layer.stack:
                        squares = as_matrix(layer.modules[0], slope).float().square()
                        found[layer][0].add_(squares.sum(1))
                        found[layer][1].add_(squares.sum(0))
                        counts[layer] += float(squares.sum())
                    else:
                        found[layer][0].add_(_rows(slope, False).square().sum(0))
            calls.clear()
    # Where the model lets no gradient through, all rows count alike.
    return {
        layer: (rows if rows.any() else rows + 1, columns / (counts[layer] or 1))
        for layer, (rows, columns) in found.items()
    }


def _probe(results: Any, are_logits: bool, dice: torch.Generator) -> Tensor:
    """A random number, whose gradient's square has the curvature of the loss for its mean."""
    if are_logits:
        drawn = torch.multinomial(results.detach().softmax(-1), 1, generator=dice)[:, 0]
        return F.cross_entropy(results, drawn, reduction="sum")
    floats = (each.float() for each in Flat(results).tensors if each.requires_grad)
    return sum(((each * torch.empty_like(each).normal_(generator=dice)).sum() for each in floats), torch.zeros(()))


def _rows(x: Tensor, rotates: bool) -> Tensor:
    x = x.reshape(-1, x.shape[-1]).float()
    return turned(x) if rotates else x


@contextmanager
def _watching(layers: Sequence[Layer], watcher: Watcher) -> Iterator[None]:
    def hook(layer: Layer, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], y: Tensor) -> Tensor | None:
        return watcher(layer, (*args, *kwargs.values())[0], y)

    with ExitStack() as hooks:
        for layer in layers:
            for module in layer.modules:
                hooks.enter_context(module.register_forward_hook(partial(hook, layer), with_kwargs=True))
        yield


@contextmanager
def _with_gradients(stacked: Sequence[Layer]) -> Iterator[list[Tensor]]:
    """Other parameters with the same memory take the places of the weights, which may be frozen."""
    with ExitStack() as undo:
        for layer in stacked:
            weight, stand_in = layer.weight, nn.Parameter(layer.weight.detach())
            for module in layer.modules:
                undo.callback(setattr, module, layer.stack, weight)
                setattr(module, layer.stack, stand_in)
        yield [layer.weight for layer in stacked]
