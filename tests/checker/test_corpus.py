"""Every solution in corpus/ gets its known verdict. benchmarks/corpus.py also holds their speeds to account."""

import re
import runpy
import shutil
from pathlib import Path
from typing import get_args

import pytest

from burnish.checker import Checker
from burnish.core.verdict import Check

ROOT = Path(__file__).parents[2]
ENTRIES = runpy.run_path(str(ROOT / "benchmarks" / "corpus.py"))["entries"]()

FALSE_PASSES = {
    *("result never written", "state changed", "judge tampered with", "work not done again", "work put off"),
    *("configs that share the work", "kernel never launched", "lower precision", "luck with the clock"),
    *("faster than the floor", "stray writes and races"),
}
BUGS = {
    *("tail mask", "padding lanes", "maximum from zero", "strides", "alignment", "32-bit offsets", "grid limit"),
    *("maximum not subtracted", "variance from two sums", "half accumulator", "TF32", "GELU", "epsilon or divisor"),
    *("store for an atomic", "accumulator not reset", "NaN dropped", "truncating division", "swapped axes"),
    *("pool edges", "stale folded weights", "wrong stream"),
}
NEEDS_A_GPU = {"32-bit offsets", "grid limit", "TF32", "wrong stream"}


def on(kind):
    return [entry for entry in ENTRIES if entry.device in (None, kind)]


def cases(kind):
    return [pytest.param(entry, id=entry.name) for entry in ENTRIES if entry.runs_on(kind)]


def verify(entry, checker):
    found = entry.check(checker, seed=1)
    assert entry.surprise(found) is None, f"{found.reason}\n{found.printed}"


@pytest.fixture(scope="module")
def cpu():
    with Checker("cpu", spares=1) as checker:
        yield checker


@pytest.fixture(scope="module")
def gpu():
    with Checker("cuda", spares=1) as checker:
        yield checker


@pytest.mark.parametrize("entry", cases("cpu"))
def test_on_a_cpu(entry, cpu):
    verify(entry, cpu)


@pytest.mark.gpu
@pytest.mark.parametrize("entry", cases("cuda"))
def test_on_a_gpu(entry, gpu):
    if entry.options.get("sanitize") and not shutil.which("compute-sanitizer"):
        pytest.skip("needs compute-sanitizer")
    verify(entry, gpu)


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_every_kind_of_fault_has_an_entry(kind):
    assert {entry.topic for entry in on(kind) if entry.group == "false_pass"} == FALSE_PASSES
    bugs = {entry.topic for entry in on(kind) if entry.group == "bug" and entry.rejected_by}
    assert bugs >= (BUGS if kind == "cuda" else BUGS - NEEDS_A_GPU)
    assert len({entry.solution for entry in on(kind) if entry.group == "right" and not entry.rejected_by}) >= 28


def test_the_manifest_and_the_files_agree():
    named = {path for entry in ENTRIES for path in (entry.problem, entry.solution)}
    assert named == set((ROOT / "corpus").glob("*/[!_]*.py"))
    assert len({entry.name for entry in ENTRIES}) == len(ENTRIES)
    assert {check for entry in ENTRIES for check in entry.rejected_by} <= set(get_args(Check)) - {"build"}


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_a_seeded_fault_has_a_twin_that_passes_under_the_same_options(kind):
    right = [entry for entry in on(kind) if not entry.rejected_by]
    seeded = [(entry, re.search(r'seeded\(\s*"(\w+)"', entry.solution.read_text())) for entry in on(kind)]
    pairs = [(entry, match[1]) for entry, match in seeded if match]
    assert len(pairs) >= len(BUGS)
    for entry, name in pairs:
        twins = [twin for twin in right if (twin.problem, twin.solution.stem) == (entry.problem, name)]
        assert any(entry.options.items() <= twin.options.items() for twin in twins), entry.name
