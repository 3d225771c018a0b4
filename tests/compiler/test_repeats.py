import pytest
import torch
import torch.nn.functional as F
from compiling import check, problems, run, traced

from burnish.core.plan import op_names


def test_what_every_layer_makes_of_one_value_is_made_once():
    def layers(x, *weights):
        condition = x.sum(0)
        for weight in weights:
            x = x * (F.silu(condition[None]) @ weight)
        return x

    tensors = [torch.randn(5, 8), *torch.randn(3, 8, 8)]
    assert op_names(traced(layers, tensors, "cpp")).count("silu") == 1
    check(layers, [x.clone() for x in tensors], "cpp")


def test_calls_that_differ_in_a_constant_are_kept():
    def function(x):
        y = x.int() + 1
        return (y * 0.0).reciprocal() - (y * -0.0).reciprocal(), (y * 1) + (y * 1.0)

    assert op_names(traced(function, [torch.ones(4)], "cpp")).count("mul") == 4


def test_results_share_no_memory_that_eagers_do_not():
    def function(x):
        y = x + 1
        return y.exp()[1:], y.exp().T, y.exp().sum()

    x = torch.randn(3, 4)
    first, second, _ = run(traced(function, [x], "cpp"), [x], "cpp")
    assert first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr()


def test_draws_and_masks_of_positions_are_made_each_time():
    def function(x):
        y = x + 1
        return sum(torch.rand_like(y) * (torch.arange(4) > 1) for _ in range(2))

    names = op_names(traced(function, [torch.randn(4)], "cpp"))
    assert (names.count("rand_like"), names.count("gt")) == (2, 2)


def test_a_mask_that_all_layers_share_is_turned_into_a_bias_once():
    def function(x):
        keep = x > 0
        for _ in range(3):
            x = (x + torch.where(keep, 0.0, -9.0)).tanh()
        return x

    assert op_names(traced(function, [torch.randn(4)], "cpp")).count("where") == 1
    check(function, [torch.randn(4)], "cpp")


TURNS = {
    "a gate that every turn inverts": lambda x, h, gate: (x, h, gate.sigmoid()),
    "a transposed state": lambda x, h, gate: (x, h.T.contiguous().T, gate),
    "transposed inputs": lambda x, h, gate: (x.mT.contiguous().mT, h, gate),
}


@pytest.mark.parametrize("before", TURNS)
def test_the_turns_of_a_loop_stay_alike_so_that_it_is_rolled(before):
    def function(x, h, gate, weight):
        x, h, gate = TURNS[before](x, h, gate)
        return torch.stack([h := gate * h + (1 - gate) * (x[t] + h @ weight).tanh() for t in range(8)])

    tensors = [torch.randn(8, 2, 6), torch.randn(2, 6), torch.rand(6), torch.randn(6, 6)]
    assert len(problems(traced(function, tensors, "cpp"), "cpp")[1]) == 2


def growing(x, weight):
    parts = [x]
    for _ in range(12):
        parts.append((torch.cat(parts, 1) @ weight[: 4 * len(parts)]).tanh())
    return torch.cat(parts, 1), torch.cat([part.T for part in parts], 0), torch.cat(parts, 0)


def test_a_join_that_keeps_growing_reads_an_earlier_one_in_place_of_its_parts():
    tensors = [torch.randn(5, 4), torch.randn(48, 4) / 7]
    joins = [call for call in traced(growing, tensors, "cpp").steps if call.op == "aten.cat.default"]
    assert [len(call.args[0]) for call in joins][-8:] == [8, 2, 3, 4, 5, 6, 13, 13]
    check(growing, tensors, "cpp")


def test_a_join_of_a_narrower_type_stands_for_no_parts_of_a_wider_one():
    def function(counts, x, wide):
        parts = [*counts, x]
        return torch.cat(parts), torch.cat([*parts, wide])

    tensors = [torch.full((9, 2), 257), torch.ones(2).bfloat16(), torch.ones(2)]
    assert run(traced(function, tensors, "cpp"), tensors, "cpp")[1][0] == 257
