"""Programs that capture must get right, through export and through Dynamo."""

import gc
import random
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from burnish import GuardError
from burnish.capture import pieces

Pair = namedtuple("Pair", "low high")


@dataclass(frozen=True, slots=True)
class Result:
    pair: Pair
    extras: dict
    label: str = "scores"


@torch.library.custom_op("burnish_tests::cubed", mutates_args=())
def cubed(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.cpu().numpy() ** 3).to(x.device)


@torch.library.custom_op("burnish_tests::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


cubed.register_fake(torch.empty_like)


def is_exported(fast):
    return fast.report.frozen and not any("Dynamo" in note for note in fast.report.notes)


def test_nested_arguments_and_results_keep_their_classes(unsearched, frozen):
    def model(batch, *, scale):
        low, high = batch["x"] * scale, batch["rest"][0].high + 1
        return Result(Pair(low, high), OrderedDict(top=low.max(0), none=None, size=low.shape))

    def draw():
        return {"x": torch.randn(3, 4), "rest": [Pair(None, torch.randn(4))]}

    fast = unsearched(model, draw(), kwargs={"scale": 2.5}, frozen=frozen)
    batch = draw()
    actual, expected = fast(batch, scale=2.5), model(batch, scale=2.5)
    assert (type(actual), type(actual.pair), type(actual.extras)) == (Result, Pair, OrderedDict)
    assert (actual.label, actual.extras["none"], actual.extras["size"]) == ("scores", None, torch.Size([3, 4]))
    assert_close((actual.pair, actual.extras["top"].indices), (expected.pair, expected.extras["top"].indices))
    assert is_exported(fast) == frozen


def test_a_hugging_face_model_returns_its_own_output_class(unsearched):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).eval()
    tokens, mask = torch.randint(50, (2, 6)), torch.ones(2, 6, dtype=torch.long)
    fast = unsearched(model, kwargs={"input_ids": tokens, "attention_mask": mask}, frozen=True)
    mask[1, 3:] = 0  # the example hid nothing
    actual, expected = fast(tokens, mask), model(tokens, mask)
    assert is_exported(fast)
    assert type(actual) is type(expected) and actual.attentions is None and actual[0] is actual.last_hidden_state
    assert_close(dict(actual), dict(expected))


def test_writes_reach_the_argument_and_results_alias_as_in_eager(unsearched, frozen, device):
    def model(x):
        x[:, 0] += 1
        doubled = x * 2
        return x, x[1], doubled, doubled.t()

    example = torch.zeros(3, 4, device=device)
    fast = unsearched(model, example, frozen=frozen)
    assert not example.any()
    x = torch.zeros(2, 3, 4, device=device)[1]  # it does not begin where its storage does
    same, row, doubled, transposed = fast(x)
    assert same is x and row.data_ptr() == x[1].data_ptr() and doubled.data_ptr() == transposed.data_ptr()
    assert x[:, 0].eq(1).all() and doubled[:, 0].eq(2).all()


def test_arguments_may_not_overlap_when_one_is_written(unsearched, frozen):
    def model(target, source):
        target += 1
        return source * 2

    fast = unsearched(model, torch.randn(4), torch.randn(4), frozen=frozen, on_miss="fallback")
    memory = torch.zeros(8)
    assert not fast(memory[:4], memory[4:]).any() and not fast.fallbacks
    memory.zero_()
    with pytest.warns(match="shares memory"):
        assert fast(memory[:4], memory[2:6]).tolist() == [2, 2, 0, 0]


def test_batch_norm_in_training_is_left_as_it_was_and_then_keeps_learning(unsearched, frozen, device):
    model, twin = nn.BatchNorm1d(5).to(device), nn.BatchNorm1d(5).to(device)
    fast = unsearched(model, torch.randn(8, 5, device=device), frozen=frozen)
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    for x in torch.randn(2, 8, 5, device=device):
        assert_close(fast(x), twin(x))
    assert_close(model.state_dict(), twin.state_dict())
    assert is_exported(fast) == frozen


def test_one_example_passed_twice_serves_for_two_tensors_and_for_one(unsearched, frozen):
    x, y = torch.randn(2, 6)
    fast = unsearched(lambda a, b: a * 2 - b, x, x, frozen=frozen)
    assert_close((fast(x, y), fast(y, y)), (x * 2 - y, y))


def test_tied_weights_constants_and_tensors_in_closures(unsearched, frozen, device):
    table, head, offset = nn.Embedding(9, 4), nn.Linear(4, 9), torch.randn(9, device=device)
    head.weight = table.weight
    table.to(device), head.to(device)

    def model(tokens):
        scores = head(table(tokens)) + offset
        return scores[:, [0, 2]] * torch.tensor([0.1, 3.0], device=device) + torch.tensor(2)

    fast = unsearched(model, torch.tensor([1, 2, 3], device=device), frozen=frozen)
    tokens = torch.tensor([8, 0, 5], device=device)
    assert_close(fast(tokens), model(tokens))
    assert is_exported(fast) == frozen


def test_branches_on_data_break_the_graph_and_an_unseen_branch_misses(unsearched, frozen):
    layer = nn.Linear(4, 4)

    def model(x):
        y = layer(x).relu()
        return y + 1 if x[0, 0] > 0 else y.sin()

    fast = unsearched(model, torch.ones(2, 4), frozen=frozen, on_miss="fallback")
    assert any("graph breaks at test_capture.py" in note for note in fast.report.notes)
    x = torch.rand(2, 4)
    assert_close(fast(x), model(x))
    assert not fast.fallbacks
    with pytest.warns(match="a branch differs"):
        assert_close(fast(-x), model(-x))


def test_equal_layers_after_a_graph_break_keep_their_own_frozen_weights(unsearched):
    class Layer(nn.Linear):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x).tanh() * bool(x.isfinite().any())

    model = nn.Sequential(Layer(4, 4), Layer(4, 4))
    x = torch.randn(2, 4)
    fast = unsearched(model, x, frozen=True)
    assert_close(fast(x), model(x))
    model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})
    assert_close(fast(x), model(x))


def test_custom_operators_stay_calls_and_one_that_writes_costs_only_itself(unsearched, frozen):
    def model(x):
        y = cubed(x.sin())
        double_(y)
        return y.cos()

    fast = unsearched(model, torch.randn(5), frozen=frozen)
    x = torch.randn(5)
    assert_close(fast(x), model(x))
    assert fast.report.left_to_pytorch == {"burnish_tests.cubed": 1}
    assert {region.ops for region in fast.report.regions} == {("sin",), ("cos",)}
    assert any("stays with PyTorch" in note for note in fast.report.notes)


def test_control_flow_operators_and_compiled_parts_inside_the_model(unsearched):
    graphs = []
    inner = torch.compile(lambda x: x.exp(), backend=lambda graph, inputs: graphs.append(graph) or graph.forward)

    def model(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (inner(x),)) + 1

    x = torch.rand(3)
    fast = unsearched(model, x, frozen=True)
    assert_close([fast(x), fast(-x)], [x.exp().sin() + 1, (-x).exp().cos() + 1])
    assert any("PyTorch, because it uses a higher-order" in note for note in fast.report.notes)
    inner(x)
    assert len(graphs) == 1  # Dynamo has not been put off the user's own function


def test_a_container_that_is_returned_twice_stays_one(unsearched):
    def model(x):
        shared = [x + 1]
        return shared, {"again": shared}

    fast = unsearched(model, torch.ones(2), frozen=True)
    first, second = fast(torch.zeros(2))
    assert is_exported(fast) and first is second["again"] and first[0].eq(1).all()


def test_autocast_is_part_of_the_plan_and_of_the_guards(unsearched, frozen, device):
    layer = nn.Linear(8, 8).to(device)

    def model(x):
        with torch.autocast(device, enabled=False):
            exact = layer(x)
        return layer(x), exact

    x = torch.randn(3, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        fast = unsearched(model, x, frozen=frozen)
        assert_close(fast(x), model(x))
    with pytest.raises(GuardError, match="autocast"):
        fast(x)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers_stay_whole(unsearched, frozen, layer, device):
    model = layer(3, 4, batch_first=True, bidirectional=True).to(device).eval()
    x = torch.randn(3, 2, 3, device=device)
    fast = unsearched(model, x, frozen=frozen)
    assert [region.ops for region in fast.report.regions].count((layer.__name__.lower(),)) == 1
    model.weight_hh_l0 = nn.Parameter(model.weight_hh_l0 * 2)
    fast.refresh()
    assert_close(fast(x), model(x), check_stride=True)


def test_garbage_that_a_model_refers_to_weakly_outlives_tracing(unsearched, monkeypatch):
    model, x = nn.LSTM(3, 4).eval(), torch.randn(3, 2, 3)
    fast = unsearched(model, x, frozen=False)
    replaced = [model.weight_hh_l0]  # the layer keeps a weak reference to it until its next call
    model.weight_hh_l0 = nn.Parameter(model.weight_hh_l0 * 2)
    split = pieces.split

    def split_amid_garbage(*args):  # between Dynamo's reading of the model and its writing of guards
        cycle = [replaced.pop()]
        cycle.append(cycle)
        del cycle
        if gc.isenabled():
            gc.collect()
        return split(*args)

    monkeypatch.setattr(pieces, "split", split_amid_garbage)
    assert_close(fast(x), model(x))
    assert not replaced and gc.isenabled()


def test_results_have_eagers_strides_when_tracing_takes_another_path(unsearched):
    attention = nn.MultiheadAttention(8, 2, batch_first=True).eval()

    def model(x):
        return attention(x, x, x, need_weights=False)[0]

    x = torch.randn(2, 5, 8)
    assert_close(unsearched(model, x, frozen=True)(x), model(x), check_stride=True)


def test_dropout_draws_what_eager_draws(unsearched, frozen, device):
    model, x = nn.Dropout(0.5), torch.randn(64, device=device)
    fast = unsearched(model, x, frozen=frozen)
    results = []
    for function in (fast, model):
        torch.manual_seed(3)
        results.append([function(x), function(x)])
    assert_close(*results)


def test_side_effects_on_python_state_are_kept_and_optimising_has_none(unsearched, frozen):
    model, seen = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), {}
    model[0].register_forward_hook(lambda module, args, result: seen.update(latest=result))
    fast = unsearched(model, torch.randn(2, 4), frozen=frozen)
    assert not seen and not is_exported(fast)
    x = torch.randn(2, 4)
    fast(x)
    assert_close(seen["latest"], nn.functional.linear(x, model[0].weight, model[0].bias))


def test_a_cache_that_the_first_call_fills(unsearched, frozen):
    class Cached(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(4.0).exp()
            return x * self.table

    model, x = Cached(), torch.randn(4)
    fast = unsearched(model, x, frozen=frozen)
    assert model.table is None
    assert_close([fast(x), fast(x), fast(x)], [model(x)] * 3)


def test_optimising_leaves_every_generator_alone(unsearched):
    def states():
        return random.getstate(), torch.get_rng_state().tolist()

    def model(x):
        random.random()
        return x + torch.rand(4)

    x = torch.randn(4)
    before = states()
    fast = unsearched(model, x, frozen=True)
    assert states() == before and not is_exported(fast)


def test_inference_mode_inside_and_around(unsearched, frozen):
    layer = nn.Linear(4, 4)
    model = torch.inference_mode()(lambda x: layer(x).relu_().view(-1))
    with torch.inference_mode():
        x = torch.randn(2, 4)
        fast = unsearched(model, x, frozen=frozen)
        assert_close(fast(x), model(x))
    assert fast.report.regions


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_pytorchs_fused_transformer_layers_have_parts_to_tune(unsearched, norm_first, activation, device):
    options = {"activation": activation, "norm_first": norm_first, "batch_first": True}
    layer = nn.TransformerEncoderLayer(8, 2, 16, **options).to(device).eval()
    causal = torch.ones(5, 5, dtype=torch.bool, device=device).triu(1)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)

    def model(x):
        masked = layer(x, src_key_padding_mask=padding), layer(x, causal, padding)
        attended = *layer.self_attn(x, x, x), layer.self_attn(x, x, x, need_weights=False)[0]
        return layer(x), *masked, *(each.contiguous() for each in attended)

    fast = unsearched(model, torch.randn(2, 5, 8, device=device))
    x = torch.randn(2, 5, 8, device=device)
    assert_close(fast(x), model(x), check_stride=True)
    assert not any("transformer" in op or "multi_head" in op for op in fast.report.left_to_pytorch)


def test_a_model_whose_module_was_never_registered(unsearched):
    namespace = {"__name__": "loaded_from_a_path", "torch": torch}
    exec("class Model(torch.nn.Linear):\n def forward(self, x): return torch.tanh(super().forward(x))", namespace)
    model, x = namespace["Model"](4, 4), torch.randn(2, 4)
    fast = unsearched(model, x)
    assert_close(fast(x), model(x))
    assert any("tanh" in region.ops for region in fast.report.regions)


def test_the_last_check_does_not_use_up_the_calls_that_may_trace(unsearched, monkeypatch):
    monkeypatch.setattr("burnish.capture.dynamo.TRACING_CALLS", 1)
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast = unsearched(model, x)
    with torch.inference_mode():
        assert_close(fast(x), model(x))
