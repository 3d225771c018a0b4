import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from burnish.cli.bench import optimizing, results, steps
from burnish.pipeline import Options
from burnish.report.suite import Result, Settings, Suite

SETTINGS = Settings("suite", "card", {}, 1.0, True, False, False)


def test_a_suite_is_measured_saved_and_resumed(burnish, refused, problem, tmp_path, device):
    folder = problem("suite/1_softmax.py").parent
    broken = problem("suite/2_broken.py", "import torch", "1 / 0")
    out = tmp_path / "results.json"
    command = ["bench", folder, "--device", device, "--budget", 0, "--live-sample", 0, "--force", "--out", out]
    first = burnish(*command, "--json")
    assert first.exit_code == 0, first.stderr
    good, bad = results.read(out).rows()
    assert not good.failure and good.kernels and good.depends_on_input
    assert good.figure == pytest.approx(good.speedup.value)
    assert good.peak_bytes.keys() == {"eager", "burnish"} and good.peak_bytes["eager"] > 0
    assert "ZeroDivisionError" in bad.failure
    assert json.loads(first.stdout)["scores"]["mean"] == pytest.approx(good.figure**0.5)
    assert str(tmp_path) not in out.read_text()

    before = out.read_bytes()
    assert "frozen True against False" in refused(*command, "--live")
    broken.unlink()
    again = burnish(*command)
    assert "0 runs to do" in again.stderr and f"{good.figure:.2f}x" in again.stdout
    assert out.read_bytes() == before


def test_training_steps_are_measured(burnish, refused, problem, tmp_path, device):
    # Only in train() mode is there anything to train.
    path = problem("suite/1_softmax.py", "(x * self.scale)", "(x * self.scale if self.training else x)")
    out = tmp_path / "results.json"
    command = ["bench", path.parent, "--device", device, "--budget", 0, "--force", "--out", out]
    done = burnish(*command, "--train")
    suite = results.read(out)
    (result,) = suite.results
    assert not result.failure and result.kernels >= 2 and result.depends_on_input and not result.floor
    assert suite.settings.train and not suite.settings.frozen and "--train" in suite.runs[0].command
    assert "forward and backward" in done.stderr
    assert steps.saved_bytes(path) == 2 * 4 * 30 * 50
    assert "train True against False" in refused(*command, "--live")
    assert "--train is for the optimiser" in refused("bench", path.parent, "--solutions", tmp_path, "--train")


@pytest.mark.gpu
def test_problems_share_a_gpu(burnish, problem, tmp_path):
    product = "x @ self.scale[:, None].expand(50, 50).contiguous()"
    problem("suite/1_matmul.py", "(x * self.scale).softmax(-1)", product)
    folder = problem("suite/2_constant.py", "(x * self.scale).softmax(-1)", "self.scale.exp()").parent
    done = burnish("bench", folder, "--budget", 0, "--jobs", 2, "--live-sample", 1, "--out", tmp_path / "out.json")
    assert done.exit_code == 0, done.stderr
    suite = results.read(tmp_path / "out.json")
    matmul, constant = suite.rows()
    assert not matmul.failure and matmul.tf32_seconds
    assert not constant.depends_on_input
    assert [each.problem for each in suite.results if not each.frozen] == ["2_constant"]


def test_merging_shards(burnish, refused, problem, tmp_path):
    for name, seconds in (("a", 1 / 2), ("b", 1 / 4), ("c", 1)):
        folder = problem(f"suite/{name}.py").parent
        result = Result(name, "", True, times={"eager": 1, "burnish": seconds}, best_pytorch="eager", winner="burnish")
        settings = replace(SETTINGS, device="other card") if name == "c" else SETTINGS
        results.add(tmp_path / f"{name}.json", Suite(settings, (name,), (), (result,)))
    command = ["bench", folder, "--merge", tmp_path / "a.json", "--merge", tmp_path / "b.json"]
    assert "other card" in refused(*command, "--merge", tmp_path / "c.json")
    merged = json.loads(burnish(*command, "--json", "--out", tmp_path / "all.json").stdout)
    assert merged == json.loads((tmp_path / "all.json").read_text())
    assert merged["scores"]["mean"] == pytest.approx(2) and merged["scores"]["failed"] == ["c"]


@pytest.mark.parametrize("contents", ["", "my notes", "[1]", '{"format": "burnish bench 1", "suite": {"runs": 3}}'])
def test_a_foreign_or_damaged_result_file_is_left_alone(refused, problem, tmp_path, contents):
    out = tmp_path / "results.json"
    out.write_text(contents)
    assert "left as it is" in refused("bench", problem().parent, "--out", out)
    assert out.read_text() == contents


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["absent"], "not a folder"),
        ([".", "--shard", "0/2"], "I/N"),
        ([".", "--jobs", 2, "--device", "cpu"], "--jobs"),
        ([".", "--out", "."], "Is a directory"),
        ([".", "--merge", "absent.json"], "No such file"),
    ],
)
def test_bad_usage(refused, problem, monkeypatch, words, cause):
    monkeypatch.chdir(problem().parent)
    assert cause in refused("bench", *words)


def test_a_damaged_store_is_reported_once(refused, problem, tmp_path, monkeypatch):
    monkeypatch.setenv("BURNISH_HOME", str(tmp_path))
    (tmp_path / "store.sqlite").write_text("This is not a database at all.")
    assert "damaged" in refused("bench", problem().parent)


def test_samples_are_added_to_a_finished_suite(burnish, refused, problem, tmp_path, device):
    path = problem(
        "suite/1_softmax.py",
        "def get_inputs():\n    return [torch.randn(30",
        "rows = 30\ndef get_inputs():\n    return [torch.randn(rows",
    )
    out = tmp_path / "results.json"
    command = ["bench", path.parent, "--device", device, "--budget", 0, "--live-sample", 0, "--force", "--out", out]
    assert burnish(*command).exit_code == 0
    again = burnish(*command, "--odd-sample", 1)
    assert "1 run to do" in again.stderr and "rows 30 to 29" in again.stdout
    usual, resized = results.read(out).results
    assert (usual.floor.bytes, resized.floor.bytes) == (4 * (2 * 30 + 1) * 50, 4 * (2 * 29 + 1) * 50)
    assert usual.without_rewrites == usual.with_defaults == pytest.approx(usual.figure)
    assert bool(usual.card_seconds) == (device == "cuda")
    assert "precision match against bf16" in refused(*command, "--precision", "bf16")
    assert "rewrites True against False" in refused(*command, "--no-rewrites")


def test_samples_come_last_and_are_the_same_for_every_shard():
    names, samples = list("abcdef"), optimizing.Samples(live=1, odd=2, max_autotune_every=3)
    jobs = optimizing._jobs({name: Path(name) for name in "bdf"}, names, samples, Options(frozen=True, ablates=True))
    found = [(job.problem, job.variant, job.options.frozen, job.options.max_autotune) for job in jobs[3:]]
    assert found == [("b", "odd sizes", True, False), ("d", "", False, False), ("f", "max-autotune", True, True)]
    assert [job.options.ablates for job in jobs] == [True] * 3 + [False] * 3
    assert len({job.group for job in jobs}) == 6


def test_the_published_results_and_a_released_versions_still_open():
    here = Path(__file__).parent
    for path in (here / "released.json", here.parents[2] / "benchmarks/results/h100-level2.json"):
        stored = json.loads(path.read_text())["scores"]
        assert results.document(results.read(path))["scores"]["mean"] == pytest.approx(stored["mean"])


def test_a_run_that_is_terminated_leaves_a_file_that_can_be_shown(burnish, problem, tmp_path):
    problem("suite/1_broken.py", "import torch", "1 / 0")
    folder = problem("suite/2_hangs.py", "import torch", "import time; time.sleep(600)").parent
    out = tmp_path / "results.json"
    command = [sys.executable, "-m", "burnish", "bench", folder, "--device", "cpu", "--out", out]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        assert any("1_broken: error" in line for line in run.stderr)
        workers = psutil.Process(run.pid).children()
        run.terminate()
    psutil.wait_procs(workers, 60, None)
    assert workers and not any(each.is_running() and each.status() != "zombie" for each in workers)
    assert "of the 1 that have been run" in burnish("bench", folder, "--merge", out).stdout
