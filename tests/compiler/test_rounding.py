"""A product that a compiler fused with a sum in one place, and not in another, would differ from itself."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from compiling import TARGETS, compiled, placed, run

from burnish import runtime
from burnish.core.device import H100
from burnish.core.plan import Launch
from burnish.runtime import gpu


def at_the_peak(x):
    return x == x.amax(-1, keepdim=True)


OF_A_PRODUCT = {
    "a huge log_softmax": lambda y: (y * 1e12).log_softmax(-1).exp(),
    "a huge softmax by hand": lambda y: ((y * 1e12 - (y * 1e12).amax(-1, keepdim=True)) / 2).exp(),
    "above the least": lambda y: (y - y.amin(-1, keepdim=True)).sign(),
    "the least negated": lambda y: (-y.amin() + y).sign(),
    "below the greatest so far": lambda y: (y.cummax(-1).values - y).sign(),
    "each against each": lambda y: (y[0, :, None] - y[0]).sign(),
    "a peak in two loops": lambda y: at_the_peak(y - 1) * y,
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", OF_A_PRODUCT)
def test_a_product_equals_itself(case, target):
    def function(x):
        return OF_A_PRODUCT[case](x * 0.3)

    tensors = placed([torch.randn(40, 70)], target)
    torch.testing.assert_close(run(compiled(function, tensors, target), tensors, target)[0], function(*tensors))


def assembly(function):
    plan = compiled(function, [torch.randn(1, 32)], "interpreter")
    (launch,) = (step for step in plan.steps if isinstance(step, Launch))
    cubin = gpu.build(gpu.job_for(launch, plan, H100), H100)["binary"]
    return Path(cubin).with_suffix(".ptx").read_text()


def test_a_gpu_rounds_a_square_before_it_takes_the_peak_from_it():
    fused = re.compile(r"fma\.rn\.f32\s+%\w+, (%\w+), \1, %")
    assert fused.search(assembly(lambda x: x * x + x.amax()))
    assert not fused.search(assembly(lambda x: x * x - (x * x).amax()))


def through_bfloat16(x):
    return x.bfloat16().float()


@pytest.mark.parametrize("target", TARGETS)
def test_rounding_to_bfloat16_gives_eagers_bits(target):
    tails = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    bits = (torch.arange(-(1 << 15), 1 << 15)[:, None] << 16 | tails).int()
    (x,) = placed([bits.view(torch.float32).flatten()], target)
    (found,), expected = run(compiled(through_bfloat16, [x], target), [x], target), through_bfloat16(x)
    assert torch.equal(found.isnan(), expected.isnan())
    assert torch.equal(found[~x.isnan()].view(torch.int32), expected[~x.isnan()].view(torch.int32))


def test_no_lone_value_is_converted_to_bfloat16():
    assert "cvt.rn.bf16x2.f32" in (text := assembly(through_bfloat16)) and "cvt.rn.bf16.f32" not in text


def test_what_was_loaded_as_bfloat16_or_is_stored_as_it_is_not_rounded_again():
    tensors = [torch.randn(40, 70, dtype=torch.bfloat16)]
    (kernel,) = compiled(lambda x: (x.float() * 3).bfloat16(), tensors, "interpreter").kernels
    assert "bfloat16" not in kernel.source


@pytest.mark.parametrize("arch", ["sm_75", "gfx942"])
def test_a_kernel_that_rounds_in_pairs_builds_on_a_card_that_cannot(arch):
    plan = compiled(lambda x: through_bfloat16(x) * 3, [torch.randn(40, 70)], "interpreter")
    assert "inline_asm" in plan.kernels[0].source
    assert len(runtime.resources(plan, replace(H100, arch=arch))) == 1


def test_a_shared_row_is_read_once_although_it_is_rounded_and_stored():
    def function(a, b):
        y = (a + b).bfloat16()
        return y, y.float() * y.float().square().mean(-1, keepdim=True).rsqrt()

    (kernel,) = compiled(function, [*torch.randn(2, 8, 1 << 17)], "interpreter").kernels
    assert "finish_share" in kernel.source and len(re.findall(r"tl\.load\(in\d", kernel.source)) == 2
