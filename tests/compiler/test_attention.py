import math

import pytest
import torch
import torch.nn.functional as F
from compiling import TARGETS, assert_like_eager, check, compiled, left_to_pytorch, placed, run

FUSED = torch.ops.aten._scaled_dot_product_efficient_attention.default


def operands(keys=24, head=256, dtype=torch.float32):
    return [torch.randn(2, length, 2, head, dtype=dtype).transpose(1, 2) for length in (20, keys, keys)]


def plan_of(function, tensors, target):
    return compiled(function, tensors if target == "cuda" else [x.to("meta") for x in tensors], target)


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize("scale", [None, 0.3])
def test_wide_attention_is_two_matmuls(scale, target):
    query, key, _ = tensors = placed(operands(), target)
    key.abs_()
    query[1, 0, 3, 5] = -math.inf
    plan = plan_of(lambda *qkv: FUSED(*qkv, None, False, scale=scale)[0].contiguous(), tensors, target)
    assert not left_to_pytorch(plan)

    def plain(query, key, value):
        scores = query @ key.mT * (scale or 256**-0.5)
        return scores.softmax(-1).masked_fill(scores.isinf().all(-1, keepdim=True), 0) @ value

    assert_like_eager(run(plan, tensors, target), plain, tensors)


@pytest.mark.parametrize(
    "function", [lambda *qkv: FUSED(*qkv, None, True)[:2], lambda *qkv: FUSED(*qkv, None, False, 0.1)[0]]
)
def test_attention_that_draws_or_gives_its_statistics_stays_with_pytorch(function):
    assert left_to_pytorch(plan_of(function, operands(), "interpreter")) == [str(FUSED)]


def keep():
    mask = torch.rand(2, 1, 20, 150) < 0.6
    mask[1, 0, 4] = False
    return mask


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["plain", "causal", "masked", "grouped"])
def test_fused_attention_is_lowered(kind, dtype, target):
    def attention(query, key, value, mask):
        if kind == "grouped":
            return F.scaled_dot_product_attention(query, key[:, :1], value[:, :1], scale=0.1, enable_gqa=True)
        return F.scaled_dot_product_attention(
            query, key, value, mask if kind == "masked" else None, 0, kind == "causal"
        )

    assert not left_to_pytorch(check(attention, [*operands(150, 32, dtype), keep()], target))


@pytest.mark.parametrize(
    "function",
    [
        lambda *qkv: FUSED(*qkv, None, False, 0.0, True)[0],
        lambda *qkv: torch.ops.aten._scaled_dot_product_flash_attention(*qkv, 0.0, True)[0],
        lambda *qkv: torch.ops.aten._scaled_dot_product_cudnn_attention(*qkv, None, False, 0.0, True)[0],
    ],
)
def test_a_gpus_attention_operators_are_lowered(function):
    tensors = operands(20, 32, torch.float16)
    (result,) = run(plan := plan_of(function, tensors, "interpreter"), tensors, "interpreter")
    assert len(plan.kernels) == 1 and not left_to_pytorch(plan)
    assert_like_eager(
        [result.contiguous()], lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True).contiguous(), tensors
    )
