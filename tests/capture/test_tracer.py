import pytest
import torch
import torch.nn.functional as F

from burnish.capture import Inexpressible, trace
from burnish.core.device import Device
from burnish.core.plan import Ref, Symbol
from burnish.runtime import Executable


def ops(plan):
    return [call.op.split(".")[1] for call in plan.steps if not call.is_view]


def test_operators_stay_as_eager_runs_them():
    def block(x, weight, bias):
        return F.layer_norm(F.gelu(F.linear(x, weight, bias)), (8,)).softmax(-1)

    plan = trace(block, torch.randn(2, 3, 4), torch.randn(8, 4), torch.randn(8), weights=(1, 2))
    assert ops(plan) == ["addmm", "gelu", "native_layer_norm", "_softmax"]
    assert plan.weights == plan.inputs[1:]
    assert len(plan.steps[-2].writes) == 3
    assert {call.origin for call in plan.steps} == {f"test_tracer.py:{block.__code__.co_firstlineno + 1}"}


def test_mutation_becomes_one_closing_copy_and_a_written_tensor_is_no_weight():
    plan = trace(lambda x, total: total.add_(x).mul_(2) + 1, torch.ones(3), torch.ones(3), weights=(1,))
    assert ops(plan) == ["add", "mul", "add", "copy_"]
    assert not plan.weights


def test_a_symbolic_plan_serves_several_sizes():
    def function(x, weight):
        return (x @ weight).flatten(0, 1).repeat(2, 1) + x.new_ones(2 * 3 * x.shape[0], 1)

    weight = torch.randn(4, 5)
    plan = trace(function, torch.randn(6, 3, 4), weight, symbols=[(0, 0, Symbol("batch", 2, 64, 6))])
    assert plan.specs[plan.outputs[0]].shape == ("6*batch", 5)
    assert any(Ref("batch") in call.args[1] for call in plan.steps if call.op == "aten._unsafe_view.default")
    for batch in (2, 9):
        x = torch.randn(batch, 3, 4)
        torch.testing.assert_close(Executable(plan, Device.of("cpu"))(x, weight), (function(x, weight),))


@pytest.mark.parametrize(
    "function", [lambda x: x[:8].sum(0), lambda x: x[5] * 2, lambda x: x * (2 if len(x) > 8 else 3)]
)
def test_a_plan_that_would_not_serve_the_whole_range_is_refused(function):
    with pytest.raises(Inexpressible, match="for some sizes"):
        trace(function, torch.ones(16, 4), symbols=[(0, 0, Symbol("rows", 2, 64, 16))])


@pytest.mark.parametrize("numbers", [[0.1, float("inf")], [[True], [False]], [2**60 + 1, 0], [1j, 2], [], 7])
def test_constants_are_exact(numbers):
    plan = trace(lambda: torch.tensor(numbers))
    torch.testing.assert_close(Executable(plan, Device.of("cpu"))(), (torch.tensor(numbers),), rtol=0, atol=0)


outside = torch.ones(3)


@pytest.mark.parametrize(
    ("function", "reason"), [(lambda x: x.unsqueeze_(0), "changes the shape"), (lambda x: x + outside, "neither")]
)
def test_what_a_plan_cannot_say_is_refused(function, reason):
    with pytest.raises(Inexpressible, match=reason):
        trace(function, torch.ones(3))
