import math
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from compiling import TARGETS, check, compiled, left_to_pytorch, placed, run, traced
from torch.testing import assert_close

from burnish.compiler import masks
from burnish.core.plan import Symbol, op_names

LENGTH = 48
MASKS = {
    "nothing": lambda query, key: query >= 0,
    "future": lambda query, key: key <= query,
    "past": lambda query, key: key >= query,
    "window": lambda query, key: (key <= query) & (key > query - 9),
    "mildly": lambda query, key: (key > query) * -8.0,
    "one head's future": lambda query, key: torch.stack([key <= query, key <= query + 1]),
}


def attention(hides):
    def function(query, key, value):
        place = torch.arange(LENGTH, device=query.device)
        mask = MASKS[hides](place[:, None], place).expand(2, 2, LENGTH, LENGTH)
        mask = mask.to(query.dtype) if mask.is_floating_point() else mask
        return F.scaled_dot_product_attention(query, key, value, mask)

    return function


def operands(dtype=torch.float32):
    return [torch.randn(2, 2, LENGTH, 32, dtype=dtype) for _ in range(3)]


@pytest.mark.parametrize("target", [TARGETS[0], TARGETS[2]])
@pytest.mark.parametrize("hides", MASKS)
def test_only_a_mask_that_says_nothing_new_is_dropped(hides, target):
    tensors = placed(operands(torch.bfloat16 if target == "cuda" else torch.float32), target)
    names = op_names(traced(attention(hides), tensors, target))
    assert ("arange" not in names) == (hides in ("nothing", "future"))
    assert "bmm" not in names, "attention fell apart"
    assert not left_to_pytorch(check(attention(hides), tensors, target))


def test_the_mask_of_many_layers_is_worked_out_once(monkeypatch):
    def layers(x):
        place = torch.arange(LENGTH)
        mask = place[:, None] >= place
        for _ in range(3):
            x = F.scaled_dot_product_attention(x, x, x, mask)
        return x

    masks._hidden_by.cache_clear()
    monkeypatch.setattr(masks, "value_of", worked_out := Mock(wraps=masks.value_of))
    assert "arange" not in op_names(traced(layers, operands()[:1], "cpp"))
    assert worked_out.call_count == 1


@pytest.mark.parametrize("target", [TARGETS[0], TARGETS[2]])
def test_a_transposed_mask_that_hides_a_whole_row_gives_zeros_there(target):
    def function(query, key, value, keep):
        return F.scaled_dot_product_attention(query, key, value, keep.T)

    keep = (torch.rand(LENGTH, LENGTH) < 0.7).index_fill(1, torch.tensor(5), False)
    tensors = placed([*operands(torch.bfloat16), keep], target)
    assert not run(compiled(function, tensors, target), tensors, target)[0][:, :, 5].any()


@pytest.mark.parametrize("target", [TARGETS[0], TARGETS[2]])
def test_a_mask_of_whole_rows_gives_zeros_there_and_keeps_pytorchs_choice_of_kernel(target):
    def function(query, key, value, keep):
        return F.scaled_dot_product_attention(query, key, value, keep[:, None].expand(LENGTH, LENGTH))

    def kernels(function):
        return [name for name in op_names(traced(function, tensors, target)) if "attention" in name]

    tensors = placed([*operands(torch.bfloat16), torch.arange(LENGTH) % 3 > 0], target)
    (result,) = run(compiled(function, tensors, target), tensors, target)
    assert_close(result, function(*tensors), atol=0.02, rtol=0.02)
    assert not result[:, :, ::3].any()
    assert kernels(function) == kernels(lambda *given: F.scaled_dot_product_attention(*given[:3]))


def test_a_mask_of_data_or_of_chance_stays():
    def function(query, key, value, bias):
        drawn = torch.rand(LENGTH, LENGTH) * 0
        return [F.scaled_dot_product_attention(query, key, value, mask) for mask in (bias, drawn)]

    plan = traced(function, [*operands(), torch.zeros(LENGTH, LENGTH)], "cpp")
    assert [len(step.reads) for step in plan.steps if "attention" in step.op] == [4, 4]


@pytest.mark.parametrize(("hidden", "is_dropped"), [(-math.inf, True), (-65504.0, True), (-1000.0, False)])
def test_cudnns_stand_in_for_false_hides(hidden, is_dropped):
    def function(query, key, value):
        bias = torch.full((2, 2, LENGTH, LENGTH), hidden, dtype=query.dtype)
        return torch.ops.aten._scaled_dot_product_cudnn_attention(query, key, value, bias.triu(1), False)[0]

    call = traced(function, operands(torch.bfloat16), "interpreter").steps[-1]
    assert (len(call.reads), call.kwargs.get("is_causal", False)) == ((3, True) if is_dropped else (4, False))


@pytest.mark.parametrize("target", [TARGETS[0], TARGETS[2]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("first", [0, 1])
def test_a_mask_of_padding_is_read_for_one_query(first, dtype, target):
    def function(query, key, value, is_real):
        place = torch.arange(LENGTH, device=query.device)
        mask = (place[:, None] + 0 >= first) & is_real[:, None, None] | (place == 0)
        return F.scaled_dot_product_attention(query, key, value, mask)

    tensors = placed([*operands(dtype), torch.rand(2, LENGTH) < 0.5], target)
    plan = traced(function, tensors, target)
    assert (plan.specs[plan.steps[-1].reads[-1]].strides[2] == 0) == (first == 0)
    assert_close(run(plan, tensors, target)[0], function(*tensors))
    assert not left_to_pytorch(check(function, tensors, target))


def test_a_mask_is_narrowed_at_every_size():
    def function(query, key, value, is_real):
        mask = (torch.arange(query.shape[2])[:, None] >= 0) & is_real[:, None, None]
        return F.scaled_dot_product_attention(query, key, value, mask)

    tensors, length = [*operands(), torch.rand(2, LENGTH) < 0.5], Symbol("length", 2, 99, LENGTH)
    symbols = [(0, 2, length), (1, 2, length), (2, 2, length), (3, 1, length)]
    plan = traced(function, tensors, "cpp", symbols=symbols)
    assert plan.specs[plan.steps[-1].reads[-1]].strides[2] == 0
    shorter = [x[:, :, :7].contiguous() for x in tensors[:3]] + [tensors[3][:, :7].contiguous()]
    for each in (plan, compiled(function, tensors, "cpp", symbols=symbols)):
        assert_close(run(each, shorter, "cpp")[0], function(*shorter))
