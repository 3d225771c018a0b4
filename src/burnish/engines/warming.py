"""Does ahead what first calls would: tracing, compiling, recording CUDA graphs, and taking memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from burnish.core.errors import BurnishError
from burnish.engines.dynamo import renew
from burnish.engines.samples import NeedsExample, Sample, borrowed, samples
from burnish.runtime.optimized import Guarded
from burnish.runtime.recipe import Recipe
from burnish.runtime.skipping import unskipped

_CALLS = {"cpu": 2, "cuda": 3}  # the first may only fill a cache, and a CUDA graph is recorded at the second


def warm_up(model: Callable[..., Any], recipe: Recipe, guarded: Guarded | None, /, *args: Any, **kwargs: Any) -> None:
    """Dynamo traces anew under `inference_mode`. A caller who is in neither mode is prepared for both."""
    wants_gradients = torch.is_grad_enabled()
    modes = [False, True] if wants_gradients and not recipe.contract.trains else [torch.is_inference_mode_enabled()]
    given = Sample(args, kwargs) if args or kwargs else None
    call = guarded.twin(unskipped(guarded.engine), recipe.on_miss) if guarded else model
    try:
        for mode in modes:
            with torch.inference_mode(mode):
                for sample in samples(recipe, given):
                    trains = recipe.contract.trains and wants_gradients and not mode
                    with borrowed(model, sample, recipe, sample is not given), torch.set_grad_enabled(trains):
                        for _ in range(_CALLS[recipe.device.kind]):
                            call(*sample.args, **sample.kwargs)
    except NeedsExample as obstacle:
        raise BurnishError(f"Cannot warm up: {obstacle}. Call the model on real arguments in its place.") from None
    renew(guarded.engine if guarded else None)
