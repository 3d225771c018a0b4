import json
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch
import transformers
from language_models import PAD, VOCABULARY, padded, small

import burnish
from burnish.decode import floor
from burnish.decode.limits import steady_length


class Recording:
    def __init__(self):
        self.parts, self.ends = [], 0

    def put(self, tokens):
        self.parts.append(tokens.tolist())

    def end(self):
        self.ends += 1


def both(decoding, *lengths, **arguments):
    """What Burnish's loop gives, and then transformers' own, from one seed."""
    lm, fast = decoding
    results = []
    with warnings.catch_warnings(action="error", category=burnish.FallbackWarning):
        before = fast.fallbacks
        for side in (fast, lm):
            torch.manual_seed(1)
            results.append(side.generate(**padded(*lengths, device=lm.device), **{"max_new_tokens": 12} | arguments))
    assert fast.fallbacks == before
    return results


@pytest.mark.parametrize("lengths", [(1,), (2,), (9,), (257,), (280,), (5, 1, 30), (90, 86, 1), (1, 1)], ids=str)
def test_greedy_text_and_every_steps_logits_are_eagers(decoding, lengths):
    ours, eagers = both(decoding, *lengths, return_dict_in_generate=True, output_logits=True, min_new_tokens=12)
    assert torch.equal(ours.sequences, eagers.sequences) and ours.scores is None
    torch.testing.assert_close(ours.logits, eagers.logits, rtol=0, atol=5e-5)


@pytest.mark.parametrize(
    "arguments",
    [
        {"do_sample": True, "top_k": 0},
        {"do_sample": True, "temperature": 0.6, "top_k": 7},
        {"do_sample": True, "top_p": 0.7, "min_p": 0.05, "num_return_sequences": 2},
        {"repetition_penalty": 1.8},
        {"generation_config": transformers.GenerationConfig(do_sample=True, temperature=2.0, pad_token_id=PAD)},
    ],
    ids=lambda arguments: ",".join(arguments),
)
def test_a_seed_gives_transformers_own_text(decoding, arguments):
    ours, eagers = both(decoding, 6, return_dict_in_generate=True, output_scores=True, **arguments)
    assert torch.equal(ours.sequences, eagers.sequences)
    torch.testing.assert_close(ours.scores, eagers.scores, rtol=0, atol=1e-4)


@pytest.mark.parametrize("least", [0, 5])
def test_rows_end_at_their_stop_tokens_and_are_padded(decoding, least):
    free = both(decoding, 4, 7, 2, min_new_tokens=12)[1]
    ends = [free[row, 7 + place].item() for row, place in enumerate((1, 3, 8))]
    ours, eagers = both(decoding, 4, 7, 2, eos_token_id=ends, min_new_tokens=least)
    assert torch.equal(ours, eagers)
    assert least or (ours.shape[1] < free.shape[1] and ours[0, -1] == PAD)


def test_a_streamer_hears_the_prompt_each_token_and_the_end(decoding):
    streamers = Recording(), Recording()
    for side, streamer in zip(decoding, streamers, strict=True):
        side.generate(**padded(3, 5, device=side.device), max_new_tokens=6, streamer=streamer)
    assert vars(streamers[0]) == vars(streamers[1]) and len(streamers[0].parts) > 2


def test_the_cache_can_be_filled_to_its_end(decoding):
    ours, eagers = both(decoding, decoding[1].max_length - 3, max_new_tokens=4, min_new_tokens=4)
    assert torch.equal(ours, eagers)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"no_repeat_ngram_size": 2}, "NoRepeatNGramLogitsProcessor"),
        ({"logits_processor": [lambda _, scores: -scores]}, "`logits_processor`"),
        ({"stopping_criteria": [lambda tokens, *_, **__: tokens[:, -1] % 2 == 0]}, "needs a function"),
        ({"max_new_tokens": 400, "max_time": 0.0}, "grow past max_length=300"),
        ({"num_return_sequences": 4, "do_sample": True}, "more than max_batch=3 rows"),
        ({"attention_mask": torch.tensor([[1, 0, 1, 1]])}, "not all on the left"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_it_cannot_honour_goes_to_transformers_and_is_counted(decoding, arguments, reason):
    lm, fast = decoding
    arguments = {**padded(4), "max_new_tokens": 5, **arguments}
    arguments = {name: value.to(lm.device) if torch.is_tensor(value) else value for name, value in arguments.items()}
    with pytest.warns(burnish.FallbackWarning, match=f"transformers' own loop.*{reason}"):
        torch.manual_seed(1)
        ours = fast.generate(**arguments)
    torch.manual_seed(1)
    assert torch.equal(ours, lm.generate(**arguments))
    assert [count for each, count in fast.fallbacks.items() if reason in each] == [1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": torch.zeros(1, 0, dtype=torch.int64)}, "prompt is empty"),
        ({"inputs": torch.ones(2, 2, dtype=torch.int64), "attention_mask": torch.eye(2)[[0, 0]] * 0}, "is empty"),
        ({"inputs": torch.ones(1, 301, dtype=torch.int64)}, "has 301 tokens, and max_length is 300"),
        ({"inputs": torch.tensor([[VOCABULARY]])}, "from 0 to 95"),
        ({"inputs": torch.ones(1, 9, dtype=torch.int64), "attention_mask": torch.ones(1, 5)}, r"shape \(1, 5\), and"),
        ({"inputs": torch.ones(2, 5, dtype=torch.int64), "attention_mask": torch.ones(5)}, r"shape \(5,\), and"),
        ({"inputs": "Hello"}, "is a str"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_prompt_is_refused(decoding, arguments, message):
    with pytest.raises(burnish.BurnishError, match=message):
        decoding[1].generate(**arguments)


def test_one_mask_may_serve_all_rows(decoding):
    lm, fast = decoding[:2]
    tokens, mask = torch.randint(3, VOCABULARY, (2, 5), device=lm.device), torch.arange(5, device=lm.device)[None] > 1
    ours = fast.generate(tokens, attention_mask=mask.long(), max_new_tokens=3)
    assert torch.equal(ours, lm.generate(tokens, attention_mask=mask.long().repeat(2, 1), max_new_tokens=3))


def test_embeddings_need_no_tokens(decoding):
    lm, fast = decoding[:2]
    tokens = torch.randint(3, VOCABULARY, (2, 5), device=lm.device)
    arguments = {"input_ids": tokens[:, :0], "inputs_embeds": lm.get_input_embeddings()(tokens), "max_new_tokens": 3}
    with warnings.catch_warnings(action="ignore"):
        assert torch.equal(fast.generate(**arguments), lm.generate(**arguments))


def test_a_streamer_that_generates_is_refused_and_the_decoder_goes_on(decoding):
    (lm, fast), arguments = decoding[:2], padded(3, device=decoding[0].device) | {"max_new_tokens": 2}
    with pytest.raises(burnish.BurnishError, match="streamer cannot call"):
        fast.generate(**arguments, streamer=SimpleNamespace(put=lambda _: fast.generate(**arguments)))
    assert torch.equal(fast.generate(**arguments), lm.generate(**arguments))


def test_a_misspelt_argument_gets_transformers_own_error(decoding):
    with pytest.raises(ValueError, match="temprature"), warnings.catch_warnings(action="ignore"):
        decoding[1].generate(**padded(3, device=decoding[0].device), temprature=0.5)


def test_a_bad_value_is_no_miss_and_an_absent_loop_is_none(decoding):
    lm, fast = decoding
    before = fast.fallbacks
    with pytest.raises(ValueError, match="max_new_tokens"):
        fast.generate(**padded(3, device=lm.device), max_new_tokens=0)
    assert fast.fallbacks == before and torch.equal(*both(decoding, 3, custom_generate=None))


def test_nothing_is_drawn_from_nan(decoding):
    lm, fast = decoding
    with pytest.raises(burnish.BurnishError, match="NaN"):
        fast.generate(**padded(3, device=lm.device), max_new_tokens=4, do_sample=True, temperature=1e-45)


def test_a_text_that_outgrows_the_rotation_goes_to_transformers(decoding, monkeypatch):
    lm, fast = decoding
    factors = {"short_factor": [1.0] * 16, "long_factor": [2.0] * 16}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 20, **factors}
    changing = small("phi3", original_max_position_embeddings=20, rope_parameters=rope)
    assert (steady_length(changing), steady_length(lm)) == (20, None)
    monkeypatch.setattr(fast._loop, "_steady_length", 20)
    assert torch.equal(*both(decoding, 9))
    with pytest.warns(burnish.FallbackWarning, match="beyond 20 tokens"):
        fast.generate(**padded(10, device=lm.device), max_new_tokens=12)


def test_a_model_that_takes_the_caches_length_for_the_texts_is_refused():
    sizes = {"hidden_size": 64, "num_layers": 1, "num_heads": 4, "vocab_size": VOCABULARY, "initializer_range": 0.1}
    config = transformers.GPTNeoConfig(**sizes, attention_types=[[["local"], 1]], window_size=64)
    with pytest.raises(burnish.BurnishError, match="computes something else with a cache of fixed size"):
        burnish.optimize_decode(transformers.GPTNeoForCausalLM(config).eval(), 256)


def test_threads_take_turns(decoding):
    lm, fast = decoding
    prompts, results = [padded(length, device=lm.device) for length in (3, 8, 13)], {}

    def work(number):
        results[number] = fast.generate(**prompts[number], max_new_tokens=9)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert all(torch.equal(results[at], lm.generate(**each, max_new_tokens=9)) for at, each in enumerate(prompts))


def test_new_weights_take_effect_and_an_overflow_does_not_outlast_its_text(decoding):
    lm, fast = decoding
    original = {name: value.clone() for name, value in lm.state_dict().items()}
    try:
        lm.load_state_dict({name: value * torch.nan for name, value in original.items()})
        fast.generate(**padded(40, 40, device=lm.device), max_new_tokens=3)
        lm.load_state_dict({name: value.flip(0) for name, value in original.items()})
        assert torch.equal(*both(decoding, 2, 4))
    finally:
        lm.load_state_dict(original)


def test_it_stands_in_for_the_model(decoding):
    lm, fast = decoding
    prompt = padded(5, device=lm.device)
    assert isinstance(fast, type(lm)) and fast.config is lm.config
    assert torch.equal(fast(**prompt).logits, lm(**prompt).logits)
    assert fast.report.winner == fast.prefill_report.winner == "burnish"


@pytest.mark.parametrize("check", [False, True])
def test_a_bundle_loads_and_gives_the_same_text(decoding, tmp_path, check):
    lm, fast = decoding
    fast.save(tmp_path / "bundle")
    fast.save(tmp_path / "bundle", add=True)
    loaded = burnish.load(tmp_path / "bundle", small("llama", device=lm.device, num_hidden_layers=1), check=check)
    assert (loaded.max_length, loaded.max_batch, loaded.report.winner) == (300, 3, "burnish")
    assert torch.equal(*both((lm, loaded), 9, 4))


def test_a_bundle_minds_its_model_its_folder_and_its_format(decoding, tmp_path):
    lm, fast = decoding
    fast.save(tmp_path)
    with pytest.raises(burnish.BurnishError, match="another model"):
        burnish.load(tmp_path, small("llama", device=lm.device))
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(burnish.BurnishError, match=r"holds notes\.txt"):
        fast.save(tmp_path)
    (tmp_path / "decoder.json").write_text(json.dumps({"format": "burnish decoder", "version": 99}))
    with pytest.raises(burnish.BurnishError, match="Upgrade Burnish"):
        burnish.load(tmp_path, lm)


def state_space_model():
    config = transformers.MambaConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1)
    return transformers.MambaForCausalLM(config).eval()


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), {}, "does not generate text"),
        (lambda: small("llama").train(), {}, r"Call `eval\(\)`"),
        (lambda: small("gpt2"), {"max_length": 2048}, "knows only 1024 positions"),
        (lambda: small("llama"), {"max_length": "long"}, "max_length is 'long'"),
        (lambda: small("llama"), {"max_batch": 0}, "max_batch is 0"),
        (lambda: small("llama"), {"against": "all"}, "against is 'all'"),
        (state_space_model, {}, "keys and values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_decoded_is_refused(model, arguments, message):
    with pytest.raises(burnish.BurnishError, match=message):
        burnish.optimize_decode(model(), **arguments)


def test_the_floor_counts_what_a_token_reads():
    def total(lm):
        return sum(each.nbytes for each in (*lm.parameters(), *lm.buffers()))

    lm, row, head = small("mistral"), 128 * 4, 2 * 2 * 2 * 32 * 4
    unread = (VOCABULARY - 1) * row + 16 * 4  # of the table, and the spare copy of the rotation's rates
    assert floor.token_bytes(lm, 50) == total(lm) - unread + 50 * head
    assert floor.token_bytes(lm, 500, rows=2) == total(lm) - unread + 2 * 100 * head
    experts = small("mixtral")
    assert floor.token_bytes(experts, 0) == total(experts) - unread - 2 * (4 - 2) * 3 * 192 * row
