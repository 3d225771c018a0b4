import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from handmade import Target, call, cpp, triton

import burnish
from burnish.capture import trace
from burnish.core.plan import Launch
from burnish.core.problem import Problem
from burnish.core.verdict import Timing
from burnish.judge import TOO_LITTLE_MEMORY, Judge
from burnish.judge.trial import _bytes_to_check

LANES = "i = tl.arange(0, 32)"
KERNELS = {
    "cpp": {
        "short": cpp("short_", "for (int i = 0; i < 31; ++i) c[i] = a[i] + b[i]"),
        "ignores weights": cpp("ones", "for (int i = 0; i < 32; ++i) c[i] = a[i] + 1"),
        "scribbles": cpp("scribbles", "for (int i = 0; i < 32; ++i) a[i] = c[i] = a[i] + b[i]"),
        "overruns": cpp("overruns", "for (int i = 0; i < 37; ++i) c[i] = a[i] + b[i]"),
        "strays": cpp("strays", "for (int i = 0; i < 32; ++i) c[i] = a[i] + b[i]; b[-1] = 0"),
        "crashes": cpp("crashes", "*(volatile int*)0 = 1"),
        "hangs": cpp("hangs", "for (volatile int i = 1; i;) {}"),
    },
    "triton": {
        "short": triton("short", "a, b, c", LANES, "tl.store(c + i, tl.load(a + i) + tl.load(b + i), i < 31)"),
        "ignores weights": triton("ones", "a, b, c", LANES, "tl.store(c + i, tl.load(a + i) + 1)"),
        "scribbles": triton(
            "scribbles",
            "a, b, c",
            LANES,
            "y = tl.load(a + i) + tl.load(b + i)",
            "tl.store(c + i, y)",
            "tl.store(a + i, y)",
        ),
        "overruns": triton(
            "overruns",
            "a, b, c",
            "i = tl.arange(0, 64)",
            "tl.store(c + i, tl.load(a + i) + tl.load(b + i), i < 37)",
        ),
        "strays": triton(
            "strays", "a, b, c", LANES, "tl.store(c + i, tl.load(a + i) + tl.load(b + i))", "tl.store(b - 1, 0.0)"
        ),
        "crashes": triton("crashes", "a, b, c", LANES, "tl.store(c + i + (1 << 44), tl.load(a + i))"),
        "hangs": triton("hangs", "a, b, c", "while tl.load(b, volatile=True) != 12345.0:", "    tl.store(c, 0.0)"),
    },
}


@pytest.fixture(
    scope="module", params=[("cpp", "cpu"), pytest.param(("triton", "cuda"), marks=pytest.mark.gpu)], ids=str
)
def target(request):
    return Target(*request.param)


@pytest.fixture(scope="module")
def judge(target):
    with Judge(target.device) as judge:
        yield judge


@pytest.fixture
def plans(target):
    steps = {name: Launch(kernel, ("a", "b"), ("c",)) for name, kernel in KERNELS[target.language].items()}
    steps |= {"reference": call("add.Tensor", "a", "b", to="c"), "right": target.add("a", "b", "c")}
    return {name: target.plan("ab", [step], "c", weights="b") for name, step in steps.items()}


@pytest.fixture
def inputs(target):
    return target.randn(), torch.ones(4, 8, device=target.where)


@pytest.fixture
def trial(judge, target, plans, inputs):
    with judge.trial(Problem(plans["reference"], target.device, frozen=True), inputs) as trial:
        yield trial


def test_a_right_kernel_passes_and_the_users_tensors_are_left_alone(trial, plans, inputs):
    before = [(tensor.clone(), tensor.data_ptr()) for tensor in inputs]
    verdict = trial.check(plans["right"])
    assert verdict.passed, verdict.reason
    assert 0 < verdict.error == verdict.reference_error < 1e-7
    assert all(torch.equal(now, old) and now.data_ptr() == at for now, (old, at) in zip(inputs, before, strict=True))


@pytest.mark.parametrize(
    ("name", "check", "words"),
    [
        ("short", "values", "1 of 32 elements are wrong, the worst being nan"),
        ("ignores weights", "values", "signed"),
        ("scribbles", "inputs", "changed input 0"),
        ("overruns", "bounds", "wrote 20 bytes past the end of a float32[4, 8] tensor"),
        ("strays", "bounds", "just outside input 1"),
    ],
)
def test_a_wrong_kernel_is_rejected(trial, plans, name, check, words):
    verdict = trial.check(plans[name])
    assert (verdict.status, verdict.finding.check) == ("rejected", check) and words in verdict.reason


@pytest.mark.parametrize("weights", ["", "ab"], ids=["in the arena", "among the frozen work"])
def test_a_temporary_has_bands_too(judge, target, inputs, weights):
    last = target.add("d", "b", "c")
    reference = [call("add.Tensor", "a", "b", to="d"), call("add.Tensor", "d", "b", to="c")]
    overruns = [Launch(KERNELS[target.language]["overruns"], ("a", "b"), ("d",)), last]
    with judge.trial(Problem(target.plan("ab", reference, "c", weights), target.device, frozen=True), inputs) as trial:
        assert trial.check(target.plan("ab", [target.add("a", "b", "d"), last], "c", weights)).passed
        assert trial.check(target.plan("ab", overruns, "c", weights)).finding.check == "bounds"


def test_a_kernel_is_run_again_and_checked_as_it_was_timed(trial, target):
    if target.language != "cpp":
        pytest.skip("a Triton kernel has no state of its own")
    add = "for (int i = 0; i < 32; ++i) c[i] = a[i] + b[i]"
    flaky = cpp("flaky", f"static int calls; {add}; c[3] += calls++ == 1")
    cached = cpp(
        "cached",
        "static float *first, kept[32]; "
        f"if (a != first) {add}; "
        "if (!first) { first = a; __builtin_memcpy(kept, c, 128); } "
        "if (a == first) __builtin_memcpy(c, kept, 128)",
    )
    flaky, cached = (target.plan("ab", [Launch(one, ("a", "b"), ("c",))], "c", "b") for one in (flaky, cached))
    assert "race" in trial.check(flaky).finding.likely
    trial.time([cached], 0.01)
    assert trial.check(cached).finding.check == "timed values"


def test_an_accumulator_that_is_never_set_is_not_zero_by_luck(trial, target):
    if target.language != "cpp":
        pytest.skip("a Triton kernel has no stack")
    body = "volatile float sums[4096]; for (int i = 0; i < 32; ++i) c[i] = sums[i] + a[i] + b[i]"
    verdict = trial.check(target.plan("ab", [Launch(cpp("unset", body), ("a", "b"), ("c",))], "c", "b"))
    assert verdict.status == "rejected" and "32 of 32" in verdict.reason and "nan" in verdict.reason.lower()


def test_a_right_kernel_passes_after_it_was_timed(trial, plans):
    for _ in range(2):
        assert all(isinstance(result, Timing) for result in trial.time([plans["right"], plans["reference"]], 0.01))
        assert trial.check(plans["right"]).passed and trial.check(plans["reference"]).passed


def test_frozen_work_follows_the_redrawn_weights(judge, target, inputs):
    reference = target.plan(
        "ab", [call("add.Tensor", "b", "b", to="d"), call("add.Tensor", "a", "d", to="c")], "c", "b"
    )
    candidate = target.plan("ab", [target.add("b", "b", "d"), target.add("a", "d", "c")], "c", "b")
    with judge.trial(Problem(reference, target.device, frozen=True), inputs) as trial:
        assert trial.check(candidate).passed


def test_timings_have_one_sample_a_round(trial, plans):
    reference, right, again = trial.time([plans["reference"], plans["right"], plans["reference"]], 0.02)
    assert len(reference.samples) == len(right.samples) >= 7 and min(right.samples) > 0 and again == reference


def test_too_little_memory_is_no_rejection(trial, target):
    vast = call("new_empty.default", "a", (1 << 55,), to="d")
    plan = target.plan("ab", [vast, call("add.Tensor", "a", "b", to="c")], "c", "b", d=target.spec(1 << 55))
    for verdict in (trial.check(plan), *trial.time([plan], 0.01)):
        assert (verdict.status, verdict.reason) == ("inconclusive", TOO_LITTLE_MEMORY)


def test_a_crash_costs_only_its_own_candidate(trial, plans, capfd):
    reference, crashes, right = trial.time([plans["reference"], plans["crashes"], plans["right"]], 0.01)
    assert isinstance(reference, Timing) and isinstance(right, Timing)
    assert crashes.status == "rejected" and ("Segmentation" in crashes.reason or "illegal" in crashes.reason)
    assert crashes.finding.check == trial.check(plans["crashes"]).finding.check == "crash"
    assert trial.check(plans["right"]).passed
    assert capfd.readouterr() == ("", "")


def test_a_hang_costs_only_its_own_candidate(judge, trial, plans, monkeypatch):
    monkeypatch.setattr(judge, "patience", 3.0)
    hangs, right = trial.time([plans["hangs"], plans["right"]], 0.01)
    assert "did not finish" in hangs.reason and hangs.finding.check == "time limit" and isinstance(right, Timing)


def test_a_trial_outlives_the_examiner(judge, trial, plans):
    judge.wait_until_ready()
    os.kill(judge.examiner.pid, signal.SIGKILL)
    first = trial.check(plans["right"])
    assert first.status != "rejected"
    assert trial.check(plans["right"]).passed


def test_a_script_needs_no_guard_and_leaves_no_orphans(tmp_path):
    (tmp_path / "random.py").write_text("raise SystemExit('a file of the user was imported')")
    script = """
import os
from burnish.judge import Judge
judge = Judge("cpu")
judge.wait_until_ready()
print(judge.runner.pid, judge.examiner.pid, flush=True)
os.kill(os.getpid(), 9)
"""
    environment = os.environ | {"PYTHONPATH": str(Path(burnish.__file__).parents[1])}
    done = subprocess.run([sys.executable, "-P", "-c", script], cwd=tmp_path, env=environment, capture_output=True)
    pids = done.stdout.decode().split()
    assert len(pids) == 2, done.stderr

    def states():
        listing = subprocess.run(["ps", "-o", "stat=", "-p", ",".join(pids)], capture_output=True, text=True)
        return [state for state in listing.stdout.split() if not state.startswith("Z")]

    deadline = time.monotonic() + 30
    while states() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not states()


def test_the_memory_for_a_check_counts_the_scores_of_fused_attention():
    heads = [torch.empty(1, 16, 8192, 64, dtype=torch.bfloat16) for _ in range(3)]
    plan = trace(torch.nn.functional.scaled_dot_product_attention, *heads)
    assert _bytes_to_check(plan) > 8 * 16 * 8192**2
