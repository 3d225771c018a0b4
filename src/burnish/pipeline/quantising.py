"""Low-bit weights come first. The rest of the line then takes the quantised twin for the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from burnish.capture import State
from burnish.core.errors import BurnishError, first_line
from burnish.core.report import Listener
from burnish.core.weights import Quantisation
from burnish.pipeline.example import Batch, Example
from burnish.pipeline.options import Options
from burnish.quant.quantiser import quantise
from burnish.quant.twin import layers_of


def quantised(
    model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None, options: Options, listener: Listener | None
) -> tuple[Any, Options]:
    assert options.weights
    example = Example(model, args, kwargs)

    def use(batch: Batch, each: Any) -> Any:
        kwargs = {name: _own(value) for name, value in batch.kwargs.items()}
        results = example.call(each, Batch(tuple(map(_own, batch.args)), kwargs))
        example.restore()  # not before: that would take the calibration's hooks away
        return results

    def calibrating(args: Sequence[Any], each: Any) -> Any:
        try:
            return use(Batch(tuple(args), {}), each)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise BurnishError(f"On the calibration's arguments the model fails with {first_line(error)}.") from error

    own = partial(use, Batch(example.args, example.kwargs))
    calls = [partial(calibrating, each) for each in options.weights.calls]
    with example.borrowed():
        twin, account = quantise(example.model, options.weights, own, listener, calls=calls)
    check_twin(twin, example.model, account)
    return twin, replace(options, weights=None, frozen=True, full_size=example.model, quantisation=account)


def check_twin(twin: Any, model: Any, account: Quantisation) -> None:
    """A function is not copied, so one that holds the model would still call its layers."""
    reached, layers = set(State(twin).modules), layers_of(model)
    if name := next((name for name in account.formats if layers[name].modules[0] in reached), None):
        raise BurnishError(
            f"A function in the model holds {name} or a module around it, so that cannot be quantised. "
            "Make that function a method."
        )


def _own(value: Any) -> Any:
    """The model may write to it, and a backward pass may not keep a tensor of inference mode."""
    return value.clone() if isinstance(value, Tensor) else value
