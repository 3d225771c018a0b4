import json

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from typer.testing import CliRunner

from burnish import export
from burnish.cli import targets
from burnish.cli.app import app

PROBLEM = '''\
from __future__ import annotations
import torch

class Model(torch.nn.Module):
    """Its globals have names that an export uses too."""

    def __init__(self, width, eps):
        super(Model, self).__init__()
        self.inner, self.norm = torch.nn.Linear(width, 32), torch.nn.BatchNorm1d(32, eps)

    def forward(self, x: torch.Tensor, power=2):
        return self.norm(self.inner(x)).relu() ** power * call

call = 3
Spec = (24, 16)

def get_init_inputs():
    return [16, 0.5]

def get_inputs():
    return [torch.randn(Spec)]
'''


def burnish(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def written(*words):
    result = burnish("export", *words, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def problem(tmp_path_factory):
    (path := tmp_path_factory.mktemp("problem") / "problem.py").write_text(PROBLEM)
    return path


@pytest.fixture(scope="module")
def bundle(problem, optimized):
    model, args, _ = targets.load(targets.Request(str(problem), targets.choose_device("cpu")))
    optimized(model, *args).save(problem.with_name("bundle"))
    return problem.with_name("bundle")


@pytest.fixture
def solution(bundle, problem, tmp_path):
    told = written(bundle, "--as", "kernelbench", "--model", problem, "--out", tmp_path / "solution.py")
    assert "training mode" in told["notes"][0]
    return tmp_path / "solution.py"


def test_a_solution_passes_the_check(problem, solution):
    result = burnish("check", problem, solution, "--against", "eager", "--device", "cpu")
    assert result.exit_code == 0, result.stdout + result.stderr


def test_a_solution_follows_its_weights_and_refuses_other_settings(solution):
    scope = {}
    exec(PROBLEM, scope)
    reference, (x,) = scope["Model"](16, 0.5).eval(), scope["get_inputs"]()
    exec(f"import os\n{solution.read_text()}", scope := {})  # as KernelBench loads one
    model = scope["ModelNew"](16, 0.5).eval()
    with torch.enable_grad():  # as KernelBench times one
        assert not model(x).requires_grad
    for assign in (False, True):
        nn.init.normal_(reference.inner.weight)
        model.load_state_dict({name: each.clone() for name, each in reference.state_dict().items()}, assign=assign)
        assert_close(model(x), reference(x))
    for wrong, message in [
        (lambda: model(x, power=3), "power must be left at 2"),
        (lambda: torch.enable_grad()(model)(x.clone().requires_grad_()), "needs gradients"),
        (lambda: model.train()(x), "training=True"),
        (lambda: scope["ModelNew"](16, 0.1).eval()(x), "norm has eps=0.1"),
        (lambda: model.eval().double()(x), "float64"),
    ]:
        with pytest.raises(scope["Unfit"], match=message):
            wrong()


class Stack(nn.Module):
    def __init__(self, depth=2, bias=False, last=torch.relu):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(8, 8, bias) for _ in range(depth)), nn.Dropout())
        self.layers[1].weight = self.layers[0].weight
        self.first = self.again = nn.Tanh()
        self.last = last

    def forward(self, x):
        return self.last(self.again(self.layers(self.first(x))))


def test_a_layer_refuses_an_instance_that_computes_something_else(optimized, imported):
    model, x = Stack().eval(), torch.randn(4, 8)
    fast = optimized(model, x)
    subject = export.Subject(fast._recipe, fast.report)
    module = imported(export.kernels_package(subject, export.Original(Stack(), subject))["build/torch-cpu/__init__.py"])
    forward = module.layers.Model.forward
    for other, message in [(Stack(bias=True), "bias"), (Stack(last=torch.sigmoid), "last=sigmoid")]:
        with pytest.raises(module.Unfit, match=message):
            forward(other.eval(), x)
    for change, message in [
        (lambda model: model.layers.append(nn.Tanh()), "layers has the parts"),
        (lambda model: model.layers[2].train(), "training=True"),
        (lambda model: setattr(model, "again", nn.ReLU()), "again is a ReLU"),
        (lambda model: setattr(model.layers[1], "weight", nn.Parameter(torch.eye(8))), "were tied"),
    ]:
        assert_close(forward(other := Stack().eval(), x), other(x))
        change(other)
        with pytest.raises(module.Unfit, match=message):
            forward(other, x)
    assert_close(torch.compile(forward, fullgraph=True, backend="eager")(model, x), model(x))


def test_a_mode_that_changes_nothing_is_not_refused(optimized):
    model = nn.GRU(4, 16).eval()
    fast = optimized(model, torch.randn(3, 2, 4))
    assert export.Original(model, export.Subject(fast._recipe, fast.report)).modes == [False, True]


def test_kernels_loads_a_package_and_kernelize_takes_its_layer(bundle, problem, tmp_path, without_burnish):
    pytest.importorskip("kernels")
    written(bundle, "--as", "kernels", "--model", problem, "--out", tmp_path / "package")
    (tmp_path / "problem.py").write_text(PROBLEM)
    script = """
        from pathlib import Path
        import kernels, pytest, torch, problem
        torch.set_grad_enabled(False)
        model, (x,) = problem.Model(16, 0.5).eval(), problem.get_inputs()
        expected = model(x)
        torch.testing.assert_close(kernels.get_local_kernel(Path("package")).Model(model)(x), expected)

        kernels.replace_kernel_forward_from_hub(problem.Model, "Mine")
        repository = kernels.LocalLayerRepository(Path("package"), layer_name="Model")
        with kernels.use_kernel_mapping({"Mine": {"cpu": repository}}):
            mode = kernels.Mode.INFERENCE | kernels.Mode.TORCH_COMPILE
            kernels.kernelize(model, mode=mode, device="cpu", use_fallback=False)
        for each in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
            torch.testing.assert_close(each(x), expected)
        with torch.enable_grad(), pytest.raises(ValueError, match="inner.weight needs gradients"):
            model(x)
        print(torch.export.export(model, (x,)).graph)
    """
    assert "torch.ops.burnish_" in without_burnish(script, HF_HUB_OFFLINE="1")


def test_only_an_earlier_export_is_replaced(bundle, problem, tmp_path):
    first = written(bundle, "--out", tmp_path / "fast.py")
    text = (tmp_path / "fast.py").read_text()
    assert written(bundle, "--device", "cpu", "--out", tmp_path / "fast.py") == first
    assert (tmp_path / "fast.py").read_text() == text
    for out in (problem, tmp_path):
        assert "no earlier export" in burnish("export", bundle, "--out", out).stderr
    assert problem.read_text() == PROBLEM


def test_bad_usage_is_named(bundle, problem, tmp_path):
    (other := tmp_path / "other.py").write_text(PROBLEM.replace("relu", "tanh"))
    hook = "self.register_forward_hook(print)"
    (hooked := tmp_path / "hooked.py").write_text(PROBLEM.replace("__init__()", f"__init__(); {hook}"))
    for words, message in [
        ([bundle, "--as", "kernels", "--model", hooked], "would run twice"),
        (["--as", "kernels"], "--as needs a BUNDLE"),
        ([bundle, "--kind", "repair"], "--kind is for the store"),
        ([bundle, "--model", problem], "--model needs --as"),
        ([bundle, "--as", "kernelbench"], "Give that file as --model"),
        ([bundle, "--as", "kernelbench", "--model", other], "made for another model"),
        ([bundle, "--device", "sm_90"], "no plan for 'sm_90'"),
        ([tmp_path / "absent"], "There is no bundle"),
    ]:
        result = burnish("export", *words, "--out", tmp_path / "out.py")
        assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "out.py").exists()
