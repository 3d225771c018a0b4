from dataclasses import replace

import pytest
import torch
from handmade import call, spec

from burnish.capture import trace
from burnish.core.plan import Plan, Spec, Symbol
from burnish.core.precision import Precision
from burnish.core.roofline import Ceilings, Work, work


def plan(inputs, steps, **specs):
    return Plan(tuple(inputs), tuple(steps), ("y",), specs)


def test_a_matmul_chain_moves_only_its_inputs_and_outputs():
    steps = [
        call("t.default", "w", to="v"),
        call("addmm.default", "b", "x", "v", to="m"),
        call("relu.default", "m", to="y"),
    ]
    shapes = {"x": (2, 3), "w": (5, 3), "v": (3, 5), "b": (5,), "m": (2, 5), "y": (2, 5)}
    specs = {name: spec(*shape, dtype=torch.half) for name, shape in shapes.items()}
    assert work(plan("xwb", steps, **specs)) == Work(2 * (6 + 15 + 5 + 10), 2 * 2 * 3 * 5, torch.half)


def test_a_gather_reads_only_what_it_takes():
    steps = [call("embedding.default", "w", "i", to="y")]
    assert work(plan("wi", steps, w=spec(1000, 8), i=spec(3, dtype=torch.int64), y=spec(3, 8))).bytes == 96 + 24 + 96


def test_a_slice_is_read_in_part_and_a_broadcast_once():
    steps = [call("select.int", "x", 0, 0, to="r"), call("add.Tensor", "r", "e", to="y")]
    specs = {"x": spec(100, 8), "r": spec(8), "e": Spec((8,), (0,), torch.float32, "cpu"), "y": spec(8)}
    assert work(plan("xe", steps, **specs)).bytes == 32 + 4 + 32


def test_a_view_moves_nothing():
    assert work(plan("x", [call("t.default", "x", to="y")], x=spec(4, 4), y=spec(4, 4))).bytes == 0


@pytest.mark.parametrize(("transposed", "flops"), [(False, 2 * 4 * 36 * 4 * 9), (True, 2 * 4 * 64 * 4 * 9)])
def test_convolution(transposed, flops):
    step = call("convolution.default", "x", "w", None, (1, 1), (0, 0), (1, 1), transposed, (0, 0), 1, to="y")
    side = 10 if transposed else 6
    assert work(plan("xw", [step], x=spec(1, 4, 8, 8), w=spec(4, 4, 3, 3), y=spec(1, 4, side, side))).flops == flops


@pytest.mark.parametrize(("causal", "scores"), [(False, 16), (True, 10)])
def test_attention(causal, scores):
    step = call("scaled_dot_product_attention.default", "x", "x", "x", None, 0.0, causal, to="y")
    assert work(plan("x", [step], x=spec(3, 2, 4, 8), y=spec(3, 2, 4, 8))).flops == 6 * scores * 4 * 8


def test_symbols_take_their_typical_values():
    rows = Spec(("2*n", 8), (8, 1), torch.float32, "cpu")
    varying = replace(plan("x", [call("relu.default", "x", to="y")], x=rows, y=rows), symbols=(Symbol("n", 1, 99, 5),))
    assert work(varying).bytes == 2 * 10 * 8 * 4


def test_the_floor_is_the_tightest_ceiling():
    ceilings = Ceilings(10.0, {torch.float32: 100.0, torch.half: 400.0}, 0.5)
    works = [Work(1, 1), Work(20, 1), Work(20, 800), Work(0, 800, torch.half), Work(0, 800, torch.int8)]
    assert [ceilings.floor(each) for each in works] == [0.5, 2, 8, 2, 2]


def test_products_count_at_the_rate_of_the_type_that_they_may_be_rounded_to():
    x, w = torch.ones(2, 4, 8), torch.ones(4, 4, 3)
    plans = trace(torch.conv1d, x, w), trace(torch.conv_transpose1d, x, w), trace(torch.mm, x[0].t(), w[0])
    for precision, dtypes in {
        Precision(): [torch.float32] * 3,
        Precision(tf32_convolution=True): [torch.float16, torch.float16, torch.float32],
        Precision(bf16=True): [torch.bfloat16] * 3,
    }.items():
        assert [work(plan, precision).dtype for plan in plans] == dtypes


@pytest.mark.parametrize(("layer", "options"), [(torch.nn.LSTM, {"proj_size": 3}), (torch.nn.GRU, {"bias": False})])
def test_each_step_of_a_recurrent_layer_meets_every_matrix(layer, options):
    module = layer(5, 8, num_layers=2, bidirectional=True, **options)
    names, weights = zip(*module.state_dict().items(), strict=True)

    def function(x, *weights):
        return torch.func.functional_call(module, dict(zip(names, weights, strict=True)), x)[0]

    found = work(trace(function, torch.randn(7, 2, 5), *weights), Precision(tf32_convolution=True))
    matrices = {torch.nn.LSTM: 32 * (5 + 3) + 32 * (6 + 3) + 2 * 3 * 8, torch.nn.GRU: 24 * (5 + 8) + 24 * (16 + 8)}
    assert (found.flops, found.dtype) == (2 * 7 * 2 * 2 * matrices[layer], torch.float16)
