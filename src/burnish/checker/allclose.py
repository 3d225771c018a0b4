"""KernelBench's own rule: five draws of the problem's inputs, the seed's weights, and `allclose`."""

from __future__ import annotations

import torch
from torch import Tensor

from burnish.checker.instance import SEED, Instance, draw, seeded
from burnish.checker.solution import Solution
from burnish.checker.source import Source
from burnish.core.assessment import Limits
from burnish.core.device import Device
from burnish.judge import memory, outcome
from burnish.judge.fault import Fault
from burnish.judge.reference import Reference, Signature
from burnish.judge.solutions import Conditions, Decided, Stage

_DRAWS = 5


def passes(source: Source, solution: Solution, device: Device, limits: Limits) -> bool | None:
    """None when there is too little memory to tell. The modules stay in the mode in which they are built."""
    instance = Instance.build(source, {}, device, is_eval=False)
    assert instance.construction
    example, where = instance.example, instance.construction.device
    with seeded(SEED, device, where):
        definition = source.define({})
    try:
        with example.borrowed():
            solution.built(instance.construction)
            reference = Reference(example.model, example.args, example.kwargs)
            stage = Stage(reference, {}, Conditions(), device, limits)
            stage.admit(solution.entrant)
            return all(
                _is_close(stage, solution, Signature.of(draw(definition, SEED + 1 + number, device, where), {})[1])
                for number in range(_DRAWS)
            )
    except Decided as decided:
        return False if decided.verdict.status == "rejected" else None
    except Fault as fault:
        return None if fault.cause == "memory" else False


def _is_close(stage: Stage, solution: Solution, tensors: list[Tensor]) -> bool:
    """As there, the solution runs second: on the inputs as the reference left them, with other random numbers."""
    reference = stage.reference
    if [tensor.shape for tensor in tensors] == [argument.shape for argument in reference.arguments]:
        for argument, tensor in zip(reference.arguments, tensors, strict=True):
            memory.fill(argument, tensor)
    tensors.clear()
    expected = outcome.values(reference.call(reference.model))
    reference.seed = int(torch.randint(1 << 31, ()))
    stage.make_room_for(expected)
    act, _ = stage.perform(solution.entrant, "timed", may_compile=True)
    results = stage.outputs(solution.entrant)
    for name, wanted in expected.items():
        facts, tolerance = act.form.get(name, {}), 1e-2 if wanted.itemsize < 4 else 1e-4
        fits = facts.get("type") == "float" or (facts.get("shape"), facts.get("dtype")) == _kind(wanted)
        if not (fits and torch.allclose(wanted, results[name], rtol=tolerance, atol=tolerance)):
            return False
    return True


def _kind(tensor: Tensor) -> tuple[str, str]:
    return str(tuple(tensor.shape)), str(tensor.dtype)
