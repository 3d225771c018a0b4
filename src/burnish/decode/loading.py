"""From a decoder's bundle to the decoder."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish import engines
from burnish.core import folders
from burnish.decode.decoder import Decoder, most
from burnish.decode.limits import check_model
from burnish.decode.saving import read_limits
from burnish.decode.step import Stepper
from burnish.runtime.bundle import PARTS, Place
from burnish.runtime.optimized import original


def load(path: Place, lm: Any, device: str | None = None, check: bool = False) -> Decoder:
    check_model(lm := original(lm))
    limits, (first, second) = read_limits(path), (folders.standing(Path(path)) / name for name in PARTS)
    step = engines.load(first, Stepper(lm, limits.kv_cache), device=device, check=check)
    stepper = original(step)  # with the bundle's quantised weights, if it has any
    prefill = engines.load(second, stepper, device=device, check=check)
    # A bundle's plans for several devices may differ in these.
    limits = replace(limits, max_batch=most(step, "batch"), chunk=most(prefill, "length"))
    return Decoder(stepper.lm, limits, step, prefill)
