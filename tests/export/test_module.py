import copy
from collections import namedtuple
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from burnish import export
from burnish.core.errors import BurnishError
from burnish.core.plan import Kernel, Launch
from burnish.core.precision import Precision
from burnish.runtime.permission import permitting
from burnish.runtime.recipe import Skipping

Pair = namedtuple("Pair", "values extra")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.inner, self.head = nn.Embedding(40, 32), nn.Linear(32, 32), nn.Linear(32, 40, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("shift", torch.randn(32), persistent=False)

    def forward(self, tokens, others, scale=1.0):
        hidden = self.inner(self.table(tokens) + self.shift).tanh() * others["gate"][0] * scale
        return {"sorted": self.head(hidden).sort(-1).values, "pair": Pair(hidden, None)}


def arguments():
    return torch.randint(40, (6, 5)), {"gate": [torch.randn(6, 5, 32)]}


@pytest.fixture(scope="module")
def block(optimized):
    model = Block().eval()
    return model, optimized(model, *arguments(), kwargs={"scale": 0.5})


def test_it_gives_the_bundles_very_results_and_takes_new_weights(block, exported):
    (model, fast), given = block, arguments()
    module = exported(fast)
    assert_close(module.Model(model)(*given, scale=0.5), fast(*given, scale=0.5), rtol=0, atol=0)
    other = Block()
    stored = {name: weight.t().contiguous().t() for name, weight in other.state_dict().items() if "head" not in name}
    assert_close(module.Model(stored, {"shift": other.shift})(*given, scale=0.5), other(*given, scale=0.5))


def test_new_values_in_its_source_do_not_reach_it(block, exported):
    """Or it would mix them with those that it has packed."""
    source, given = Block(), arguments()
    model, expected = exported(block[1]).Model(source), source(*given, scale=0.5)
    source.load_state_dict(Block().state_dict())
    source.shift.zero_()
    assert_close(model(*given, scale=0.5), expected)


def test_it_serves_compile_and_export_where_burnish_is_absent(block, tmp_path, without_burnish):
    (model, fast), given = block, arguments()
    (tmp_path / "fast.py").write_text(export.module(export.Subject(fast._recipe, fast.report)))
    torch.save((model.state_dict() | {"shift": model.shift}, given, model(*given, 0.5)["sorted"]), tmp_path / "data")
    printed = without_burnish("""
        import torch, fast
        weights, given, expected = torch.load("data")
        model = fast.Model(weights)
        torch.export.save(torch.export.export(model, given, {"scale": 0.5}), "saved.pt2")
        programs = [torch.export.load("saved.pt2"), torch.export.export(model, given, {"scale": 0.5}, strict=True)]
        for each in (model, torch.compile(model, fullgraph=True), *(program.module() for program in programs)):
            torch.testing.assert_close(each(*given, scale=0.5)["sorted"], expected)
        print(programs[0].graph)
    """)
    assert "torch.ops.burnish_" in printed


def test_each_operator_passes_opcheck_and_checks_its_own_operands(block, exported):
    model, fast = block
    module = exported(fast)
    calls = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.extend([(function, args)] * str(function).startswith("burnish_"))
            return function(*args, **kwargs or {})

    with Spy():
        module.Model(model)(*arguments(), scale=0.5)
    assert len(calls) >= len(fast.report.kernels)
    for operator, (first, *rest) in calls:
        torch.library.opcheck(operator, (first, *rest), test_utils=("test_schema", "test_faketensor"))
        askew = first.new_empty(2 * first.numel() + 1)[1::2].view(first.shape).copy_(first)
        assert_close(operator(askew, *rest), operator(first, *rest), rtol=0, atol=0)
        for wrong in (first[1:], first.double()):
            with pytest.raises(ValueError, match="A kernel for"):
                operator(wrong, *rest)


def test_other_calls_are_refused(block, exported):
    module, (tokens, others) = exported(block[1]), arguments()
    model, (gate,) = module.Model(block[0]), others["gate"]
    for wrong, message in [
        ((tokens[:3], others, 0.5), r"Argument 0 is torch.int64\[3, 5\] on cpu, and must be torch.int64\[6, 5\]"),
        ((tokens.int(), others, 0.5), "int32"),
        ((tokens.to("meta"), others, 0.5), "on meta"),
        ((tokens.t().contiguous().t(), others, 0.5), "strides"),
        ((tokens.tolist(), others, 0.5), "is a list"),
        ((tokens, {"gate": [gate.to_sparse()]}, 0.5), r"Argument 1\['gate'\]\[0\]"),
        ((tokens, {"gate": (gate,)}, 0.5), "must be a list"),
        ((tokens, {"gate": [gate, gate]}, 0.5), "the length 1"),
        ((tokens, {"door": [gate]}, 0.5), "keys"),
        ((tokens, others, 0.25), "scale must be 0.5"),
    ]:
        with pytest.raises(module.Unfit, match=message):
            model(*wrong[:2], scale=wrong[2])
    with pytest.raises(IndexError):
        model(tokens + 40, others, scale=0.5)
    with torch.enable_grad(), pytest.raises(module.Unfit, match="gradients"):
        model(tokens, {"gate": [gate.clone().requires_grad_()]}, scale=0.5)
    with torch.autocast("cpu"), pytest.raises(module.Unfit, match="Autocast on cpu must be off"):
        model(tokens, others, scale=0.5)
    with pytest.raises(module.Unfit, match="cannot be cast"):
        model.half()
    compiled = torch.compile(model.to("cpu"), backend="eager")
    compiled(tokens, others, scale=0.5)
    with pytest.raises(module.Unfit, match="scale must be"):
        compiled(tokens, others, scale=0.25)
    with torch.autocast("cpu"), pytest.raises(module.Unfit, match="Autocast"):
        compiled(tokens, others, scale=0.5)


def test_other_weights_are_refused(block, exported):
    module, weights = exported(block[1]), block[0].state_dict()
    for wrong, message in [
        ([weights], "no weight shift"),
        ([{"inner.bias": torch.zeros(33)}, block[0]], r"inner.bias is torch.float32\[33\]"),
        ([copy.deepcopy(block[0]).bfloat16()], "bfloat16"),
        ([weights | {"head.weight": torch.zeros(40, 32)}, block[0]], "were tied"),
    ]:
        with pytest.raises(module.Unfit, match=message):
            module.Model(*wrong)


def test_other_settings_and_machines_are_refused(block, exported, monkeypatch):
    (model, fast), given = block, arguments()
    recipe = fast._recipe
    with_tf32 = exported(fast, replace(recipe, contract=replace(recipe.contract, precision=Precision(True))))
    with pytest.raises(with_tf32.Unfit, match=r"torch\.backends\.cuda\.matmul"):
        with_tf32.Model(model)(*given, scale=0.5)
    with permitting(Precision(True)):
        with_tf32.Model(model)(*given, scale=0.5)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    with pytest.raises(with_tf32.Unfit, match="deterministic"):
        with_tf32.Model(model)(*given, scale=0.5)
    with pytest.raises(ValueError, match="for z80"):
        exported(fast, replace(recipe, device=replace(recipe.device, arch="z80"))).Model(model)
    monkeypatch.setattr(torch, "__version__", "9.1.0")
    with pytest.warns(UserWarning, match="this is 9.1.0"):
        exported(fast)


def test_what_cannot_stand_alone_is_refused_with_its_remedy(block, optimized):
    def breaks(x):
        return x.exp().sum(0) if x.sum() > 0 else x

    fast, recipe = block[1], block[1]._recipe
    (key, graph), *_ = recipe.graphs.items()
    steps = [
        replace(step, kernel=Kernel("mine", "cuda", "")) if isinstance(step, Launch) else step
        for step in graph.plan.steps
    ]
    with_cuda = {key: replace(graph, plan=replace(graph.plan, steps=tuple(steps)))}
    live, broken = (optimized(breaks, torch.rand(8, 8), frozen=frozen) for frozen in (False, True))
    for wrong, report, message in [
        (live._recipe, live.report, "it is live"),
        (broken._recipe, broken.report, "not traced whole.*graph breaks"),
        (replace(recipe, graphs={}), replace(fast.report, winner="torch.compile"), "torch.compile won.*--force"),
        (replace(recipe, skipping=Skipping(0, False, ())), fast.report, "skip_padding"),
        (replace(recipe, graphs=with_cuda), fast.report, "'mine' is CUDA"),
    ]:
        with pytest.raises(BurnishError, match=message):
            export.Subject(wrong, report)


def test_the_users_text_stays_text(optimized, exported):
    odd = "'''\"\n{0} \\"
    model = nn.Sequential()
    model.add_module(odd, nn.LayerNorm(8))

    def function(given, label):
        return {odd: model(given[odd]), "label": label}

    given = {odd: torch.randn(4, 8)}
    module = exported(optimized(function, given, odd))
    weights = {f"model.{name}": weight for name, weight in model.state_dict().items()}
    found = module.Model(weights)(given, odd)
    assert found["label"] == odd
    assert_close(found[odd], model(given[odd]))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x, y):
        self.total += (x * y).sum(0)
        return x.mul_(2).exp() + y + self.total


@pytest.mark.parametrize("way", [lambda model: model, lambda model: torch.compile(model, fullgraph=True)])
def test_writes_reach_the_arguments_and_the_model_unless_they_overlap(optimized, exported, way):
    model, twin, x, y = Counting(), Counting(), torch.randn(4, 8), torch.randn(4, 8)
    module = exported(optimized(model, x, y))
    fast, copied = way(module.Model(model)), x.clone()
    for _ in range(2):
        assert_close([fast(x, y), x, model.total], [twin(copied, y), copied, twin.total])
    both = torch.randn(5, 8)
    with pytest.raises(ValueError, match="shares memory"):
        module.Model(model)(both[1:], both[:4])


def test_autocast_is_as_it_was(optimized, exported):
    model, x = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32)).eval(), torch.randn(8, 16)
    with torch.autocast("cpu"):
        fast = optimized(model, x)
        module = exported(fast)
        assert_close(module.Model(model)(x), fast(x), rtol=0, atol=0)
        assert_close(torch.compile(module.Model(model), fullgraph=True, backend="aot_eager")(x), fast(x))
    with pytest.raises(module.Unfit, match="bfloat16"):
        module.Model(model)(x)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(16, 32)

    def forward(self, x):
        mean = self.inner(x).relu().sum(0, keepdim=True).cumprod(1).sort().values / x.shape[0] ** 0.5
        return mean.expand(x.shape[0], -1).neg() if x.shape[0] > 40 else mean


def test_an_exported_program_keeps_a_range_that_spans_several_tiles(optimized, exported):
    def function(x):
        return x.exp() @ x.t()

    mine = exported(optimized(function, torch.rand(12, 8), dynamic="rows=2..40")).Model()
    sizes = [{0: torch.export.Dim("rows", min=2, max=40)}]
    program = torch.export.export(mine, (torch.rand(12, 8),), dynamic_shapes=sizes).module()
    for x in (torch.rand(3, 8), torch.rand(40, 8)):
        assert_close(program(x), function(x))


def test_sizes_that_vary(optimized, exported):
    model = Averaging().eval()
    fast = optimized(model, torch.rand(8, 16) / 8, dynamic="batch=1..64")
    module = exported(fast)
    mine = module.Model(model)
    assert len(fast._recipe.graphs) > 2
    compiled = torch.compile(mine, fullgraph=True, backend="aot_eager", dynamic=True)
    sizes = [{0: torch.export.Dim("batch", min=2, max=40)}]
    program = torch.export.export(mine, (torch.rand(8, 16),), dynamic_shapes=sizes).module()
    for batch in (1, 2, 7, 40, 41, 64):
        x = torch.rand(batch, 16) / batch
        for each in (mine, compiled, *[program] * (2 <= batch <= 40)):
            assert_close(each(x), model(x), rtol=1e-4, atol=1e-6)
    for wrong in (torch.rand(65, 16), torch.rand(0, 16), torch.rand(())):
        with pytest.raises(module.Unfit, match=r"must lie in 1\.\.64"):
            mine(wrong)
    with pytest.raises(Exception, match=r"sizes in|Guard failed"):
        program(torch.rand(1, 16))
    packed = [buffer for buffer in mine.buffers() if buffer.numel() == 16 * 32]
    assert len(packed) < len(fast._recipe.graphs)
