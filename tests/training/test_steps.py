"""The result of `train=True` trains like the model."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from trainable import Block, Reversal, Speaker, assert_same_step, convnet, step

import burnish
from burnish.core.plan import Call, op_names
from burnish.engines.dynamo import UNSEEN
from burnish.engines.training import OTHER_ROOTS
from burnish.pipeline import training


def tokens(device="cpu"):
    return torch.randint(50, (2, 8), device=device), torch.randint(50, (2, 8), device=device)


class Wrapped(nn.Module):
    """Two linear layers, and a function that says what to do with them."""

    def __init__(self, function):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(8, 8), nn.Linear(8, 8), function

    def forward(self, x):
        return self.function(self, x)


def test_a_transformer_trains_in_generated_kernels(device):
    model, batch = Speaker(dropout=0.1).to(device), tokens(device)
    fast = burnish.optimize(model, batch, train=True, force=True, budget=0, on_miss="raise")
    assert fast.report.winner == "burnish", fast.report.notes
    assert any(region.kernels for region in fast.report.regions if "native_layer_norm_backward" in region.ops)
    assert all(region.origin for region in fast.report.regions)
    assert_same_step(fast, model, *batch)
    assert_same_step(fast, model, *tokens(device))


def test_a_convnet_trains_in_generated_kernels_and_survives_a_bundle(device, tmp_path):
    model, x = convnet().to(device), torch.randn(4, 3, 8, 8, device=device)
    fast = burnish.optimize(model, (x,), train=True, force=True, budget=0, on_miss="raise")
    assert any(region.kernels for region in fast.report.regions if "native_batch_norm_backward" in region.ops)
    tolerance = {"rtol": 1e-2, "atol": 1e-3} if device == "cuda" else {}  # cuDNN may use TF32
    assert_same_step(fast, model, x, **tolerance)
    fast.save(tmp_path / "bundle")
    loaded = burnish.load(tmp_path / "bundle", other := convnet().to(device), check=True)
    assert loaded.report.training == fast.report.training and loaded.report.notes[-1].endswith("It passed.")
    loaded.warmup()
    assert_same_step(loaded, other, x, **tolerance)


@pytest.mark.parametrize("way", ["bfloat16", "autocast"])
def test_norms_train_in_generated_kernels_in_sixteen_bits(device, way):
    """On a CPU their statistics may have another type than tracing foretells."""
    model = nn.Sequential(nn.Linear(24, 24), nn.BatchNorm1d(24), nn.Dropout(0.1), nn.LayerNorm(24), nn.Linear(24, 8))
    dtype = torch.bfloat16 if way == "bfloat16" else torch.float32
    model, x = model.to(device, dtype), torch.randn(32, 24, dtype=dtype, device=device)
    with torch.autocast(device, torch.bfloat16, enabled=way == "autocast"):
        report = burnish.optimize(model, (x,), train=True, force=True, budget=0).report
    assert report.winner == "burnish" and not report.notes
    assert any(region.kernels for region in report.regions if "native_layer_norm_backward" in region.ops)


def test_optimising_leaves_gradients_statistics_modes_and_the_generator_alone(untuned):
    model, x = convnet().eval(), torch.randn(4, 3, 8, 8)
    model[0].weight.grad = kept = torch.ones_like(model[0].weight)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    untuned(model, x, other_modes=True)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[0].weight.grad is kept and kept.eq(1).all() and model[0].bias.grad is None
    assert torch.equal(torch.get_rng_state(), state) and not any(each.training for each in model.modules())


@pytest.mark.parametrize("fused", [False, True])
def test_optimisers_and_accumulation_follow_eager(untuned, fused):
    model = convnet()
    twin, batches = copy.deepcopy(model), torch.randn(6, 4, 3, 8, 8)
    for call in (untuned(model, batches[0]), twin):
        torch.manual_seed(2)
        optimiser = torch.optim.SGD(call.parameters(), 0.05, momentum=0.9, fused=fused)
        for pair in batches.split(2):
            sum(call(x).square().mean() for x in pair).backward()  # both forward passes come first
            call(pair[0]).mean().backward()
            optimiser.step()
            optimiser.zero_grad()
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("given_in_training", [True, False])
def test_train_and_eval_both_run_in_plans(untuned, given_in_training):
    model, x = convnet().train(given_in_training), torch.randn(4, 3, 8, 8)
    fast = untuned(model, x, other_modes=True)
    assert_same_step(fast.train(), model, x)
    with torch.no_grad():
        assert_close(fast.eval()(x), model(x))


def test_frozen_weights_get_no_gradient_and_thawing_one_is_a_miss(untuned):
    model, batch = Speaker(), tokens()
    model.blocks[0].mlp.requires_grad_(False)
    fast = untuned(model, *batch, on_miss="fallback")
    assert_same_step(fast, model, *batch)
    assert model.blocks[0].mlp[0].weight.grad is None and not fast.fallbacks
    model.requires_grad_(True)
    with pytest.warns(burnish.FallbackWarning):
        assert_same_step(fast, model, *batch)
    assert fast.fallbacks == {UNSEEN: 1}


def test_autocast_is_spelled_out(untuned):
    model, batch = Speaker(), tokens()

    def cast(function):
        return torch.autocast("cpu", torch.bfloat16)(function)

    fast = cast(untuned)(model, *batch)
    ours, theirs = (copy.deepcopy(step(cast(call), model, *batch)) for call in (fast, model))
    assert_close(ours, theirs, rtol=0.02, atol=1e-3)
    assert not torch.allclose(
        ours["embedding.weight"], step(model, model, *batch)["embedding.weight"], rtol=0, atol=1e-4
    )


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(context, gradient):
        return gradient * (context.saved_tensors[0].abs() <= 1)


def partly_without_gradients(model, x):
    with torch.no_grad():
        target = model.second(x)
    return model.first(x) * target


def broken_graph(model, x):
    hidden = model.first(x).tanh()
    torch._dynamo.graph_break()
    return model.second(hidden) + hidden.detach()


def checkpointed(reentrant):
    def function(model, x):
        return model.second(checkpoint(lambda x: F.dropout(model.first(x)).tanh(), x, use_reentrant=reentrant))

    return function


def hooked(model, x):
    hidden = model.first(x)
    hidden.register_hook(lambda gradient: -gradient)
    return model.second(hidden)


FUNCTIONS = {
    "hook": hooked,
    "equal sums": lambda model, x: model.first(x) + model.second(x),
    "reversal": lambda model, x: model.second(Reversal.apply(model.first(x), 0.3)),
    "straight through": lambda model, x: model.second(StraightThrough.apply(model.first(x))),
    "no_grad": partly_without_gradients,
    "graph break": broken_graph,
    "checkpoint": checkpointed(False),
    "reentrant checkpoint": checkpointed(True),
    "shared layer": lambda model, x: model.first(model.first(x).relu_()),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_are_eagers(untuned, name):
    model, x = Wrapped(FUNCTIONS[name]), torch.randn(4, 8, requires_grad=True)
    fast = untuned(model, x)
    assert fast.report.training.savings and not [note for note in fast.report.notes if "stays with PyTorch" in note]
    assert_same_step(fast, model, x)


def test_a_checkpoint_that_falls_back_draws_the_same_dropout_again(untuned):
    model, x = Wrapped(checkpointed(False)), torch.randn(4, 8, requires_grad=True)
    fast = untuned(model, x, on_miss="fallback")
    model.second.requires_grad_(False)
    with pytest.warns(burnish.FallbackWarning):
        assert_same_step(fast, model, x)


def test_the_result_can_itself_be_checkpointed(untuned):
    model, x = Block(dropout=0.1), torch.randn(2, 8, 32, requires_grad=True)
    fast = untuned(model, x)
    assert_same_step(lambda x: checkpoint(fast, x, use_reentrant=False), model, x)


def test_a_recurrent_layer_stays_with_pytorch_and_keeps_its_gradients(untuned):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.lstm, self.after = nn.Linear(4, 4), nn.LSTM(4, 6), nn.Linear(6, 3)

        def forward(self, x):
            return self.after(self.lstm(self.before(x))[0])

    model, x = Tagger(), torch.randn(5, 2, 4)
    fast = untuned(model, x)
    assert any("recurrent layer" in note for note in fast.report.notes) and fast.report.training.savings
    assert_same_step(fast, model, x)


def four_results(model, x):
    """The last is finite, and its gradient is not."""
    hidden = model.first(x)
    return hidden.square().mean(), hidden, model.second(x).round(), x.argmax(1), (hidden * 0).sqrt()


@pytest.mark.filterwarnings("ignore::burnish.FallbackWarning")
def test_only_the_results_that_are_used_give_gradients(untuned):
    model, x = Wrapped(lambda model, x: four_results(model, x)[:4]), torch.randn(4, 8)
    fast = untuned(model, x, on_miss="fallback")
    assert not fast(x)[3].requires_grad
    for used, misses in [((0,), 0), ((0, 1, 2), 0), ((1,), 1), ((2,), 2), ((0, 1), 3)]:
        assert_same_step(fast, model, x, loss=lambda results, used=used: sum(results[at].sum() for at in used))
        assert fast.fallbacks[OTHER_ROOTS] == misses


@pytest.mark.filterwarnings("ignore::burnish.FallbackWarning")
@pytest.mark.parametrize("used", [0, 1])
def test_weights_with_one_gradient_accumulate_apart(untuned, used):
    def results(model, x):
        a, b = model.first.weight, model.second.weight
        return ((a + b) * x).sin(), (a * b * x).cos()

    model, x = Wrapped(results), torch.randn(8, 8)
    twin, fast = copy.deepcopy(model), untuned(model, x, on_miss="fallback")
    for each in (twin, fast) * 3:
        each(x)[used].sum().backward()
    assert fast.report.winner == "burnish"
    assert_close(*([layer.weight.grad for layer in each.children()] for each in (model, twin)))


def test_an_unused_result_brings_no_nan(untuned):
    model, x = Wrapped(lambda model, x: four_results(model, x)[1::3]), torch.randn(4, 8)
    assert_same_step(untuned(model, x), model, x, loss=lambda results: results[0].sum())
    assert model.first.weight.grad.isfinite().all()


def test_a_hook_that_comes_and_goes_costs_only_its_own_calls(untuned):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), torch.randn(4, 8)
    fast = untuned(model, x, on_miss="fallback")
    with model[2].register_full_backward_hook(lambda _, given, __: (-given[0],)), pytest.warns(burnish.FallbackWarning):
        assert_same_step(fast, model, x)
    assert "Node" in fast(x).grad_fn.name() and fast.fallbacks.total() == 1


def test_a_cast_of_a_weight_is_saved_and_not_made_again(untuned, monkeypatch):
    monkeypatch.setattr(training, "AUTOGRADS", training.FUSED)
    model, x = Wrapped(lambda model, x: x * (2 * model.first.bias)), torch.randn(4, 8, requires_grad=True)
    loss, before = untuned(model, x)(x).sum(), 2 * model.first.bias.detach()
    model.first.bias.data += 1
    assert_close(torch.autograd.grad(loss, x)[0], before.expand(4, 8))


def test_attentions_backward_draws_nothing():
    assert not Call("aten._scaled_dot_product_cudnn_attention_backward.default", (), {"dropout_p": 0.1}, ("g",)).draws
    assert Call("aten._scaled_dot_product_cudnn_attention.default", (), {"dropout_p": 0.1}, ("y",)).draws


def test_a_result_may_be_written_to_and_a_graph_retained(untuned):
    model, x = nn.Linear(8, 8), torch.randn(2, 4, 8)
    fast = untuned(model, x)
    assert_same_step(fast, model, x, loss=lambda out: out.relu_().sum())
    loss = fast(x).square().sum()
    first, second = (torch.autograd.grad(loss, model.weight, retain_graph=keep) for keep in (True, False))
    assert_close(first, second)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_weight_that_changes_before_the_backward_pass_is_an_error_as_in_eager(untuned):
    model, x = nn.Linear(8, 8), torch.randn(4, 8, requires_grad=True)
    loss = untuned(model, x)(x).sum()
    with torch.no_grad():
        model.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_buffer_that_the_forward_pass_overwrites_goes_back_with_its_old_value(untuned):
    class Scaled(nn.Linear):
        def forward(self, x):
            y = super().forward(x) * (self.scale + 1)
            self.scale.add_(y.detach().mean(0))
            return y

    model, x = Scaled(8, 8), torch.randn(4, 8)
    model.register_buffer("scale", torch.rand(8))
    assert_same_step(untuned(model, x), model, x)


def test_a_value_that_is_written_into_an_input_keeps_its_gradient(untuned):
    def function(model, x):
        out = torch.zeros(4, 16)
        torch._dynamo.graph_break()
        out[:, :8] = model.first(x)
        torch._dynamo.graph_break()
        return model.second(out[:, 4:12])

    model, x = Wrapped(function), torch.randn(4, 8)
    fast = untuned(model, x)
    assert any("writes to an input that needs gradients" in note for note in fast.report.notes)
    assert_same_step(fast, model, x)


def test_a_double_backward_raises(untuned):
    model, x = nn.Linear(8, 8), torch.randn(4, 8, requires_grad=True)
    with pytest.raises(burnish.BurnishError, match="create_graph"):
        torch.autograd.grad(untuned(model, x)(x).sum(), x, create_graph=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": True, "frozen": True}, "rules out `frozen`"),
        ({"train": True, "weights": "int4"}, "rules out `weights`"),
        ({"train": True, "dynamic": "batch=1..4"}, "rules out `dynamic`"),
        ({"train": True, "memory": "much"}, "not an amount of memory"),
        ({"train": True, "memory": 0}, "not an amount of memory"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(burnish.BurnishError, match=message):
        burnish.optimize(nn.Linear(8, 8), (torch.randn(4, 8),), **options)


def test_a_model_with_nothing_to_train_is_refused(untuned):
    with pytest.raises(burnish.BurnishError, match="nothing to train"):
        untuned(nn.Linear(8, 8).requires_grad_(False), torch.randn(4, 8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cross_entropy_goes_back_with_no_reduction(untuned, dtype):
    logits, labels = torch.randn(64, 500, dtype=dtype, requires_grad=True), torch.randint(500, (64,))
    labels[3] = -100
    fast = untuned(lambda logits, labels: F.cross_entropy(logits, labels), logits, labels)
    plans = [op_names(graph.plan) for graph in fast._recipe.graphs.values()]
    assert {not {"sum", "amax"}.intersection(ops) for ops in plans if "scatter" in ops} == {True}
    assert_close(*(torch.autograd.grad(loss(logits, labels), logits) for loss in (fast, F.cross_entropy)))
