"""Whether a mutant changes the function, decided with none of the judge's draws, truth or budget.

It runs beside the unmutated kernel on many inputs. Both sum in the same order, so they can be compared exactly.
"""

import math
import os
import random
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

import burnish
from burnish.core.device import Device
from burnish.core.plan import Plan
from burnish.judge.bands import Bands
from burnish.runtime import Executable

RUNS = 120
ROUNDING = 4  # ulps of the largest result: a difference up to that is no change
PLAIN = 10_000  # and after one of that size no more runs are needed
SPECIALS = (math.nan, math.inf, -math.inf, 0.0)


class Referee:
    """Served by a worker, since a mutant may crash."""

    environment: ClassVar = {
        "PYTHONPATH": os.pathsep.join(
            [*(str(Path(file).parents[1]) for file in (__file__, burnish.__file__)), os.environ.get("PYTHONPATH", "")]
        ).rstrip(os.pathsep)
    }

    def __init__(self, device: Device) -> None:
        self._device = device
        self._expected: dict[tuple[str, int], tuple[Tensor, ...]] = {}
        torch.set_num_threads(1)

    def change(self, original: Plan, mutant: Plan, examples: list[Tensor]) -> str | None:
        """How the two differ. Memory around the tensors holds NaN, so stray reads have an effect."""
        bands = Bands()
        right, mutated = (Executable(plan, self._device, allocator=bands.allocate) for plan in (original, mutant))
        inputs = [bands.allocate(each.shape, each.stride(), each.dtype, self._device) for each in examples]
        worst = 0.0
        for run in range(RUNS):
            for index, (tensor, example) in enumerate(zip(inputs, examples, strict=True)):
                tensor.copy_(draw(example, run, index))
            if (original.key, run) not in self._expected:
                self._expected[original.key, run] = tuple(result.cpu().clone() for result in right(*inputs))
            pairs = zip(mutated(*inputs), self._expected[original.key, run], strict=True)
            worst = max(worst, *(distance(result.cpu(), expected) for result, expected in pairs))
            if worst > PLAIN:
                return f"other results in run {run}"
            if trespass := bands.trespass():
                return trespass
        return f"results differ by up to {worst:.0f} ulps of the largest" if worst > ROUNDING else None


def draw(example: Tensor, run: int, index: int) -> Tensor:
    """Floats take any scale and centre. In some runs they are whole numbers, or hold special values."""
    dice, generator = random.Random(run * 100 + index), torch.Generator().manual_seed(run * 100 + index)
    uniform = torch.rand(example.shape, generator=generator)
    if example.dtype == torch.bool:
        return uniform < dice.choice([0.0, 0.1, 0.5, 0.9, 1.0])
    if example.dtype == torch.int64:  # indices
        return (uniform * (int(example.max()) + 1)).long()
    if not example.is_floating_point():
        return ((uniform - 0.5) * 10 ** dice.uniform(1, 9)).long()
    values = torch.randn(example.shape, generator=generator) + dice.choice([0, 0, 0, 3, -3, 30, -30])
    values = values.round() if run % 5 == 3 else values
    values *= dice.choice([1, 10 ** dice.uniform(-5, 4)])
    if run % 5 == 4:
        values[uniform < dice.choice([0.003, 0.03, 0.3, 1.0])] = dice.choice(SPECIALS)
    return values


def distance(result: Tensor, expected: Tensor) -> float:
    """In ulps of the largest result. Integers, NaN and infinities must be the same."""
    differs = (result != expected) & ~(result.isnan() & expected.isnan())
    if not differs.any():
        return 0.0
    if not expected.is_floating_point():
        return math.inf
    ulp = torch.finfo(expected.dtype).eps * expected.double().nan_to_num(0, 0, 0).abs().max()
    return float(((result.double() - expected.double())[differs].abs() / ulp).nan_to_num(math.inf).max())
