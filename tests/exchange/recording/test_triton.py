import pytest
import torch

from burnish import runtime
from burnish.core.plan import Launch

pytest.importorskip("triton")

HEAD = "import triton\nimport triton.language as tl\n"
SCALE = f"""{HEAD}
@triton.jit
def scale(x: torch.Tensor, out, n: int, a: float, BLOCK: tl.constexpr = 16):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n.to(tl.int64)) * a, at < n)
"""


def built(case, *args, **kwargs):
    plan = case.solved(*args, **kwargs)
    runtime.build(plan, case.problem.device)
    return plan


def test_a_launch_with_all_of_tritons_conveniences(task, gpu):
    above = f"""{HEAD}
import os
from triton.language.extra import libdevice
from triton.language import cdiv
from parts import doubled
SHIFT = tl.constexpr(0.5)
DEVICE = triton.runtime.driver.active.get_active_torch_device()
triton.set_allocator(lambda size, alignment, stream: torch.empty(size, device="cuda"))

@triton.heuristics({{"HAS_BIAS": lambda given: given["bias"] is not None}})
@triton.autotune([triton.Config({{"BLOCK": 8}}, num_warps=2)], key=[])
@triton.jit
def rows(x, bias, out, strides, wide: tl.int64, flag, THEN: tl.constexpr, TYPE: tl.constexpr, MODE: tl.constexpr,
         HAS_BIAS: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(wide.dtype == tl.int64 and strides[0].dtype == tl.int32 and flag.dtype == tl.int1)
    at = cdiv(tl.program_id(1), 1) * strides[0] + (tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)) * strides[1]
    value = tl.load(x + at).to(TYPE)
    if HAS_BIAS:
        value += tl.load(bias)
    if MODE == "tanh":
        value = libdevice.tanh(value) + libdevice.exp(value) * math.pi
    tl.store(out + at, THEN(value) + SHIFT)
"""
    parts = f"{HEAD}SHIFT = tl.constexpr(2)\n@triton.jit\ndef doubled(x):\n    return x * SHIFT\n"
    plan = built(
        task(lambda x: (x.tanh() + x.exp() * torch.pi) * 2 + 0.5, torch.rand(3, 16), on=gpu),
        """
        out = torch.empty(3, 16, device=DEVICE)
        grid = lambda meta: (triton.cdiv(16, meta["BLOCK"]), 3)
        rows[grid](x, None, out, x.stride(), 1, True, doubled, TYPE=tl.float32, MODE="tanh")
        return out
        """,
        above,
        parts=parts,
    )
    (launch,) = plan.steps
    assert (launch.kernel.name, launch.grid, launch.kernel.warps) == ("rows_entry", (2, 3), 2)
    assert "import os" not in launch.kernel.source


def test_a_long_loop_is_one_kernel_that_knows_its_alignment(task, gpu):
    plan = built(
        task(lambda x: x * 2, torch.randn(20, 32), on=gpu),
        """
        out = torch.empty_like(x)
        for t in range(20):
            scale[(2,)](x[t], out[t], 32, 2.0, num_stages=2, maxnreg=40)
        return out
        """,
        SCALE,
    )
    (kernel,) = plan.kernels
    assert [step.sizes for step in plan.steps] == [(2 * t, 2 * t) for t in range(20)]
    assert (kernel.stages, kernel.registers) == (2, 40)


def test_a_view_of_another_dtype(task, gpu):
    above = f"""{HEAD}
@triton.jit
def negated(x, out):
    tl.store(out + tl.arange(0, 4), tl.load(x + tl.arange(0, 4)) ^ -2147483648)
"""
    forward = "out = x.new_empty(4); negated[(1,)](x[1:].view(torch.int32), out.view(torch.int32)); return out"
    built(task(lambda x: -x[1:], torch.randn(5), on=gpu), forward, above)


@pytest.mark.parametrize(
    "body",
    [
        "p = x + at; v = tl.load(p); p = out + at; tl.store(p, v + tl.load(p))",
        "tl.atomic_add(val=tl.load(x + at), pointer=out + at)",
        "put(tl.load(x + at), where=shifted(out, at))",
        "p, q = out + at, x + at; p.store(tl.load(p) + tl.load(q).to(x.dtype.element_ty))",
        "p = tl.make_block_ptr(out, (4,), (1,), (0,), (4,), (0,)); tl.store(p, tl.load(p) + tl.load(x + at))",
        "d = tl.make_tensor_descriptor(out, [4], [1], [4]); d.store([0], d.load([0]) + tl.load(x + at))",
        "tl.store(out + at + tl.load(x + at).to(tl.int32) * 0, tl.load(x + at) + 1)\n    if NEVER: tl.store(x, 0)",
    ],
)
def test_what_is_written_is_told_from_what_is_read(task, body):
    above = f"""{HEAD}
@triton.jit
def shifted(pointer, by):
    return pointer + by
@triton.jit
def put(value, where):
    tl.store(where, value + tl.load(where))
@triton.jit
def add(x, out, NEVER: tl.constexpr):
    at = tl.arange(0, 4)
    {body}
"""
    case = task(lambda x: x + 1, torch.randn(4), on="h100")
    plan = case.record("out = torch.ones_like(x); add[(1,)](x, out, False); return out", above)
    (launch,) = (step for step in plan.steps if isinstance(step, Launch))
    assert (launch.tensors, len(launch.resumed)) == ((*plan.inputs, *plan.outputs), 1)


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        ("scale[(1,)](out, x, 4, 2.0)", "scale writes to an input"),
        ("scale[(1,)](x, torch.empty(4), 4, 2.0)", "is given a tensor on cpu"),
        ("scale[(1,)](x, out, 4)", "missing a required argument: 'a'"),
        ("scale[(1,)](x, out, 4, 2.0, BLOK=4)", "no parameter BLOK"),
        ("scale[(0.25,)](x, out, 4, 2.0)", "The grid is (0.25,)"),
        ("triton.autotune([triton.Config({}), triton.Config({})], [])(scale)[(1,)](x, out, 4, 2.0)", "TUNABLE"),
        ("scale[(1,)](TensorDescriptor.from_tensor(x, [4]), out, 4, 2.0)", "tl.make_tensor_descriptor"),
        ("shell[(1,)](out)", "uses the module os. It may use Triton itself"),
    ],
)
def test_a_bad_launch_is_explained(task, forward, words):
    above = f"{SCALE}import os\nfrom triton.tools.tensor_descriptor import TensorDescriptor\n"
    above += "@triton.jit\ndef shell(out):\n    tl.store(out, os.getpid())\n"
    case = task(lambda x: x * 2, torch.randn(4), on="h100")
    assert words in case.refusal(f"out = torch.empty_like(x)\n{forward}\nreturn out", above).reason


def test_triton_is_refused_for_a_cpu(task):
    reason = task(lambda x: x * 2, torch.randn(4)).refusal("scale[(1,)](x, x.clone(), 4, 2.0)", SCALE).reason
    assert "burnish.cpp_kernel" in reason
