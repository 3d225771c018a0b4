import sys

import pytest
import torch

from burnish import engines, pipeline, runtime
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


def test_values_may_be_guessed_for_a_footprint_but_not_for_ever(problem):
    assert footprint(problem(old=".softmax(-1)", new=" * x.sum().item()"), guesses=True) == footprint(problem())
    endless = "def forward(self, x):\n        while x.any():\n            pass"
    assert footprint(problem(old="def forward(self, x):", new=endless), guesses=True) is None


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_recurrent_layers_footprint_is_found_without_taking_its_steps(tmp_path, batch_first):
    (tmp_path / "lstm.py").write_text(
        "import torch\nModel = torch.nn.LSTM\n"
        f"def get_init_inputs(): return [1, 5, 1, False, {batch_first}, 0.0, True]\n"
        f"def get_inputs(): return [torch.empty({'3, 10**9' if batch_first else '10**9, 3'}, 1)]"
    )
    assert footprint(tmp_path / "lstm.py") == 4 * (2 * 20 * (1 + 5) + 3 * 10**9 * (1 + 2 * 5))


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


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 3)

    def forward(self, x, *, scale):
        with torch.no_grad():
            shift = torch.arange(3, device=x.device).cos()
        return {"scores": self.linear(x).relu() * scale + shift}


@pytest.fixture
def exported(tmp_path):
    model, args, kwargs = Scaled(), (torch.randn(5, 4),), {"scale": torch.randn(3)}
    torch.export.save(torch.export.export(model, args, kwargs), tmp_path / "model.pt2")
    return tmp_path / "model.pt2", targets.Example(model, args, kwargs)


def test_an_export_keeps_its_weights_its_example_and_its_lines(exported, device):
    path, original = exported
    example = load(path, device)
    assert run(example)["scores"].device.type == device
    torch.testing.assert_close(run(example), run(original), check_device=False)
    assert {entry.origin.partition(":")[0] for entry in pipeline.profile(*example, frozen=True).entries} == {
        "test_targets.py"
    }


@pytest.mark.parametrize("mode", [[], ["--live"]])
def test_the_bundle_of_an_export_loads(exported, burnish, tmp_path, monkeypatch, mode):
    monkeypatch.setattr(runtime, "missing_toolchain", lambda device: "There is no compiler.")
    path, original = exported
    assert burnish("optimize", path, "--force", "--device", "cpu", "--out", tmp_path / "bundle", *mode).exit_code == 0
    fast = engines.load(tmp_path / "bundle", torch.export.load(path).module())
    torch.testing.assert_close(run(original._replace(model=fast)), run(original))
    assert (fast.report.winner, fast.fallbacks) == ("burnish", {})


def test_exports_that_cannot_be_used(exported, refused, tmp_path):
    path, original = exported
    assert "Leave out --dtype" in refused("profile", path, "--dtype", "bf16")
    assert "No such file" in refused("profile", tmp_path / "absent.pt2")
    path.write_bytes(path.read_bytes()[:1000])
    assert "not a whole export" in refused("profile", path)
    torch.save(original.model.state_dict(), path)
    assert "that `torch.export.save` wrote" in refused("profile", path)
    program = torch.export.export(*original)
    program.example_inputs = None
    torch.export.save(program, path)
    assert "without its example" in refused("profile", path)


def test_timm_models_keep_their_weights_and_take_other_sizes(tmp_path):
    timm = pytest.importorskip("timm")
    saved = timm.create_model("test_vit")
    timm.models._hub.save_for_hf(saved, tmp_path, safe_serialization=True)
    for sizes, shape in [({}, (1, 3, 160, 160)), ({"batch": 2, "image": 32}, (2, 3, 32, 32))]:
        example = load(f"timm:local-dir:{tmp_path}", **sizes)
        assert (example.args[0].shape, run(example).shape) == (shape, (shape[0], 1000))
        assert torch.equal(example.model.head.weight, saved.head.weight)
    with pytest.raises(BurnishError, match="Unknown model"):
        load("timm:no_such_model")


def test_a_timm_that_cannot_be_imported_names_the_remedy(tmp_path, monkeypatch, refused):
    (tmp_path / "timm.py").write_text("raise RuntimeError('operator torchvision::nms does not exist')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "timm", raising=False)
    assert "the torchvision that was built for PyTorch" in refused("profile", "timm:resnet18")
    assert "takes no sequence" in refused("profile", "timm:resnet18", "--sequence", "8")
