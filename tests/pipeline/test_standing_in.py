"""The result works where the model did."""

import inspect
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import burnish
from burnish import FallbackWarning

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film"]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 32), nn.Linear(32, 16)
        self.table = torch.randn(16)  # no buffer, so the class moves it itself
        self.eval()

    def forward(self, x, *, scale=2.0):
        return (self.second(self.first(x).relu()) * scale + self.table).softmax(-1)

    def to(self, *args, **kwargs):
        self.table = self.table.to(*args, **kwargs)
        return super().to(*args, **kwargs)


def test_libraries_see_the_models_class_signature_and_attributes(unsearched):
    model, x = Model(), torch.randn(3, 16)
    fast = unsearched(model, x)
    assert isinstance(fast, Model) and isinstance(fast, burnish.Optimized) and not isinstance(model, burnish.Optimized)
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert {"table", "first", "report", "refresh"} <= set(dir(fast))
    assert repr(fast).startswith("Optimized(")
    fast.register_forward_hook(lambda module, args, result: -result)
    assert_close(fast(x), -model(x))
    del fast.table
    assert not hasattr(model, "table")


def test_a_sequential_keeps_its_items_and_a_function_its_modes(unsearched):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(3, 4)
    fast = unsearched(model, x)
    assert (len(fast), list(fast), fast[1]) == (2, list(model), model[1])
    assert_close(torch.compile(fast, backend="eager", fullgraph=True)(x), model(x))
    function = unsearched(lambda x: x + 1, x)
    assert function and not function.eval().to("cpu").training


@pytest.mark.parametrize("through", ["result", "model", "parent"])
def test_a_cast_takes_effect_and_can_be_undone(unsearched, frozen, through):
    model, ids = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4)), torch.tensor([1, 5])
    fast = unsearched(model, ids, frozen=frozen, on_miss="fallback")
    target = {"result": fast, "model": model, "parent": nn.Sequential(fast)}[through]
    assert target.to("cpu") is target
    assert_close(fast(ids), model(ids))
    target.bfloat16()
    with pytest.warns(FallbackWarning):
        assert_close(fast(ids), model(ids))
    target.float()
    assert_close(fast(ids), model(ids))  # with the rounded weights
    assert fast.fallbacks.total() == 1


def test_the_models_own_way_to_move_is_used(unsearched):
    model = Model()
    unsearched(model, torch.randn(3, 16)).to(torch.float64)
    assert model.table.dtype == model.first.weight.dtype == torch.float64


@pytest.mark.parametrize("called", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("optimised", [torch.no_grad, torch.inference_mode])
def test_inference_mode_on_either_side(unsearched, frozen, optimised, called):
    with optimised():
        model = Model()
        fast = unsearched(model, torch.randn(3, 16), frozen=frozen)
    with called():
        x = torch.randn(3, 16)
        assert_close(fast(x), model(x))
        assert fast(x).is_inference() == model(x).is_inference()


def test_autocast_on_either_side(unsearched, frozen, device):
    model, x = Model().to(device), torch.randn(3, 16, device=device)
    optimize = partial(unsearched, model, x, frozen=frozen, on_miss="fallback")
    plain = optimize()
    with torch.autocast(device, torch.bfloat16):
        cast = optimize()
        assert_close(cast(x), model(x))
        with pytest.warns(FallbackWarning, match="autocast"):
            assert_close(plain(x), model(x))
    assert (cast.fallbacks.total(), plain.fallbacks.total()) == (0, 1)


def test_several_threads_at_once(tuned, frozen, device):
    model, inputs = Model().to(device), torch.randn(64, 100, 16, device=device)
    fast = tuned(model, inputs[0], frozen=frozen)
    assert fast.report.kernels
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(torch.inference_mode()(lambda x: fast(x)), inputs))
    assert_close(torch.stack(results), model(inputs))


def test_a_thread_may_call_while_another_traces(unsearched, monkeypatch):
    def line_of(stack_trace):
        if not results:
            with ThreadPoolExecutor(1) as other:
                results.append(other.submit(torch.no_grad()(fast), x).result())
        return ""

    model, x, results = Model(), torch.randn(3, 16), []
    fast = unsearched(model, x)
    fast(x)
    monkeypatch.setattr("burnish.capture.pieces.line_of", line_of)
    with torch.inference_mode():
        assert_close([fast(x), *results], [model(x)] * 2)


@pytest.mark.gpu
def test_side_streams_wait_for_their_own_inputs_and_share_no_memory(tuned, frozen):
    model, inputs = Model().to("cuda"), torch.randn(20, 100, 16, device="cuda")
    fast, streams, results = tuned(model, inputs[0], frozen=frozen), [torch.cuda.Stream() for _ in range(2)], []
    torch.cuda.synchronize()
    for turn, x in enumerate(inputs):
        with torch.cuda.stream(streams[turn % 2]):
            torch.cuda._sleep(5_000_000)  # work on any other stream would run before its input is there
            results.append(fast(x * 2).clone())
    torch.cuda.synchronize()
    assert_close(torch.stack(results), model(inputs * 2))


@pytest.fixture
def saved_bert(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=len(WORDS), initializer_range=0.5, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path)
    transformers.BertTokenizer({word: index for index, word in enumerate(WORDS)}).save_pretrained(tmp_path)
    return str(tmp_path)


def test_a_transformers_pipeline(unsearched, saved_bert, frozen, caplog, monkeypatch):
    import transformers

    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    eager = transformers.pipeline("text-classification", saved_bert, device="cpu")
    fast = unsearched(eager.model, kwargs=eager.tokenizer(["a good film"] * 2, return_tensors="pt"), frozen=frozen)
    ours = transformers.pipeline("text-classification", fast, tokenizer=eager.tokenizer, device="cpu")
    texts = ["a bad film", "good"]  # padded, as the example was not
    scores = [[answer["score"] for answer in each(texts, batch_size=2)] for each in (ours, eager)]
    assert_close(*scores, rtol=1e-5, atol=0)
    assert ours.model is fast and "not supported" not in caplog.text


def test_encode_of_sentence_transformers(unsearched, saved_bert, frozen):
    encoder = pytest.importorskip("sentence_transformers").SentenceTransformer(saved_bert, device="cpu").eval()
    texts = ["a bad film", "good"]
    expected = encoder.encode(texts)
    example = {**encoder.tokenizer(["a good film"] * 2, return_tensors="pt"), "return_dict": True}
    encoder[0].model = unsearched(encoder[0].model, kwargs=example, frozen=frozen)
    assert_close(encoder.encode(texts), expected)
