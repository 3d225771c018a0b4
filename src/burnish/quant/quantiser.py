"""From a model and the user's wishes to its quantised twin, and an account of what that cost."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from burnish.core.errors import BurnishError, QualityError
from burnish.core.formats import Format, format_of
from burnish.core.report import Listener, Progress
from burnish.core.weights import Loss, Quantisation, Weights
from burnish.quant import calibration, gptq, quality
from burnish.quant.layers import PANEL, Outline, Packed, mark_of, turned
from burnish.quant.quality import Use
from burnish.quant.rounding import blocks, grid_for, in_groups
from burnish.quant.text import windows
from burnish.quant.twin import Layer, bytes_of, layers_of, twin_of
from burnish.quant.widths import Offer, ladder


def quantise(
    model: Any,
    wishes: Weights,
    example: Use | None = None,
    listener: Listener | None = None,
    reading: Callable[[nn.Module], nn.Module] | None = None,
    calls: Sequence[Use] = (),
) -> tuple[nn.Module, Quantisation]:
    """The `example` stands in for a text that was not given, and `calls` for a calibration that is none.

    A `reading` of the twin adds a loss of its own.
    """
    if not wishes.formats and not (reading and wishes.text is not None):
        raise BurnishError(
            "With no format, `Weights` only measures a `kv_cache` on its `text`. Give those, or a format."
        )
    formats = [format_of(each) for each in wishes.formats]
    layers = _chosen_layers(model, wishes) if formats else []
    device = (layers[0].weight if layers else next(model.parameters())).device
    count = sum(layer.shape.numel() for layer in layers) or 1
    least = sum(min(_bits(layer, format) for format in formats) for layer in layers) / count
    if wishes.bits is not None and least > wishes.bits:
        raise BurnishError(f"These formats need {least:.3f} bits a weight or more, and the limit is {wishes.bits:g}.")
    text = None if wishes.text is None else windows(wishes.text, model, wishes.tokenizer, device, "text")
    learns_from_example = wishes.calibration is None and (wishes.method == "gptq" or len(formats) > 1)
    if learns_from_example and not example:
        raise BurnishError("GPTQ, and a choice among formats, learn from a text. Give `calibration`.")
    uses = [example] if example and learns_from_example else calls
    if wishes.calibration is not None and not calls:
        uses = windows(wishes.calibration, model, wishes.tokenizer, device, "calibration text")

    @cache
    def measured(rung: int) -> tuple[nn.Module, Loss | None]:
        tell(Progress("quantise", "measuring the loss"))
        twin = twin_of(model, {name: offer.packed for name, offer in rungs[rung].items()}) if layers else model
        return twin, quality.loss_on(text, model, reading(twin) if reading else twin) if text else None

    def breach(rung: int) -> str | None:
        return wishes.breach(loss) if (loss := measured(rung)[1]) else None

    tell = listener or (lambda _: None)
    with torch.inference_mode(False), torch.no_grad():
        rungs = ladder(_offers(model, layers, formats, wishes, uses, tell))
        sizes = [sum(offer.bits for offer in rung.values()) / count for rung in rungs]
        rung = sum(size <= (wishes.bits or size) for size in sizes[1:])
        if fault := breach(rung):
            where = f"At {sizes[rung]:.2f} bits a weight" if layers else "With that cache"
            raise QualityError(f"{where}, {fault}. Allow more bits, or raise the limit.")
        if wishes.bits is None:
            rung = bisect_left(range(rung), True, key=lambda lower: not breach(lower))
        twin, loss = measured(rung)
        error = quality.error_on(example, model, twin) if example and not text else None
    names = {name: offer.packed.outline.format.name for name, offer in rungs[rung].items()}
    costs = sizes[rung], bytes_of(model), bytes_of(twin), loss, error
    return twin, Quantisation(names, wishes.method, wishes.rotate, wishes.activations, *costs, learns_from_example)


def packed(
    matrix: Tensor, format: Format, rotates: bool = False, moments: Tensor | None = None, activations: str | None = None
) -> Packed:
    """By GPTQ, given the `moments` of its inputs."""
    if max(map(abs, format.values)) > torch.finfo(matrix.dtype).max:
        raise BurnishError(f"The format {format.name!r} has a level that {matrix.dtype} cannot hold.")
    weights = in_groups(turned(matrix.float()) if rotates else matrix, format)
    if moments is None or not moments.any():
        grid = grid_for(weights, format, matrix.dtype)
        codes = torch.cat([grid.of_rows(at).rounded(weights[at])[0].byte() for at in blocks(weights)])
    else:
        moments = F.pad(moments, (0, weights[0].numel() - len(moments)) * 2)
        shares = moments.diagonal().view_as(weights[0]) / moments.diagonal().mean()
        grid = grid_for(weights, format, matrix.dtype, shares + gptq.DAMPING)
        codes = gptq.codes_for(weights, grid, moments)
    return Packed.of(
        Outline(format, len(matrix), matrix.shape[1], rotates, mark_of(matrix), activations), grid, codes, matrix.dtype
    )


def _chosen_layers(model: Any, wishes: Weights) -> list[Layer]:
    if not isinstance(model, nn.Module):
        raise BurnishError("`weights` needs a module. A function does not say which of its tensors are weights.")
    layers = layers_of(model)
    for pattern in [wishes.keep] if isinstance(wishes.keep, str) else wishes.keep:
        modules = [module for name, module in model.named_modules() if fnmatchcase(name, pattern)]
        named = {id(each) for name, each in model.named_parameters() if fnmatchcase(name, pattern)}
        if not (modules or named):
            raise BurnishError(
                f"The pattern {pattern!r} of layers to keep matches none of the model's whole names. "
                "Let * stand for the rest."
            )
        kept = named | {id(each) for module in modules for each in module.parameters()}
        layers = {name: layer for name, layer in layers.items() if id(layer.weight) not in kept}
    if not layers:
        lack = f"no plain linear layer of {PANEL} x {PANEL} or more{' beside those to keep' * bool(wishes.keep)}"
        raise BurnishError(f"The model has nothing to quantise: {lack}.")
    for name, layer in layers.items():
        if layer.weight.is_meta or not layer.weight.isfinite().all():
            fault = (
                "is on the meta device" if layer.weight.is_meta else "holds NaN or infinity, for which no code stands"
            )
            raise BurnishError(f"The weight of {name or 'the model'} {fault}. Mend it, or name the layer in `keep`.")
    return list(layers.values())


def _offers(
    model: nn.Module,
    layers: Sequence[Layer],
    formats: Sequence[Format],
    wishes: Weights,
    uses: Sequence[Use],
    tell: Callable[[Progress], None],
) -> Mapping[str, list[Offer]]:
    stakes = calibration.sensitivities(model, layers, uses, wishes.rotate) if len(formats) > 1 else {}
    linear = [layer for layer in layers if not layer.stack and wishes.method == "gptq"]
    all_moments = calibration.moments(model, linear, uses, wishes.rotate)

    def offer(layer: Layer, format: Format, moments: Tensor | None) -> Offer:
        # Experts multiply by their weights themselves, so their inputs can be neither turned nor rounded.
        rotates, activations = (False, None) if layer.stack else (wishes.rotate, wishes.activations)
        made, loss = packed(layer.matrix, format, rotates, moments, activations), 0.0
        if layer in stakes:
            (rows, columns), errors = stakes[layer], made.dense(made.words).float() - layer.matrix.float()
            errors = turned(errors) if rotates else errors
            if moments is None or not moments.any():
                loss = float(rows @ errors**2 @ columns)
            else:  # GPTQ's errors cancel, which the diagonal does not see
                loss = float(rows @ (errors @ moments * errors).sum(1) * columns.sum() / moments.trace())
        return Offer(made, _bits(layer, format), loss)

    offers = {}
    for number, layer in enumerate(layers):
        moments = next(all_moments) if layer in linear else None
        tell(Progress("quantise", layer.name, number / len(layers)))
        if moments is not None and not moments.isfinite().all():
            raise BurnishError(f"NaN or infinity reaches {layer.name or 'the model'} during calibration.")
        offers[layer.name] = [offer(layer, format, moments) for format in formats]
    return offers


def _bits(layer: Layer, format: Format) -> float:
    return layer.shape.numel() * format.stored_bits(layer.shape[1])
