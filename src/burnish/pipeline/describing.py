"""The parts of a report that say what ran, and on which terms."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from burnish.core.device import Device
from burnish.core.errors import first_line
from burnish.core.origin import text_at
from burnish.core.plan import Call, Plan, Spec
from burnish.core.precision import Precision
from burnish.core.problem import Problem
from burnish.core.report import Anatomy, Operation, RegionReport
from burnish.core.roofline import work
from burnish.core.source import described
from burnish.core.tree import Flat
from burnish.core.verdict import Verdict
from burnish.judge import TOO_LITTLE_MEMORY
from burnish.pipeline.example import Example
from burnish.pipeline.options import Options
from burnish.runtime import operators


@contextmanager
def dispensable(what: str, notes: list[str]) -> Iterator[None]:
    """A fault in describing a run must not cost its result."""
    try:
        yield
    except Exception as error:
        notes.append(f"The report lacks {what}, because of {first_line(error)}.")


def unjudged(regions: Iterable[RegionReport]) -> str:
    """A note, or nothing. The plan is right without those kernels, but may be far slower."""
    if count := sum(region.reason == TOO_LITTLE_MEMORY for region in regions):
        return (
            f"For lack of memory to judge kernels, PyTorch keeps {count} of the regions. Free some, and optimise again."
        )
    return ""


def model_name(model: Callable[..., Any]) -> str:
    """Such as "Encoder in speech.py"."""
    named: Any = model if inspect.isroutine(model) else type(model)
    code = getattr(named if inspect.isroutine(model) else getattr(named, "forward", None), "__code__", None)
    name = getattr(named, "__name__", "A model")
    is_pytorchs = str(getattr(named, "__module__", "")).startswith("torch.")
    return f"{name} in {Path(code.co_filename).name}" if code and not is_pytorchs else name


def arguments(example: Example) -> tuple[str, ...]:
    return tuple(described(Spec.of(tensor)) for tensor in Flat((example.args, example.kwargs)).tensors)


def flags(options: Options, device: Device) -> dict[str, str]:
    """Burnish's own, and those of PyTorch's that bear on the times."""
    found: dict[str, object] = {
        "budget": f"{options.seconds:g} s",
        "frozen": options.frozen,
        "train": options.train or None,
        "memory": options.memory,
        "precision": options.precision,
        "force": options.force,
        "max-autotune": options.max_autotune,
        "rewrites": options.rewrites,
        "stored solutions": options.uses_solutions,
        "on miss": options.on_miss,
        "llm": options.llm.name if options.llm else None,
        "skip padding": options.skip_padding,
        "ray": bool(options.ray),
        "architecture": device.arch,
    }
    if device.kind == "cuda":
        precision = Precision.current()
        found |= {"TF32 matmul": precision.tf32_matmul, "TF32 convolution": precision.tf32_convolution}
        found["cudnn.benchmark"] = torch.backends.cudnn.benchmark
    else:
        found["threads"] = device.cores
    found["deterministic"] = torch.are_deterministic_algorithms_enabled()
    shown = {name: ("off", "on")[value] if isinstance(value, bool) else value for name, value in found.items()}
    return {name: str(value) for name, value in shown.items() if value is not None}


def anatomy(problem: Problem, winner: Plan | None = None, verdict: Verdict | None = None) -> Anatomy:
    reference = problem.reference
    calls = [step for step in reference.steps if isinstance(step, Call)]
    operations = tuple(_operation(call, reference) for call in calls if not call.is_view)
    kernels = winner.kernels if winner else ()
    return Anatomy(reference.key, operations, work(reference, problem.precision), kernels, verdict)


def without_winner(whole: Anatomy | None) -> Anatomy | None:
    return whole and replace(whole, kernels=(), verdict=None)


def why_left(problem: Problem) -> str:
    """Why the compiler did not take the one call that it is made of."""
    plan, device = problem.reference, problem.device
    (call,) = (step for step in plan.steps if isinstance(step, Call))
    specs = [plan.specs.get(name) for name in plan.names()]
    reasons = {
        "It is a custom operator, and Burnish cannot see into it.": not operators.is_builtin(call),
        "It draws random numbers, which must stay PyTorch's own.": call.draws,
        "It writes to an argument.": bool(operators.mutated(call)),
        "It only checks its arguments.": not call.writes,
        "It takes or gives a value that is no tensor of a known shape.": None in specs,
        "It works on a tensor of another device.": any(spec and spec.device != str(device) for spec in specs),
    }
    otherwise = "The compiler has no lowering for this operator with these arguments."
    return next((reason for reason, applies in reasons.items() if applies), otherwise)


def _operation(call: Call, plan: Plan) -> Operation:
    results = "; ".join(described(plan.specs.get(name)) for name in call.writes)
    return Operation(call.op, results, str(call.origin), text_at(call.origin))
