"""The functions whose kernels are mutated. No size is a multiple of a vector or a tile."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from burnish.capture import trace
from burnish.compiler import Compiler, assemble, partition
from burnish.core.device import H100, Device
from burnish.core.plan import Plan
from burnish.core.problem import Problem, Region


def rms_norm(x, w):
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype) * w


def functions() -> dict:
    """The examples are positive, as KernelBench's are, which hides the most."""
    rand, integers = torch.rand, torch.randint
    return {
        "softmax": (lambda x: x.softmax(-1), [rand(7, 77)]),
        "logsumexp of columns": (lambda x: x.logsumexp(0), [rand(71, 19)]),
        "layer norm": (lambda x, w, b: functional.layer_norm(x, (45,), w, b), [rand(11, 45), rand(45), rand(45)]),
        "bfloat16 RMS norm": (rms_norm, [rand(9, 51).bfloat16(), rand(51).bfloat16()]),
        "standard deviation": (lambda x: x.std(1), [rand(5, 43, 7)]),
        "maximum of columns": (lambda x: x.amax(0), [rand(101, 19)]),
        "argmin": (lambda x: x.argmin(1), [rand(13, 53)]),
        "linear, GELU": (lambda *xwb: functional.gelu(functional.linear(*xwb)), [rand(21, 45), rand(19, 45), rand(19)]),
        "matmul, row maximum": (lambda a, b: (a @ b).amax(1), [rand(19, 37), rand(37, 21)]),
        "max pool": (lambda x: functional.max_pool2d(x, 3, 2, 1), [rand(1, 3, 9, 11)]),
        "padded difference": (lambda x: functional.pad(x, (2, 1))[:, 3:] - x.flip(1), [rand(5, 37)]),
        "transposed gate": (lambda x, y: functional.leaky_relu(x.t() - 0.5) * y.sigmoid(), [rand(19, 23), rand(19)]),
        "concatenation": (lambda x, y: torch.cat([x.tanh(), y.clamp(-1.5, 2.5)], 1), [rand(7, 13), rand(7, 22)]),
        "masked mean": (lambda x, m: torch.where(m, x, 0).sum(1) / 39, [rand(11, 39), rand(11, 39) < 0.5]),
        "embedding": (lambda w, i: functional.embedding(i, w) * 1.5, [rand(17, 21), integers(17, (23,))]),
        "integer division": (lambda n: n // 7 + n % 3, [integers(100, (9, 35)).int()]),
    }


@dataclass(frozen=True)
class Subject:
    name: str
    language: str
    problem: Problem
    plan: Plan
    inputs: list[Tensor]


def subjects(language: str, device: Device) -> list[Subject]:
    """On a CPU, Triton kernels are made for an H100 and run in the interpreter."""
    torch.manual_seed(0)
    target = H100 if (language, device.kind) == ("triton", "cpu") else device
    found = []
    for name, (function, inputs) in functions().items():
        reference = moved(trace(function, *inputs), target)
        parts = partition(reference, target)
        problems = [Problem(part.reference, target) for part in parts if isinstance(part, Region)]
        plan = assemble(reference, parts, {each.reference.key: Compiler().propose(each)[0].plan for each in problems})
        inputs = [tensor.to(str(device)) for tensor in inputs]
        found.append(Subject(name, language, Problem(moved(reference, device), device), moved(plan, device), inputs))
    return found


def moved(plan: Plan, device: Device) -> Plan:
    return replace(plan, specs={name: replace(spec, device=str(device)) for name, spec in plan.specs.items()})
