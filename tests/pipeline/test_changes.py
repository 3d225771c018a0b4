"""What happens when the model, or the way it is called, changes after optimising."""

import copy
import gc
import io
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from burnish import BurnishError, FallbackWarning, GuardError
from burnish.capture.dynamo import TRACING_CALLS


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(6, 6), nn.BatchNorm1d(6)
        self.scale, self.label = 2.0, "a"

    def forward(self, x, shift=1.0):
        assert self.label
        return self.norm(x @ self.layer.weight.exp() + self.layer(x)) * self.scale + shift


@pytest.fixture
def model():
    return Model().eval()


@pytest.fixture
def x():
    return torch.randn(4, 6)


def shifted(module):
    return {name: value + 1 for name, value in module.state_dict().items()}


def test_a_live_plan_follows_the_weights_and_whatever_leaves_the_graph_alone(unsearched, model, x):
    fast = unsearched(model, x)
    model.layer.weight.data += 0.5
    assert_close(fast(x), model(x))
    model.layer.bias = nn.Parameter(torch.randn(6))
    assert_close(fast(x), model(x))
    model.label = "b"
    assert_close(fast(x), model(x))
    with torch.inference_mode():
        assert_close(fast(x.clone()), model(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "scale", 3.0),
        lambda model: model.layer.register_forward_hook(lambda module, args, result: result * 0),
        lambda model: model.register_forward_pre_hook(lambda module, args: (args[0] * 2,)),
        lambda model: setattr(model, "norm", nn.Tanh()),
        lambda model: model.train(),
    ],
    ids=["attribute", "hook", "hook on the root", "layer", "train"],
)
def test_a_live_plan_gives_way_to_a_changed_model(unsearched, model, x, change):
    fast = unsearched(model, x, on_miss="fallback")
    change(model)
    with pytest.warns(FallbackWarning, match="does something else"):
        assert_close(fast(x), model(x))
    assert fast.fallbacks.total() == 1


def test_state_that_keeps_changing_is_traced_only_so_often(unsearched, model, x):
    fast = unsearched(model, x, on_miss="fallback")
    with pytest.warns(FallbackWarning):
        for model.scale in range(3, TRACING_CALLS + 6):
            assert_close(fast(x), model(x))
    traced, refused = fast.fallbacks.values()
    assert (traced, refused) == (TRACING_CALLS, 3)
    model.scale = 2.0
    assert_close(fast(x), model(x))
    assert fast.fallbacks.total() == traced + refused


def test_dynamo_stays_as_the_user_had_it(unsearched, x):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    settings = torch._dynamo.config.get_config_copy()
    first = Model().eval()
    theirs = torch.compile(first, backend=backend)
    theirs(x)
    with torch._dynamo.config.patch(recompile_limit=2):
        for scale in (1.0, 2.0, 3.0):
            first.scale = scale
            assert_close(unsearched(first, x)(x), first(x))
        first.scale = 2.0
        theirs(x)
        assert len(graphs) == 1  # its entry is still there
        theirs(x.repeat(2, 1))
        assert len(graphs) == 2  # and so is its allowance
    assert torch._dynamo.config.get_config_copy() == settings


@pytest.mark.parametrize("where", ["model", "submodule", "result", "assigned", "parent"])
def test_loading_a_state_dict_prepares_a_frozen_plan_again(unsearched, model, x, where):
    fast = unsearched(model, x, frozen=True)
    before = fast(x)
    target = {"submodule": model.layer, "result": fast, "parent": nn.Sequential(fast)}.get(where, model)
    target.load_state_dict(shifted(target), assign=where == "assigned")
    assert_close(fast(x), model(x))
    assert not torch.allclose(fast(x), before)


def test_refresh_takes_up_weights_and_refuses_those_that_do_not_fit(unsearched, model, x):
    fast = unsearched(model, x, frozen=True)
    model.layer.weight.data += 1
    assert not torch.allclose(fast(x), model(x))
    fast.refresh()
    assert_close(fast(x), model(x))
    model.layer.weight = nn.Parameter(torch.randn(6, 6).t())
    with pytest.raises(BurnishError, match=r"layer\.weight is not"):
        fast.refresh()
    with pytest.raises(GuardError, match="do not fit"):
        fast(x)


def test_a_call_that_needs_gradients_gets_them_with_one_warning_at_the_users_line(unsearched, model, x, frozen):
    fast = unsearched(model, x, frozen=frozen, on_miss="fallback")
    with torch.enable_grad(), warnings.catch_warnings(record=True, action="always") as caught:
        fast(x), fast(x).sum().backward()
        assert model.layer.weight.grad is not None
        model.requires_grad_(False)
        assert not fast(x).requires_grad
        assert fast(x.clone().requires_grad_()).requires_grad
    assert [(warning.filename, "torch.no_grad()" in str(warning.message)) for warning in caught] == [(__file__, True)]
    assert fast.fallbacks.total() == 3


def test_a_parameter_swapped_in_later_gets_its_gradient(unsearched, model, x):
    fast = unsearched(model.requires_grad_(False), x, on_miss="fallback")
    model.layer.bias = nn.Parameter(torch.zeros(6))
    with torch.enable_grad(), pytest.warns(match="needs gradients"):
        fast(x).sum().backward()
    assert model.layer.bias.grad is not None


def test_every_spelling_of_the_examples_call_hits(unsearched, model, x, frozen):
    fast = unsearched(model, x, frozen=frozen)
    assert_close([fast(x=x), fast(x, 1.0), fast(shift=1.0, x=x)], [model(x)] * 3)
    with pytest.raises(GuardError, match="other arguments"):
        fast(x, shift=2.0)


def test_the_result_can_stand_in_for_the_model(unsearched, model, x):
    fast = unsearched(model, x)
    assert fast.eval() is fast and not fast.training and fast.scale == 2.0
    assert list(fast.state_dict()) == list(model.state_dict())
    assert list(map(id, fast.parameters())) == list(map(id, model.parameters()))
    assert_close(torch.compile(nn.Sequential(fast), backend="eager", fullgraph=True)(x), model(x))
    fast.scale = 5.0
    assert model.scale == 5.0
    with pytest.raises(BurnishError, match="save"):
        copy.deepcopy(fast)


def test_a_frozen_model_can_still_be_copied_and_pickled(unsearched, model, x):
    fast = unsearched(model, x, frozen=True)
    torch.save(model.layer, file := io.BytesIO())
    assert b"burnish" not in file.getvalue()
    twin = copy.deepcopy(model)
    twin.load_state_dict(shifted(twin))
    assert_close(fast(x), model(x))


def test_dropping_the_result_frees_it_and_the_model(unsearched, x, frozen):
    model = Model().eval()
    fast = unsearched(model, x, frozen=frozen)
    fast(x)
    del fast
    gc.collect()
    assert not model.layer._load_state_dict_post_hooks
    weight = weakref.ref(model.layer.weight)
    del model
    gc.collect()
    assert weight() is None
