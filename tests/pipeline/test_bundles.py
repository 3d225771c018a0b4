import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import burnish
from burnish import BurnishError
from burnish.core.device import H100
from burnish.runtime import bundle


def make(activation=nn.GELU, width=16):
    return nn.Sequential(nn.Linear(8, width), activation()).eval()


@pytest.fixture(scope="module")
def original(tmp_path_factory, tuned):
    folder = tmp_path_factory.mktemp("bundles") / "a bündle"
    tuned(make(), torch.randn(4, 8), frozen=True).save(folder)
    return folder


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def test_a_bundle_holds_source_and_serves_a_model_with_other_weights(saved):
    model, x = make(), torch.randn(4, 8)
    fast = burnish.load(saved, model)
    assert_close(fast(x), model(x))
    assert fast.report.kernels and not fast.fallbacks
    assert {file.read_text() for file in saved.glob("kernels/*.cpp")} == {each.source for each in fast.report.kernels}
    assert fast.report.kernels[-1].name in (saved / "plans/0_run.py").read_text()
    assert (saved / "plans/0_prepare.py").exists()


def test_loading_needs_no_compiler_judge_search_or_trace(saved):
    script = """
import sys
import burnish
assert "torch" not in sys.modules
import torch
from burnish.engines import start
start.export = None
model, x = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU()).eval(), torch.randn(4, 8)
fast = burnish.load(sys.argv[1], model)
with torch.no_grad():
    torch.testing.assert_close(fast(x), model(x))
assert not fast.fallbacks and not {"burnish.compiler", "burnish.judge", "burnish.search"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, saved], check=True)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: make(width=12), r"0\.weight was float32\[16, 8\] on cpu, and is now float32\[12, 8\]"),
        (lambda: make().to("meta"), "on meta"),
        (lambda: make(nn.ReLU), "1 was a GELU, and is now a ReLU"),
        (lambda: make(lambda: nn.GELU("tanh")), "computes something else"),
        (lambda: "model.pt", "not a model"),
    ],
)
def test_another_model_is_refused(saved, other, message):
    with pytest.raises(BurnishError, match=message):
        burnish.load(saved, other())


def test_a_difference_that_changes_nothing_is_let_through(saved):
    model, x = make(), torch.randn(4, 8)
    model.checkpoint = "elsewhere"
    assert_close(burnish.load(saved, model)(x), model(x))


def test_an_absent_device_is_refused(saved):
    recipe, report = bundle.read(saved)
    bundle.write(saved, replace(recipe, device=replace(H100, index=63)), report)
    with pytest.raises(BurnishError, match="absent"):
        burnish.load(saved, make())


def edit_manifest(folder, **changes):
    file = folder / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (shutil.rmtree, "no bundle at"),
        (lambda folder: (folder / "manifest.json").unlink(), "not a Burnish bundle"),
        (lambda folder: (folder / "manifest.json").write_text("[]"), "not a Burnish bundle"),
        (lambda folder: (folder / "manifest.json").write_bytes(b'{"for\xff'), "damaged"),
        (lambda folder: edit_manifest(folder, version=99), "Upgrade Burnish"),
        (lambda folder: edit_manifest(folder, recipe={}), "manifest.json has changed"),
        (lambda folder: next(folder.glob("kernels/*")).write_text(""), r"\.cpp has changed"),
        (lambda folder: (folder / "report.json").unlink(), "report.json is missing"),
    ],
)
def test_a_damaged_or_foreign_bundle_is_refused(saved, harm, message):
    harm(saved)
    with pytest.raises(BurnishError, match=message):
        burnish.load(saved, make())


def test_saving_replaces_only_a_bundle(saved, tmp_path):
    fast = burnish.load(saved, make())
    fast.save(saved)
    fast.save(tmp_path / "new" / "deep")
    (mine := saved / "notes.txt").write_text("mine")
    for place in (saved, mine, tmp_path, mine / "below"):
        with pytest.raises(BurnishError):
            fast.save(place)
    assert mine.read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["copy", "new"]
    assert burnish.load(saved, make()).report == fast.report


def test_a_bundle_with_graph_breaks(unsearched, frozen, tmp_path):
    class Broken(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y.exp() if y.isfinite().all() else y

    x = torch.randn(2, 3)
    unsearched(Broken(3, 3), x, frozen=frozen).save(tmp_path / "bundle")
    model = Broken(3, 3)
    assert_close(burnish.load(tmp_path / "bundle", model)(x), model(x))


def test_results_of_a_class_that_cannot_be_imported(unsearched, tmp_path):
    class Box:
        def __init__(self, value):
            self.value = value

    def model(x):
        return Box(x * 2)

    x = torch.randn(3)
    unsearched(model, x, frozen=True).save(tmp_path / "bundle")
    result = burnish.load(tmp_path / "bundle", model)(x)
    assert type(result) is Box and torch.equal(result.value, x * 2)


def test_the_class_of_a_result_may_move_from_a_script_to_a_module(unsearched, tmp_path):
    def defined_in(module):
        namespace = {"__name__": module}
        exec("class Scores(dict): pass\ndef model(x): return Scores(top=x.amax())", namespace)
        return namespace["model"], namespace["Scores"]

    x = torch.randn(4)
    unsearched(defined_in("__main__")[0], x, frozen=True).save(tmp_path / "bundle")
    model, scores = defined_in("serving")
    result = burnish.load(tmp_path / "bundle", model)(x)
    assert type(result) is scores and result["top"] == x.amax()
