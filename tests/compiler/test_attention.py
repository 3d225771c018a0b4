import math

import pytest
import torch
from compiling import TARGETS, assert_like_eager, compiled, left_to_pytorch, placed, run

FUSED = torch.ops.aten._scaled_dot_product_efficient_attention.default


def operands(keys=24, head=256, dtype=torch.float32):
    return [torch.randn(2, length, 2, head, dtype=dtype).transpose(1, 2) for length in (20, keys, keys)]


def plan_of(function, tensors, target):
    return compiled(function, tensors if target == "cuda" else [x.to("meta") for x in tensors], target)


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize("scale", [None, 0.3])
def test_wide_attention_is_spelled_in_matmuls(scale, target):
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
    ("tensors", "function"),
    [
        (operands(head=128), lambda *qkv: FUSED(*qkv, None, False)[0]),
        (operands(keys=1030), lambda *qkv: FUSED(*qkv, None, False)[0]),
        (operands(dtype=torch.float16), lambda *qkv: FUSED(*qkv, None, False)[0]),
        (operands(), lambda *qkv: FUSED(*qkv, None, True)[:2]),
        (operands(), lambda *qkv: FUSED(*qkv, None, False, 0.1)[0]),
        (operands(), lambda *qkv: FUSED(*qkv, None, False, 0.0, True)[0]),
        (operands(), lambda q, k, v: FUSED(q, k, v, q[..., :24], False)[0]),
    ],
)
def test_any_other_attention_stays_with_pytorch(tensors, function):
    assert left_to_pytorch(plan_of(function, tensors, "interpreter")) == [str(FUSED)]
