import json
import os
import signal
import subprocess
import sys

import pytest
import torch

from burnish import load
from burnish.cli import targets
from burnish.core.device import Device

COMMAND = [sys.executable, "-m", "burnish"]
ENVIRONMENT = {"PYTHONPATH": os.pathsep.join(sys.path)}


def test_help_does_not_load_pytorch():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | ENVIRONMENT, check=True)
    assert all(name in done.stdout for name in ("optimize", "profile", "bench", "doctor", "regions", "mcp", "draft"))
    assert "torch" not in done.stderr


def test_optimize_saves_a_bundle_that_computes_the_same(burnish, problem, tmp_path, device):
    path, bundle = problem(), tmp_path / "new folder" / "bündel"
    result = burnish("optimize", path, "--device", device, "--budget", 0, "--force", "--json", "--out", bundle)
    assert result.exit_code == 0, result.stderr
    report = json.loads(result.stdout)
    assert report["frozen"] and report["kernels"] and report["winner"] == "burnish"
    assert "frozen" in result.stderr and "a line from the problem" in result.stderr
    model, args, _ = targets.load(targets.Request(str(path), Device.of(device)))
    with torch.no_grad():
        fast = load(bundle, model)
        torch.testing.assert_close(fast(*args), model(*args))
    assert not fast.fallbacks


def test_profile(burnish, problem, tmp_path, device):
    (tmp_path / "profile.json").write_text('{"format": "burnish profile 1"}')
    flags = "--live", "--precision", "bf16", "--device", device
    result = burnish("profile", problem(), *flags, "--out", tmp_path / "profile.json")
    assert result.exit_code == 0, result.stderr
    assert "softmax" in result.stdout and "roofline" in result.stdout
    saved = json.loads((tmp_path / "profile.json").read_text())
    assert not saved["frozen"] and saved["precision"] == "bf16" and "bf16" in result.stdout
    assert saved["entries"][0]["bytes"] == 4 * (50 + 2 * 30 * 50)


def test_doctor_runs_a_kernel(burnish, device):
    result = burnish("doctor", "--device", device, "--json")
    assert result.exit_code == 0, result.stdout
    subjects = [finding["subject"] for finding in json.loads(result.stdout)["findings"]]
    assert subjects[-1] == "trial run" and {"openai", "anthropic", "mcp", "NVRTC"} < set(subjects)
    assert ("ncu" in subjects) == (device == "cuda")


def test_doctor_names_a_missing_compiler(burnish, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    result = burnish("doctor", "--device", "cpu")
    assert result.exit_code == 2
    assert "no-such-compiler" in result.stdout


@pytest.mark.parametrize("command", ["optimize", "profile"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"old": "class Model", "new": "class class"}, "line 3: invalid syntax"),
        ({"encoding": "latin-1"}, "UTF-8"),
        ({"old": "import torch", "new": "\0"}, "not Python source"),
        ({"old": "import torch", "new": "import no_such_module"}, "line 1: ModuleNotFoundError"),
        ({"old": "import torch", "new": "raise SystemExit(0)"}, "SystemExit"),
        ({"old": "def get_inputs", "new": "def other"}, "does not define get_inputs"),
        ({"old": "[torch.randn(30, 50)]", "new": "None"}, "NoneType"),
        ({"old": "[50]", "new": "[50, 1]"}, "TypeError"),
        ({"old": "30, 50", "new": "30, 51"}, "must match"),
        ({"old": "30, 50)", "new": "30, 50), 1"}, "argument"),
        ({"old": "return (x", "new": "raise ValueError('no [/good]'); (x"}, "no [/good]"),
        ({"old": "30, 50", "new": "10**12, 50"}, "memory"),
    ],
)
def test_a_broken_problem(refused, problem, tmp_path, command, change, cause):
    assert cause in refused(command, problem(**change), "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["absent.py"], "No such file"),
        (["."], "Is a directory"),
        (["problem.py:absent"], "no function absent"),
        (["problem.py:get_inputs"], "must return (model, args)"),
        (["problem.py", "--device", "cuda:99"], "absent"),
        (["problem.py", "--device", "toaster"], "not a device"),
        (["problem.py", "--budget", "soon"], "length of time"),
        (["problem.py", "--dtype", "int3"], "bfloat16"),
        (["problem.py", "--batch", "2"], "hf:"),
        (["hf:./"], "Cannot load"),
    ],
)
def test_bad_usage(refused, problem, monkeypatch, words, cause):
    monkeypatch.chdir(problem().parent)
    assert cause in refused("optimize", *words)


@pytest.mark.parametrize("command", ["optimize", "profile"])
@pytest.mark.parametrize("out", ["problem.py", "problem.py/inside", ".", "x" * 300])
def test_a_bad_out_is_found_before_the_target_is_loaded(refused, problem, monkeypatch, command, out):
    path = problem(old="import torch", new="1 / 0")
    before = path.read_bytes()
    monkeypatch.chdir(path.parent)
    assert "ZeroDivisionError" not in refused(command, path, "--out", out)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_ctrl_c_ends_cleanly(problem, tmp_path):
    command = [*COMMAND, "optimize", problem(), "--device", "cpu", "--out", tmp_path / "out"]
    environment = os.environ | ENVIRONMENT
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment, start_new_session=True) as run:
        assert any("search" in line for line in run.stderr)
        os.killpg(run.pid, signal.SIGINT)
        rest = run.stderr.read()
    assert run.returncode == 130
    assert "Interrupted" in rest and "Traceback" not in rest
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("ranges", ["rows=2..40", "x: rows=2..40, _", "0:rows=2..40"])
def test_a_range_of_sizes(burnish, problem, monkeypatch, ranges):
    monkeypatch.setattr("burnish.runtime.missing_toolchain", lambda device: "There is no compiler.")
    result = burnish("optimize", problem(), "--force", "--json", "--device", "cpu", "--dynamic", ranges)
    assert result.exit_code == 0, result.stderr
    assert (json.loads(result.stdout)["ranges"], json.loads(result.stdout)["winner"]) == (["rows=2..40"], "burnish")


def test_ranges_that_make_no_sense(refused, problem):
    assert "another argument" in refused("optimize", problem(), "--dynamic", "a=1..4", "--dynamic", "x: a=1..4")
    assert "lies outside" in refused("optimize", problem(), "--dynamic", "rows=1..4")
    assert "holds no tensor" in refused("optimize", problem(), "--dynamic", "y: rows=1..40")


def test_the_flag_that_a_profile_names_skips_the_padding(burnish, tmp_path, monkeypatch):
    monkeypatch.setattr("burnish.runtime.missing_toolchain", lambda device: "There is no compiler.")
    (tmp_path / "padded.py").write_text(
        "import torch\nlayer = torch.nn.Linear(4, 4)\n"
        "def model(x, hidden): return layer(x).masked_fill(hidden[..., None], 0).sum(1)\n"
        "def build(): return model, (torch.randn(3, 16, 4), torch.arange(16) >= torch.tensor([[16], [4], [9]]))"
    )
    words = [f"{tmp_path / 'padded.py'}:build", "--json", "--device", "cpu"]
    mask = json.loads(burnish("profile", *words).stdout)["padding"]["skip_padding"]
    report = json.loads(burnish("optimize", *words, "--force", "--skip-padding", mask).stdout)
    assert (mask, report["winner"], report["ranges"][0]) == ("~1", "burnish", "batch=1..3")
