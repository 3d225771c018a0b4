import pytest
import torch
import torch.nn.functional as F

from burnish.judge import slices
from burnish.judge.expectation import Expectation
from burnish.judge.oracle import Oracle
from burnish.judge.outcome import values
from burnish.judge.subject import Subject
from burnish.judge.trace import Trace

SHAPE, PIECES = (12, 8, 5, 6), 4

FUNCTIONS = {
    "chain": lambda x: F.hardswish(x * x.sigmoid() + x.new_tensor([1.0] * 6)),
    "softmax": lambda x: x.softmax(1),
    "softmax over the batch": lambda x: x.softmax(0),
    "row norm": lambda x: x / x.abs().mean(1, keepdim=True),
    "norm of the whole": lambda x: x / torch.norm(x, p="fro"),
    "loss": lambda x: ((x - 1) ** 2).mean(),
    "fused loss": lambda x: F.smooth_l1_loss(x, x * 3),
    "max": lambda x: x.exp().max(1)[0],
    "sum over the batch": lambda x: x.exp().sum(0),
    "layer norm": lambda x: F.layer_norm(x, SHAPE[1:]),
    "group norm": lambda x: F.group_norm(x, 2),
    "instance norm": F.instance_norm,
    "batch norm": lambda x: F.batch_norm(x, x.new_ones(8), x.new_full((8,), 3)),
    "in place": lambda x: F.hardswish((x * 2).relu_().add_(x), inplace=True),
    "linear": lambda x: F.linear(x, x.new_ones(3, 6), x.new_ones(3)),
    "joined": lambda x: torch.cat([x.exp().flip(1)[:, 1:], x.sin().transpose(2, 3).mT], 1)[:, :, 2],
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, x[0, :, :, :5]),
    "matmul": lambda x: (x @ x.new_ones(6, 6)).tanh(),
    "triangles": lambda x: x.exp().tril(1) - x.triu(),
    "einsum": lambda x: torch.einsum("bijl,lk->bijk", x, x.new_ones(6, 6).tril()),
    "a batch of one": lambda x: torch.baddbmm(x.view(1, -1, 6), x.view(1, -1, 6), x.new_ones(1, 6, 6).tril()),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_slices_add_up_to_the_whole_truth_and_none_is_large(name, device):
    x = torch.randn(SHAPE, device=device)
    with Trace() as trace:
        result = FUNCTIONS[name](x)
    value, limit = trace.value(result), x.numel() // PIECES
    replay, spans = slices.Replay(PIECES, limit), slices.spans(value, PIECES) if result.numel() > limit else [None]
    with Oracle() as oracle, Trace() as replayed:
        parts = [replay.part(value, span) for span in spans]
    expected = FUNCTIONS[name](x.double())
    for span, part in zip(spans, parts, strict=True):
        torch.testing.assert_close(oracle.truth(part), span.of(expected) if span else expected, rtol=1e-12, atol=1e-12)
    assert parts and trace.is_pure
    assert slices.largest(replayed) <= limit * (2 if name == "joined" else 1)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_wrong_element_is_found_in_the_last_slice(name, device):
    x = torch.randn(SHAPE, device=device)
    expectation = Expectation(Subject(lambda: FUNCTIONS[name](x), [x], block=x.numel() // PIECES))
    result = FUNCTIONS[name](x.double()).float()
    assert expectation.grade(expectation.form, values(result)).fault is None
    result[(-1,) * result.ndim] += 0.01 * result.abs().max()
    assert expectation.grade(expectation.form, values(result)).symptoms.mismatch.wrong == 1


def masked_attention(x):
    hidden = torch.ones(32, 32, dtype=torch.bool).triu(1)
    return (x @ x.mT * 0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ x


def rows_against_all(x):
    scores = x @ x.mT
    return (scores - scores.flip(0, 1, 2, 3)) @ x


@pytest.mark.parametrize("function", [masked_attention, rows_against_all])
def test_no_slice_repeats_the_work_of_the_others(function):
    """A batch of two with eight heads each is cut into sixteen, which its view with both dimensions cannot follow."""
    x = torch.randn(2, 8, 32, 2)
    with Trace() as trace:
        result = function(x)
    with Trace() as replayed:
        again = slices.Replay(16, 32 * 32).part(trace.value(result), None)
    ours, eagers = (
        sum(step.shapes[0].numel() for step in one.steps if step.name == "bmm") for one in (replayed, trace)
    )
    torch.testing.assert_close(again, result)
    assert ours < 2 * eagers


def test_a_function_that_cannot_be_sliced_is_still_compared_in_slices():
    x = torch.randn(SHAPE)
    expectation = Expectation(Subject(lambda: x.exp().cumsum_(1), [x], block=x.numel() // PIECES))
    assert not expectation.is_separable
    result = x.exp().cumsum(1)
    assert expectation.grade(expectation.form, values(result)).fault is None
    result[-1, -1, -1, -1] = 0
    assert f"1 of {x.numel()} elements" in expectation.grade(expectation.form, values(result)).fault
