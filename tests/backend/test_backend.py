import gc
import subprocess
import sys
import tomllib
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import burnish
from burnish import backend, runtime
from burnish.backend import serving
from burnish.runtime.guards import GRADIENTS

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.filterwarnings("ignore:Burnish returns a model with none")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.eval()

    def forward(self, x):
        return self.norm(self.linear(x)).relu() + x


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    with torch.no_grad():
        yield
    torch.compiler.reset()


@pytest.fixture
def compiled(monkeypatch):
    """As on a machine with no compiler: the captured plans are checked and run, and nothing is searched."""
    monkeypatch.setattr(runtime, "missing_toolchain", lambda device: "There is no compiler.")

    def compile(model, dynamic=None, fullgraph=False, **options):
        options = {"force": True, "on_miss": "raise"} | options
        return torch.compile(model, backend="burnish", dynamic=dynamic, fullgraph=fullgraph, options=options)

    yield compile
    assert all(report.winner == "burnish" for report in backend.reports())


def test_a_graph_is_searched_judged_and_raced(device):
    model, x = Layer().to(device), torch.randn(5, 8, device=device)
    fast = torch.compile(model, backend="burnish", options={"budget": 0})
    assert_close(fast(x), model(x))
    assert_close(fast(x + 1), model(x + 1))
    (report,) = backend.reports()
    assert {"eager", "torch.compile"} <= {each.name for each in report.contenders if each.seconds}
    assert {region.origin.partition(":")[0] for region in report.regions} == {Path(__file__).name}
    assert not backend.fallbacks()


@pytest.mark.parametrize("frozen", [False, True])
def test_layers_share_a_search_and_keep_their_own_weights(compiled, frozen):
    layers, x = [Layer() for _ in range(3)], torch.randn(5, 8)
    fast = [compiled(layer, frozen=frozen, fullgraph=True) for layer in layers]
    for _ in range(2):
        for ours, layer in zip(fast, layers, strict=True):
            assert_close(ours(x), layer(x))
        layers[1].load_state_dict(Layer().state_dict())
        layers[2].linear.weight = nn.Parameter(torch.randn(8, 8))
    assert len(backend.reports()) == 1
    layers[0].linear.bias.data = torch.randn(8)
    assert_close(fast[0](x), layers[0](x))


def test_a_live_graph_sees_writes_that_nothing_counts_and_lets_its_model_die(compiled):
    model, x = Layer(), torch.randn(5, 8)
    fast = compiled(model)
    fast(x)
    model.linear.weight.data.mul_(2)
    assert_close(fast(x), model(x))
    memory = weakref.ref(model.linear.weight.untyped_storage())
    del model, fast
    gc.collect()
    gc.collect()  # the first only takes the parameters, and with them the last way to what was joined to them
    assert memory() is None


def test_a_state_that_is_replaced_at_each_call_becomes_an_argument(compiled):
    class Running(Layer):
        def __init__(self):
            super().__init__()
            self.total = torch.zeros(5, 8)

        def forward(self, x):
            self.total = self.total + super().forward(x)
            return self.total

    model, x = Running(), torch.randn(5, 8)
    fast, once = compiled(model, frozen=True), Layer.forward(model, x)
    for count in range(1, 5):
        assert_close(fast(x), count * once)
    assert len(backend.reports()) == 2


def test_training_that_is_not_wanted_and_transforms_run_in_eager_and_say_so(compiled):
    model, x = Layer(), torch.randn(5, 8)
    with torch.enable_grad():
        (expected,) = torch.autograd.grad(model(x).sum(), model.linear.weight)
        with pytest.warns(burnish.FallbackWarning, match="needs gradients"):
            compiled(model, on_miss="fallback", train=False)(x).sum().backward()
        with pytest.raises(burnish.GuardError, match="needs gradients"):
            compiled(torch.func.grad(lambda x: x.sin().sum()))(x)
    assert_close(model.linear.weight.grad, expected)
    assert (backend.fallbacks(), backend.reports()) == ({GRADIENTS: 2}, [])


def test_a_model_that_switches_gradients_off_itself_is_optimised(compiled):
    model, x = Layer(), torch.randn(5, 8)
    with torch.enable_grad():
        result = compiled(torch.no_grad()(lambda x: model(x)))(x)
        assert torch.is_grad_enabled()
    assert_close(result, model(x))
    assert (result.requires_grad, len(backend.reports())) == (False, 1)


@pytest.mark.parametrize("mode", [torch.inference_mode, partial(torch.autocast, "cpu")])
def test_modes_breaks_and_writes(compiled, mode):
    layer = Layer()

    def model(x, calls):
        calls.add_(1)
        x = layer(x)
        return x * 2 if calls > 1 else x - 1

    fast = compiled(model)
    with mode():
        x, ours, theirs = torch.randn(5, 8), torch.zeros(()), torch.zeros(())
        for _ in range(2):
            assert_close(fast(x, ours), model(x, theirs))
    assert (ours, len(backend.reports())) == (2, 3)


def test_numbers_that_vary_are_optimised_for_up_to_a_bound(compiled, monkeypatch):
    monkeypatch.setattr(serving, "MOST_VARIANTS", 2)
    fast, x = compiled(lambda x, k, f: (x * k + f, k + 1), dynamic=True, on_miss="fallback"), torch.randn(5, 8)
    for k, f in [(3, 0.5), (4, 0.25), (3, 0.5)]:
        assert_close(fast(x, k, f), (x * k + f, k + 1))
    assert (len(backend.reports()), backend.fallbacks()) == (2, {})
    with pytest.warns(burnish.FallbackWarning, match="sets of sizes and numbers"):
        assert_close(fast(x, 3, 0.75), (x * 3 + 0.75, 4))


@pytest.mark.parametrize("frozen", [False, True])
def test_sizes_that_vary_are_optimised_for_a_range_that_grows(compiled, frozen):
    layer = Layer()

    def model(x, scales):
        return layer(x) * scales[:, None] / x.size(0), x.size(0) // 2

    fast = compiled(model, frozen=frozen)
    for count, searches in [(5, 1), (3, 2), (8, 2), (2, 2), (9, 3), (32, 3), (4, 3)]:
        example = torch.randn(count, 8), torch.randn(count)
        assert_close(fast(*example), model(*example))
        assert len(backend.reports()) == searches
    assert [[each.partition("=")[2] for each in report.ranges] for report in backend.reports()] == [
        [],
        ["2..8"],
        ["2..32"],
    ]


def test_a_marked_bound_is_the_range(compiled):
    fast, x = compiled(lambda x: x.softmax(0)), torch.randn(3, 8)
    torch._dynamo.mark_dynamic(x, 0, min=3, max=100)
    assert_close([fast(x), fast(torch.ones(100, 8))], [x.softmax(0), torch.full((100, 8), 0.01)])
    (report,) = backend.reports()
    assert report.ranges[0].endswith("=3..100")


def test_a_graph_that_takes_only_some_sizes_is_optimised_for_each(compiled):
    fast = compiled(lambda x: x.view(-1, 3).sum(1), dynamic=True)
    with pytest.warns(burnish.FallbackWarning, match="each of its shapes in turn"):
        for x in (torch.randn(12), torch.randn(9), torch.randn(12)):
            assert_close(fast(x), x.view(-1, 3).sum(1))
    assert (len(backend.reports()), backend.fallbacks()) == (2, {})


def test_a_bad_first_call_raises_as_in_eager_and_spoils_nothing(compiled):
    model = nn.Embedding(4, 3)
    fast = compiled(lambda ids: model(ids) + 1)
    with pytest.raises(IndexError):
        fast(torch.tensor([1, 9]))
    assert_close(fast(torch.tensor([1, 2])), model.weight[1:3] + 1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"options": {"max_autotune": True}}, "no option 'max_autotune'. It takes budget"),
        ({"options": {"budget": "soon"}}, "The budget"),
        ({"mode": "max-autotune"}, "is Inductor's"),
    ],
)
def test_bad_settings_are_refused(given, message):
    with pytest.raises(Exception, match=message):
        torch.compile(Layer(), backend="burnish", **given)(torch.randn(5, 8))


def test_pytorch_finds_the_entry_point_with_no_import(tmp_path):
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (installed := tmp_path / "burnish-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: burnish\nVersion: 0\n")
    lines = [f"[{group}]\n{name} = {value}" for group, points in groups.items() for name, value in points.items()]
    (installed / "entry_points.txt").write_text("\n".join(lines))
    script = (
        f"import sys; sys.path[:0] = {[str(tmp_path), str(ROOT / 'src')]}; import torch\n"
        "x = torch.ones(2, requires_grad=True)\n"
        "torch.compile(lambda x: x.sin(), backend='burnish', options={'train': False})(x)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "Burnish runs the original model" in done.stderr


def test_new_values_of_weights_that_count_no_writes_take_effect(compiled):
    class Scaled(nn.Module):
        def forward(self, x):
            return x * self.weight.exp()

    with torch.inference_mode():
        model, x = Scaled(), torch.randn(4)
        model.weight = nn.Parameter(torch.randn(4))
        fast = compiled(model, frozen=True)
        fast(x)
        model.load_state_dict({"weight": torch.randn(4)})
        assert_close(fast(x), model(x))


def test_a_size_that_is_tried_in_vain_prints_no_traceback(compiled, capsys):
    fast = compiled(lambda x: x.view(2, -1).cos(), dynamic=True)
    with pytest.warns(burnish.FallbackWarning, match="each of its shapes in turn"):
        assert_close(fast(torch.zeros(4)), torch.ones(2, 2))
    assert "Traceback" not in capsys.readouterr().err
