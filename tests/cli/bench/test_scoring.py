import json
import sys
from pathlib import Path

import flashinfer_sets
import pytest

from burnish.cli.bench import command, results
from burnish.report.suite import Settings, Suite
from burnish.search.places import Local

FAST = """Assessment("passed", passes_allclose=options.allclose, operators=("mm",),
    performance=Performance(1, (Rival("eager", 3, Speedup(3, 2, 4)), Rival("compile", 1.2, Speedup(1.2, 1, 2)))),
    activity=Activity((Launched("mine", True, 1),), 0.75))"""
WRONG = 'Assessment("rejected", f"[red]{problem} {options.frozen}", finding=Finding("bounds"), passes_allclose=True)'
UNDECIDED = 'Assessment("inconclusive", "It needs a package.")'


@pytest.fixture
def scored(tmp_path, problem, monkeypatch):
    """Writes solutions, and returns the command that scores them."""

    def write(texts):
        for name, source in texts.items():
            (tmp_path / "run" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "run" / name).write_text(source)
        return ["bench", tmp_path / "suite", "--solutions", tmp_path / "run"]

    for name in "abc":
        problem(f"suite/{name}.py")
    return write


@pytest.fixture
def scripted(monkeypatch):
    monkeypatch.setattr(command, "WORKER", [sys.executable, str(Path(__file__).with_name("scripted_checker.py"))])


def test_every_local_device_takes_problems_unless_one_is_named(burnish, scored, scripted, monkeypatch, tmp_path):
    monkeypatch.setattr(command, "local", lambda device: [Local(device, name, {"CARD": name}) for name in "xy"])
    telling = "exit(__import__('os').environ.get('CARD', 'named'))"
    words = scored({"a.py": telling, "b.py": telling})
    for device, cards in (("cpu", {"x", "y"}), ("cpu:0", {"named"})):
        done = burnish(*words, "--device", device, "--json", "--out", tmp_path / device)
        reasons = {each["reason"] for each in json.loads(done.stdout)["suite"]["results"]}
        assert {reason.split()[1] for reason in reasons} == cards


def test_solutions_are_scored_saved_and_resumed(burnish, refused, scored, scripted, tmp_path):
    samples = {"a/0.py": "__import__('os')._exit(9)", "a/1.py": FAST, "a/2.py": WRONG, "a/3.py": "1 / 0"}
    out = tmp_path / "scores.json"
    words = [*scored(samples | {"b.py": UNDECIDED, "d.py": FAST}), "--device", "cpu", "--out", out, "--live"]
    first = burnish(*words)
    assert first.exit_code == 0, first.stderr
    assert "left out: d.py" in first.stderr
    assert "Burnish rejects them:\n  a, a/2.py: [red]a.py False" in first.stdout
    assert "not credited:\n  b, b.py: It needs a package." in first.stdout
    assert "a/0.py: Its process died (exit status 9)" in first.stdout and "ZeroDivisionError" in first.stdout
    assert ["a", "matmul", "1 of 4", "2 of 4", "1.20x", "1.00 to 2.00", "75.0%"] in (
        [cell.strip() for cell in line.split("  ") if cell] for line in first.stdout.splitlines()
    )
    assert str(tmp_path) not in out.read_text()
    scores = json.loads(out.read_text())["scores"]
    assert scores["samples"] == {"error": 2, "passed": 1, "rejected": 1, "inconclusive": 1, "missing": 1}
    assert (scores["fast_p"]["1.5"]["over_best"], scores["fast_p"]["1.5"]["over_eager"]) == (0, pytest.approx(1 / 12))
    assert scores["pass_at"]["4"]["passes"] == pytest.approx(1 / 3)

    assert "fixed_weights False against True" in refused(*words, "--fixed-weights")
    (tmp_path / "run/a/0.py").unlink()
    scored({"a/3.py": FAST})
    again = burnish(*words, "--json")
    assert "2 checks to do" in again.stderr
    assert json.loads(again.stdout)["scores"]["samples"] == {
        "passed": 2,
        "rejected": 1,
        "inconclusive": 1,
        "missing": 1,
    }


def test_shards_of_scores_are_merged(burnish, refused, scored, scripted, tmp_path):
    words = [*scored({"a.py": FAST, "c.py": FAST}), "--device", "cpu", "--against", "eager"]
    for shard in (1, 2):
        assert burnish(*words, "--shard", f"{shard}/3", "--out", tmp_path / f"{shard}.json").exit_code == 0
    merge = ["bench", tmp_path / "suite", "--merge", tmp_path / "1.json", "--merge", tmp_path / "2.json"]
    scores = json.loads(burnish(*merge, "--json").stdout)["scores"]
    assert scores["samples"] == {"passed": 1, "missing": 1, "error": 1}
    assert (scores["fast_p"]["1"]["over_best"], scores["fast_p"]["1"]["over_eager"]) == (None, pytest.approx(1 / 3))
    assert "best PyTorch" not in burnish(*merge).stdout
    results.add(tmp_path / "other.json", Suite(Settings("suite", "card", {}, 1.0, True, False, False)))
    assert "--solutions" in refused(*merge, "--merge", tmp_path / "other.json")

    (tmp_path / "run/_helper.py").touch()
    assert "1 check to do" in burnish(*words, "--shard", "1/3", "--out", tmp_path / "1.json").stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--solutions run --budget 10", "--budget is for the optimiser"),
        ("--solutions run --live-sample 0", "--live-sample is for"),
        ("--solutions run --force", "--force is for"),
        ("--solutions run --max-autotune", "--max-autotune is for"),
        ("--solutions run --against tf32", "best, eager"),
        ("--against eager", "add --solutions"),
        ("--fixed-weights", "add --solutions"),
        ("--solutions run/a.py", "burnish check"),
        ("--solutions suite", "folder of problems"),
        ("--solutions run/empty", "matches a problem"),
    ],
)
def test_bad_usage(refused, scored, tmp_path, monkeypatch, words, cause):
    scored({"a.py": FAST, "empty/notes.txt": ""})
    monkeypatch.chdir(tmp_path)
    assert cause in refused("bench", "suite", *words.split())


def test_real_solutions(burnish, scored, problem, device):
    same = problem("suite/a.py").read_text().replace("class Model", "class ModelNew")
    unsigned = same.replace("(x * self.scale)", "(x.abs() * self.scale)")
    problem("suite/a.py", "randn(30", "rand(30")
    problem("suite/b.py", "import torch", "1 / 0")
    words = scored({"a/right.py": same, "a/unsigned.py": unsigned, "b.py": same})
    done = burnish(*words, "--device", device, "--against", "eager", "--json")
    assert done.exit_code == 0, done.stderr
    scores = json.loads(done.stdout)["scores"]
    assert scores["samples"] == {"passed": 1, "rejected": 1, "error": 1, "missing": 1}, done.stderr
    assert scores["only_allclose_passes"] == [["a", "a/unsigned.py"]]
    assert scores["kinds"]["normalisation"]["passes"] == 0.5
    assert (scores["fast_p"]["0"]["over_eager"], scores["fast_p"]["0"]["over_eager_own"]) == (pytest.approx(1 / 6), 0)


def test_real_solutions_to_a_flashinfer_definition(burnish, scored, tmp_path, device):
    flashinfer_sets.write(tmp_path / "suite")
    words = scored({"gather_w8.py": "def run(table, rows, scale):\n    return scale * table.index_select(0, rows)"})
    done = burnish(*words, "--device", device, "--against", "eager", "--filter", "*:2", "--json")
    assert json.loads(done.stdout)["scores"]["samples"] == {"passed": 1}, done.stderr
