"""Which calls share a region."""

import pytest
import torch
import torch.nn.functional as F
from compiling import TARGETS, check, problems, traced

from burnish.core.plan import op_names


def regions(function, tensors):
    return [op_names(problem.reference) for problem in problems(traced(function, tensors, "cpp"), "cpp")[1]]


def modulated(x, condition, weight, modulation):
    normed = F.layer_norm(x @ weight, (24,))
    shift, scale = (condition @ modulation).chunk(2, -1)
    return normed * (1 + scale) + shift


def gated(x, _, weight, modulation):
    y = x @ weight
    return y * (y.mean(0, keepdim=True) @ modulation)[:, :24]


def operands():
    return [torch.randn(20, 24), torch.randn(1, 24), torch.randn(24, 24), torch.randn(24, 48)]


@pytest.mark.parametrize("target", TARGETS)
def test_a_small_operand_is_made_first_so_that_the_large_one_is_not_stored(target):
    assert regions(modulated, operands()) == [("mm",), ("mm", "native_layer_norm", "add", "mul", "add")]
    check(modulated, operands(), target)


def test_a_small_operand_that_needs_the_large_one_keeps_its_place():
    assert regions(gated, operands()) == [("mm", "mean"), ("mm", "mul")]
    check(gated, operands(), "cpp")


def test_what_each_layer_makes_of_one_large_value_is_not_made_all_at_once():
    def layers(x, condition, *weights):
        context = F.layer_norm(x, (24,))
        for weight in weights:
            x = x @ weight + context * (condition @ weight)
        return x

    tensors = [*operands()[:2], *(torch.randn(24, 24) for _ in range(6))]
    assert {len(each.reference.outputs) for each in problems(traced(layers, tensors, "cpp"), "cpp")[1]} == {1}


def test_an_operand_that_pytorch_makes_keeps_its_place():
    def noisy(x, condition, weight, _):
        y = x @ weight
        return y * torch.rand_like(condition), y @ weight

    assert regions(noisy, operands()) == [("mm",), ("mul",), ("mm",)]


@pytest.mark.parametrize("target", TARGETS)
def test_work_on_the_parts_of_a_product_goes_with_their_reader(target):
    def attention(x, weight):
        q, k, v = (part.unflatten(-1, (2, 16)).transpose(1, 2) for part in (x @ weight).chunk(3, -1))
        return F.scaled_dot_product_attention((q * 0.5).contiguous(), k.contiguous(), v.contiguous())

    tensors = [torch.randn(2, 300, 24), torch.randn(24, 96) / 5]
    assert regions(attention, tensors)[0] == ("mm",)
    if target != "cpp":
        tensors = [x.bfloat16() for x in tensors]
    plan = check(attention, tensors, target, rounding=2**-9 * (target != "cpp"))
    assert target == "cpp" or len(plan.kernels) == 2


def test_work_on_the_one_part_that_is_read_stays_with_its_product():
    assert regions(lambda x, w: (x @ w)[1:, 2:].relu(), [torch.randn(20, 24), torch.randn(24, 24)]) == [("mm", "relu")]


@pytest.mark.parametrize("target", TARGETS)
def test_a_join_goes_with_its_reader_so_that_only_its_parts_are_stored(target):
    def function(x, _, weight, wide):
        return torch.cat([x, x @ weight], 1).relu() @ wide.T

    assert regions(function, operands()) == [("mm",), ("cat", "relu", "mm")]
    check(function, operands(), target)


def test_a_join_that_nothing_reads_stays_with_its_product():
    assert regions(lambda x, _, weight, __: torch.cat([x, x @ weight], 1), operands()) == [("mm", "cat")]


def test_a_gates_activation_waits_for_the_second_product():
    def gated_layer(x, gate, up):
        return torch.nn.functional.silu(x @ gate) * (x @ up)

    tensors = [torch.randn(40, 300), torch.randn(300, 320), torch.randn(300, 320)]
    assert [sorted(names) for names in regions(gated_layer, tensors)] == [["mm"], ["mm", "mul", "silu"]]
    check(gated_layer, tensors, "cpp")


def test_a_small_operand_does_not_draw_work_on_a_part_of_a_product():
    def turned(x, weight, angles):
        turn, (query, key) = angles.cos(), (x @ weight).chunk(2, -1)
        return (query * turn).cumsum(0), (key * turn).cumsum(0)

    found = regions(turned, [torch.randn(40, 300), torch.randn(300, 320), torch.randn(160)])
    assert ("cos",) in found


def test_an_activation_does_not_wait_for_a_product_that_is_broadcast():
    def pooled(x, weight, condition):
        return ((x @ weight).relu() * (condition @ weight)[:, None]).sum(1)

    found = regions(pooled, [torch.randn(4, 40, 300), torch.randn(300, 320), torch.randn(4, 300)])
    assert found == [("mm",), ("mm", "relu", "mul", "sum")]


def gate_again(gradient, weight, gate, up):
    """As a backward pass that computes its activation again."""
    activation = F.silu(gate)
    hidden, incoming = activation * up, gradient @ weight
    return incoming * activation, torch.ops.aten.silu_backward(incoming * up, gate), gradient.t() @ hidden


@pytest.mark.parametrize("target", TARGETS)
def test_work_with_two_readers_joins_the_first_if_that_spares_a_result(target):
    tensors = [torch.randn(shape) for shape in ((160, 16), (16, 256), (160, 256), (160, 256))]
    assert regions(gate_again, tensors) == [("silu", "mul", "mm", "mul", "mul", "silu_backward"), ("mm",)]
    check(gate_again, tensors, target)


@pytest.mark.parametrize("is_returned", [False, True])
def test_work_whose_results_are_stored_in_any_case_stays_apart(is_returned):
    def layers(x, weight):
        shifted, doubled = (y := x.sin()) + 1, y * 2
        first = (x @ weight) * shifted if is_returned else shifted @ weight
        return first, doubled @ weight, *[shifted] * is_returned

    assert regions(layers, [torch.randn(160, 256), torch.randn(256, 256)])[0] == ("sin", "add", "mul")


def test_memory_that_a_draw_fills_is_in_no_region():
    def dropped(x):
        return x.sin(), x * torch.ops.aten.bernoulli.p(torch.empty_like(x), 0.5)

    assert regions(dropped, [torch.randn(160, 256)]) == [("sin", "mul")]
