import json

import pytest
import torch
from language_models import VOCABULARY, small
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from typer.testing import CliRunner

from burnish.cli.app import app

PROMPT = "w5 w9 w33"


def burnish(*words):
    return CliRunner().invoke(app, ["generate", *map(str, words), "--device", "cpu"])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model's name, the model, its tokenizer, and the run that made its bundle."""
    folder, lm = tmp_path_factory.mktemp("lm"), small("llama", num_hidden_layers=1)
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2")
    for each in (lm, tokenizer):
        each.save_pretrained(folder / "model")
    name, bundle = f"hf:{folder / 'model'}", folder / "bundle"
    run = burnish(name, PROMPT, "--max-new-tokens", 9, "--max-length", 16, "--budget", 0, "--force", "--out", bundle)
    return name, bundle, lm, tokenizer, run


def eagers(lm, tokenizer, count, **sampling):
    prompt = tokenizer(PROMPT, return_tensors="pt")["input_ids"]
    return tokenizer.decode(lm.generate(prompt, max_new_tokens=count, **sampling)[0, 3:], skip_special_tokens=True)


def test_it_streams_eagers_text_and_then_says_how_fast(saved):
    *_, lm, tokenizer, run = saved
    assert (run.exit_code, run.stdout) == (0, eagers(lm, tokenizer, 9) + "\n")
    assert "tokens a second" in run.stderr and "% of the floor" in run.stderr


def test_the_next_run_does_not_optimise_again(saved):
    name, *_, first = saved
    run = burnish(name, PROMPT, "--max-new-tokens", 9, "--max-length", 16, "--budget", 0, "--force")
    assert run.stdout == first.stdout and "Optimising" in first.stderr and "Optimising" not in run.stderr


def test_a_bundle_samples_from_a_seed_and_stops_where_the_cache_ends(saved):
    name, bundle, lm, tokenizer, _ = saved
    run = burnish(name, PROMPT, "--bundle", bundle, "--temperature", 0.7, "--top-k", 5, "--seed", 4, "--json")
    answer = json.loads(run.stdout)
    torch.manual_seed(4)
    assert answer["text"] == eagers(lm, tokenizer, 14, do_sample=True, temperature=0.7, top_k=5)
    assert answer["share_of_floor"] > 0 and not answer["fallbacks"] and "room for 14 of the 256" in run.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([""], "prompt is empty"),
        ([" "], "prompt is empty"),
        (["w5 " * 17, "--max-length", 16], "has 17 tokens, and max_length is 16"),
        ([PROMPT, "--bundle", "nowhere", "--force"], "--force is for optimising"),
        ([PROMPT, "--bundle", "nowhere"], "no decoder's bundle at nowhere"),
        ([PROMPT, "--temperature", 0, "--top-k", 3], "would do nothing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_before_any_search(saved, words, message):
    run = burnish(saved[0], *words)
    assert run.exit_code == 2 and message in run.stderr and "Optimising" not in run.stderr


def test_a_missing_folder_or_tokenizer_is_named(saved, tmp_path):
    saved[2].save_pretrained(tmp_path / "bare")
    assert "There is no folder" in burnish(f"hf:{tmp_path / 'absent'}", PROMPT).stderr
    assert "with a tokenizer" in " ".join(burnish(f"hf:{tmp_path / 'bare'}", PROMPT).stderr.split())


def test_other_commands_say_which_plan_to_name(saved):
    run = CliRunner().invoke(app, ["bundle", "list", str(saved[1])])
    assert run.exit_code == 2 and str(saved[1] / "step") in run.stderr


def test_low_bit_weights_past_the_limit_are_refused(saved, tmp_path):
    (text := tmp_path / "text.txt").write_text(" ".join([PROMPT] * 9), "utf-16")
    run = burnish(saved[0], PROMPT, "--weights", "int2", "--gptq", "--text", text, "--calibration", text, "--max-kl", 0)
    assert run.exit_code == 2 and "the KL divergence is" in run.stderr
    for words, message in ((["--gptq"], "need --weights"), (["--weights", "int4", "--text", tmp_path], "Cannot read")):
        run = burnish(saved[0], PROMPT, *words)
        assert run.exit_code == 2 and message in run.stderr
