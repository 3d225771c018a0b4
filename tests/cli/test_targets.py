import sys

import pytest
import torch

from burnish import pipeline
from burnish.cli import targets
from burnish.cli.targets.memory import footprint
from burnish.core.device import Device
from burnish.core.errors import BurnishError


def load(target, device="cpu", **sizes):
    return targets.load(targets.Request(str(target), Device.of(device), **sizes))


def run(example):
    with torch.no_grad():
        return example.model(*example.args, **example.kwargs)


@pytest.mark.parametrize(
    "variant",
    [
        {"encoding": "utf-8-sig"},
        {"encoding": "utf-16"},
        {"old": "\n", "new": "\r\n"},
        {"old": "import torch\n", "new": "# coding: latin-1\nimport torch\n", "encoding": "latin-1"},
        {"name": "mes modèles/1 größe: [模型].py"},
    ],
)
def test_files_as_people_save_them(problem, variant):
    plain, example = load(problem("plain.py")), load(problem(**variant))
    assert example.model.__doc__ == "Größe"
    assert torch.equal(run(example), run(plain))


def test_a_problem_is_built_on_the_device_in_eval_mode(problem, device):
    example = load(problem(), device, dtype="bf16")
    assert not example.model.training
    assert (run(example).device.type, run(example).dtype) == (device, torch.bfloat16)


@pytest.mark.gpu
def test_inputs_that_need_a_cpu_are_moved(problem):
    example = load(problem(old="torch.randn(30, 50)", new="torch.from_numpy(torch.randn(30, 50).numpy())"), "cuda")
    assert run(example).is_cuda


def test_a_callable_with_keywords_a_dataclass_and_a_neighbour(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "neighbouring_module.py").write_text("def scaled(x, *, by): return x * by.value")
    (tmp_path / "make.py").write_text(
        "from __future__ import annotations\nimport dataclasses, torch, neighbouring_module\n"
        "@dataclasses.dataclass\nclass Factor:\n    value: int\n"
        "def make(): return neighbouring_module.scaled, torch.ones(2), {'by': Factor(3)}"
    )
    assert run(load(tmp_path / "make.py:make")).tolist() == [3, 3]


def test_the_footprint_is_found_without_allocating(problem):
    assert footprint(problem(old="30, 50", new="10**12, 50")) == 4 * (50 + 2 * 50 * 10**12)
    assert footprint(problem(old=".softmax(-1)", new=".sum().item()")) is None


SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
T5 = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 40}


@pytest.mark.parametrize(
    ("kind", "config", "sizes", "shape"),
    [
        ("BertModel", SMALL | {"vocab_size": 40, "max_position_embeddings": 20}, {}, (1, 20, 8)),
        ("LlamaForCausalLM", SMALL | {"vocab_size": 40}, {"batch": 3, "sequence": 5, "dtype": "bf16"}, (3, 5, 40)),
        ("T5ForConditionalGeneration", T5, {"sequence": 6}, (1, 6, 40)),
        ("ViTForImageClassification", SMALL | {"image_size": 32}, {"batch": 2}, (2, 2)),
    ],
)
def test_hugging_face_models_keep_their_weights_and_get_inputs(tmp_path, kind, config, sizes, shape):
    kind = getattr(pytest.importorskip("transformers"), kind)
    saved = kind(kind.config_class(**config))
    saved.save_pretrained(tmp_path)
    example = load(f"hf:{tmp_path}", **sizes)
    result = run(example)
    assert result[0].shape == shape
    assert result.get("past_key_values") is None
    assert ("use_cache" in example.kwargs) == saved.can_generate()
    for ours, theirs in zip(example.model.parameters(), saved.parameters(), strict=True):
        assert torch.equal(ours, theirs.to(ours.dtype))
    if "max_position_embeddings" in config:
        with pytest.raises(BurnishError, match="at most 20 tokens"):
            load(f"hf:{tmp_path}", sequence=21)


def test_a_model_that_exits_is_bad_input_and_no_success(problem):
    path = problem(old="def forward(self, x):", new="def forward(self, x):\n        raise SystemExit(0)")
    assert footprint(path) is None
    with pytest.raises(BurnishError, match="SystemExit"):
        pipeline.profile(*load(path), frozen=True)
