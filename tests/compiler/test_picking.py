import pytest
import torch
import torch.nn.functional as F
from compiling import TARGETS, check, compiled, run, traced
from torch.testing import assert_close

from burnish.core.plan import Call, Symbol

BATCH, LENGTH, WIDTH = 3, 8, 16  # rows in a multiple of the length must not be taken for a sequence's


def layer(x, up, down, bias):
    mixed = x.cumsum(1)
    normed = mixed * mixed.pow(2).mean(-1, keepdim=True).add(1).rsqrt()
    return F.layer_norm(mixed + F.linear(F.linear(normed, up).relu(), down, bias), (WIDTH,))


def tensors():
    return [torch.randn(BATCH, LENGTH, WIDTH), torch.randn(24, WIDTH), torch.randn(WIDTH, 24), torch.randn(WIDTH)]


def rows_of_products(function, **options):
    plan = traced(function, tensors(), "cpp", **options)
    return [plan.specs[call.writes[0]].shape[0] for call in plan.steps if isinstance(call, Call) and "mm." in call.op]


PICKS = {
    "first": lambda y: y[:, 0].tanh(),
    "last, as a slice": lambda y: y[:, -1:].flatten(1).sin(),
    "one in the middle": lambda y: y[:, 5:6] * 2,
    "twice": lambda y: y[:, 2] * y.tanh()[:, 2],
}
WHOLE = {
    "two places": lambda y: y[:, 0] * y[:, 1],
    "two rows": lambda y: y[:, :2].sin(),
    "a column": lambda y: y[:, :, 0].sin(),
    "one of the batch": lambda y: y[1].sin(),
    "beside a sum": lambda y: y[:, 0] + y.sum(1),
    "after a mean of rows": lambda y: (y - y.mean(1, keepdim=True))[:, 0].sin(),
    "after a norm of all": lambda y: F.layer_norm(y, y.shape[1:])[:, 0].sin(),
    "after another width": lambda y: y.view(BATCH, WIDTH, LENGTH)[:, 1].sin(),
    "returned with its strides": lambda y: y[:, 0].unsqueeze(0),
    "seen as another type": lambda y: y.to(torch.int8).view(torch.uint8)[:, 0].float().sin() * 0,
    "from a transposed sum": lambda y: (torch.ones(WIDTH, LENGTH, BATCH).permute(2, 1, 0) + y)[:, 0].sin(),
    "transposed": lambda y: y[:, 0].T.sin(),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("pick", PICKS)
def test_only_the_picked_rows_are_multiplied(pick, target):
    def function(*given):
        return PICKS[pick](layer(*given))

    assert rows_of_products(function) == [BATCH, BATCH]
    check(function, tensors(), target)


@pytest.mark.parametrize("use", WHOLE)
def test_other_uses_keep_all_rows(use):
    def function(*given):
        return WHOLE[use](layer(*given))

    assert rows_of_products(function) == [BATCH * LENGTH] * 2
    check(function, tensors(), "cpp")


def test_a_value_that_is_both_operands_of_a_product_stays_whole():
    def function(x):
        return ((y := x.sin()) @ y)[3].cos()

    check(function, [torch.randn(LENGTH, LENGTH)], "cpp")


def test_an_operand_without_the_batch_gives_its_own_row():
    def function(x, weight, places):
        return ((x + places) @ weight)[:, -2].cos()

    check(function, [*tensors()[:1], torch.randn(WIDTH, 5), torch.randn(WIDTH, LENGTH).T], "cpp")


def test_the_last_row_is_picked_at_every_size():
    def function(*given):
        return layer(*given)[:, -1].tanh()

    symbols = [(0, 0, Symbol("batch", 2, 9, BATCH)), (0, 1, Symbol("length", 2, 99, LENGTH))]
    assert rows_of_products(function, symbols=symbols) == ["batch", "batch"]
    others = [torch.randn(2, 13, WIDTH), *tensors()[1:]]
    for made in (traced, compiled):
        assert_close(run(made(function, tensors(), "cpp", symbols=symbols), others, "cpp")[0], function(*others))
