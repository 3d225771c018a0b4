"""A plan may come from a file or from a sandbox, so its structure is checked before it runs."""

from __future__ import annotations

from burnish.core.plan import Call, Launch, Plan
from burnish.core.source import formula, malformed
from burnish.runtime import limits, operators


def check(plan: Plan) -> None:
    names = [*plan.names(), *(symbol.name for symbol in plan.symbols)]
    if len(set(names)) < len(names):
        raise malformed("a name is given to two values")
    symbols = {symbol.name: symbol.name for symbol in plan.symbols}
    known = {*plan.inputs, *symbols}
    for step in plan.steps:
        for name in sorted(set(step.reads) - known):
            if name.isidentifier() or not symbols:
                raise malformed(f"{name!r} is read before it is written")
            formula(name, symbols)
        if isinstance(step, Call):
            operators.check(step)
        elif fault := _fault_in_tensors(step, plan) or _fault_in_numbers(step):
            raise malformed(f"kernel {step.kernel.name!r} {fault}")
        else:
            limits.check_launch(step)
        known.update(step.writes)
    if not known.issuperset(plan.outputs) or not set(plan.inputs).intersection(plan.specs).issuperset(plan.weights):
        raise malformed("an output or a weight does not exist")


def _fault_in_tensors(launch: Launch, plan: Plan) -> str | None:
    touched = launch.reads + launch.writes
    if unknown := [name for name in touched if name not in plan.specs]:
        return f"touches {min(unknown)!r}, which has no spec"
    devices = {plan.specs[name].device for name in touched}
    reach = {"cpp": "cpu", "cuda": "cuda"}.get(launch.kernel.language, "")
    if len(devices) > 1 or not all(device.startswith(reach) for device in devices):
        return f"cannot reach tensors on {' and '.join(sorted(devices))}"
    prepared = [*launch.zeroed, *(new for new, _ in launch.resumed)]
    if len(set(prepared)) < len(prepared) or not set(launch.writes).issuperset(prepared):
        return "zeroes or resumes what it does not write, or does so twice"
    for new, old in launch.resumed:
        if old not in launch.reads or plan.specs[old] != plan.specs[new]:
            return f"resumes {old!r}, which is not a read with the spec of {new!r}"
    return None


def _fault_in_numbers(launch: Launch) -> str | None:
    grid = launch.grid
    if isinstance(grid, tuple) and not 1 <= len(grid) <= 3:
        return f"has the grid {grid}, which has not one to three dimensions"
    if any(isinstance(size, int) and not -(2**63) <= size < 2**63 for size in launch.sizes):
        return "is given a number that does not fit in 64 bits"
    if launch.kernel.shared_bytes < 0:
        return "asks for a negative amount of shared memory"
    return None
