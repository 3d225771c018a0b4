"""Small plans with kernels written by hand, for the tests of the runtime and the search."""

import pytest
import torch

from burnish.core.device import H100, Device
from burnish.core.plan import Call, Kernel, Launch, Plan, Ref, Spec

CPU = Device.of("cpu")


def spec(*shape, dtype=torch.float32, device="cpu"):
    return Spec(shape, torch.empty(shape, device="meta").stride(), dtype, str(torch.empty(0, device=device).device))


def call(op, *args, to=(), **kwargs):
    """Strings among the arguments name values."""
    args = tuple(Ref(arg) if isinstance(arg, str) else arg for arg in args)
    return Call(f"aten.{op}", args, kwargs, (to,) if isinstance(to, str) else to)


def cpp(name, body):
    """The body sees its first three tensors as `a`, `b` and `c`."""
    source = f"""#include <stdint.h>
#define a ((float*)tensors[0])
#define b ((float*)tensors[1])
#define c ((float*)tensors[2])
extern "C" int {name}(void* const* tensors, const int64_t* sizes, int threads) {{ {body}; return 0; }}
"""
    return Kernel(name, "cpp", source)


def triton(name, parameters, *lines, **options):
    head = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n\n"
    body = "".join(f"    {line}\n" for line in lines)
    return Kernel(name, "triton", f"{head}@triton.jit\ndef {name}({parameters}):\n{body}", **options)


ADD = {
    "cpp": cpp("add", "for (int i = 0; i < 32; ++i) c[i] = a[i] + b[i]"),
    "triton": triton("add", "a, b, c", "i = tl.arange(0, 32)", "tl.store(c + i, tl.load(a + i) + tl.load(b + i))"),
}


class Target:
    """A language with a place to run it: C++, Triton in the interpreter, or Triton on a card."""

    def __init__(self, language, where):
        self.language, self.where = language, where
        self.device = H100 if (language, where) == ("triton", "cpu") else Device.of(where)

    def add(self, left, right, to):
        return Launch(ADD[self.language], (left, right), (to,))

    def plan(self, inputs, steps, outputs, weights="", **specs):
        """Values are 4 x 8 floats unless a spec is given."""
        names = [*inputs, *(name for step in steps for name in step.writes)]
        specs = dict.fromkeys(names, self.spec(4, 8)) | specs
        return Plan(tuple(inputs), tuple(steps), tuple(outputs), specs, tuple(weights))

    def spec(self, *shape, dtype=torch.float32):
        return spec(*shape, dtype=dtype, device=self.where)

    def randn(self, *shape):
        return torch.randn(shape or (4, 8), device=self.where)


TARGETS = [
    pytest.param(("cpp", "cpu"), id="cpp"),
    pytest.param(("triton", "cpu"), id="interpreter"),
    pytest.param(("triton", "cuda"), id="triton", marks=pytest.mark.gpu),
]
