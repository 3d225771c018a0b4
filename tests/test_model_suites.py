"""The scripts and problems behind the figures for whole models."""

import json
import runpy
from pathlib import Path

import pytest
import torch

from burnish import runtime
from burnish.cli.targets import files
from burnish.core.device import Device

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"

pytest.importorskip("transformers")


@pytest.fixture
def coverage(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr(runtime, "missing_toolchain", lambda device: "There is no compiler.")
    return runpy.run_path(str(BENCHMARKS / "coverage.py"))


def test_the_whole_models_build_in_bfloat16(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS / "models")
    paths = list((BENCHMARKS / "models").glob("[0-9]*.py"))
    assert len(paths) == 13
    for path in paths:
        model, args, _ = files.load(path, None, torch.device("meta"))
        assert {each.dtype for each in (*model.parameters(), *args) if each.is_floating_point()} == {torch.bfloat16}


def test_coverage_tells_a_result_that_ignores_the_mask(coverage, monkeypatch):
    judge = type("Idle", (), {"device": Device.of("cpu")})
    run = coverage["pipeline"].run
    monkeypatch.setattr(coverage["pipeline"], "run", lambda *given, judge: run(*given))
    result = coverage["measure"]("distilbert", judge, torch.float32)
    assert (result["right"], result["operator_share"], result["left_to_pytorch"]["addmm"]) == (True, 0, 12)

    def unmasked(module, args, kwargs):
        return args, kwargs | {"attention_mask": torch.ones_like(kwargs["attention_mask"])}

    def wrong(*given, judge):
        (fast := run(*given)).register_forward_pre_hook(unmasked, with_kwargs=True)
        return fast

    monkeypatch.setattr(coverage["pipeline"], "run", wrong)
    assert not coverage["measure"]("distilbert", judge, torch.float32)["right"]


def test_results_resume_and_never_mix_settings(coverage, tmp_path):
    path, cpu = tmp_path / "results.json", Device.of("cpu")
    coverage["Results"](path, "suite", cpu, {"budget": 1}, []).add("first", {"right": True})
    assert coverage["Results"](path, "suite", cpu, {"budget": 1}, []) == {"first": {"right": True}}
    with pytest.raises(SystemExit, match="in its settings"):
        coverage["Results"](path, "suite", cpu, {"budget": 2}, [])
    assert json.loads(path.read_text())["settings"] == {"budget": 1}
