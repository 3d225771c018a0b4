"""`dynamic=`, from the example to calls at other sizes."""

import itertools
import math
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import burnish
from burnish import BurnishError, GuardError, pipeline, runtime
from burnish.capture import varying
from burnish.compiler import Compiler
from burnish.core.sizes import typical
from burnish.core.verdict import Timing
from burnish.pipeline import Options, race
from burnish.pipeline.covering import capture_ranges
from burnish.pipeline.example import Example
from burnish.pipeline.ranges import Ranges
from burnish.runtime import program


@pytest.fixture
def traced(monkeypatch):
    """With no search: the captured plans run as they are."""
    monkeypatch.setattr(runtime, "missing_toolchain", lambda device: "There is no compiler.")

    def optimize(model, *args, dynamic, kwargs=None, frozen=True):
        fast = pipeline.run(model, args, kwargs, Options(0, frozen, "raise", force=True, dynamic=dynamic))
        assert fast.report.winner == "burnish", " ".join(fast.report.notes)
        return fast

    return optimize


@pytest.fixture
def tuned(judges):
    def optimize(model, *args, dynamic, kwargs=None, frozen=True, **options):
        options = Options(0, frozen, "raise", **{"force": True, "dynamic": dynamic} | options)
        return pipeline.run(model, args, kwargs, options, judge=judges(args[0].device.type))

    return optimize


def forbid_building(monkeypatch):
    def forbidden(*args, **kwargs):
        raise AssertionError("a call traced or compiled")

    monkeypatch.setattr(varying, "graph_of", forbidden)
    monkeypatch.setattr(program.Program, "__init__", forbidden)
    monkeypatch.setattr("burnish.capture.dynamo.Interceptor._compile", forbidden)


def same(fast, model, *args, **kwargs):
    """In strides too, where they matter."""
    got, wanted = fast(*args, **kwargs), model(*args, **kwargs)
    assert_close(got, wanted)
    if isinstance(got, torch.Tensor):
        assert got.squeeze().stride() == wanted.squeeze().stride()


def test_kernels_serve_the_whole_range_from_an_example_of_size_one(tuned, device, monkeypatch, tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).to(device).eval()
    fast = tuned(model, torch.randn(1, 5, 8, device=device), dynamic="batch=1..3, length=2..24")
    report = fast.report
    assert report.ranges == ("batch=1..3", "length=2..24") and all(region.kernels for region in report.regions)
    tuned_for, raced = {region.sizes for region in report.regions}, {batch.sizes for batch in report.batches}
    assert len(tuned_for) == len(raced) == 2 and tuned_for.isdisjoint(raced)
    fast.save(tmp_path / "bundle")
    loaded = burnish.load(tmp_path / "bundle", model)
    assert loaded.report == report
    forbid_building(monkeypatch)
    for result, batch, length in itertools.product((fast, loaded), range(1, 4), range(2, 25)):
        same(result, model, torch.randn(batch, length, 8, device=device))
    model.load_state_dict({name: value + 1 for name, value in model.state_dict().items()})
    monkeypatch.undo()
    same(fast, model, torch.randn(3, 7, 8, device=device))


def test_buckets_share_their_packed_weights_and_each_takes_the_sizes_nearest_its_own(tuned, monkeypatch):
    packed, bind = [], program.Program.bind
    model = nn.Linear(32, 48, bias=False)
    fast = tuned(model, torch.randn(4, 32), dynamic="rows=2..200")
    monkeypatch.setattr(program.Program, "bind", lambda self, given=(): packed.extend(given) or bind(self, given))
    fast.refresh()
    engine = fast._guarded.engine
    assert len(packed) == 2 and packed[0] is packed[1] and packed[0].data_ptr() != model.weight.data_ptr()
    small, large = (typical(graph.plan.symbols)["size0"] for graph in fast._recipe.graphs.values())
    assert small < 20 < large
    assert [engine._bound.index(engine._choose({"size0": rows})) for rows in (2, small, large, 200)] == [0, 0, 1, 1]


def test_a_kernel_that_is_right_only_at_its_typical_size_is_rejected(tuned, monkeypatch):
    propose = Compiler.propose

    def blinkered(self, problem):
        (symbol,) = problem.reference.symbols
        for candidate in propose(self, problem):
            steps = [replace(step, sizes=(f"{symbol.name}%{symbol.typical + 1}",)) for step in candidate.plan.steps]
            yield replace(candidate, plan=replace(candidate.plan, steps=tuple(steps)))

    monkeypatch.setattr(Compiler, "propose", lambda *arguments: list(blinkered(*arguments)))
    fast = tuned(torch.sin, torch.randn(4, 3), dynamic="rows=2..16")
    (region,) = fast.report.regions
    assert not region.kernels and "other sizes" in region.rejections[0]
    same(fast, torch.sin, torch.randn(16, 3))


def branching(x):
    return x.sin() if x.shape[1] > 9 else x.cos() * x.shape[0]


def broken(x, y):
    batch, length = x.shape
    flat = (x + y[:, None]).flatten().relu()
    torch._dynamo.graph_break()
    return flat.view(batch, length)[:, 1:].sum(1) + torch.arange(batch)


def test_a_branch_on_a_size_gets_a_variant_of_its_own(traced, frozen, monkeypatch):
    fast = traced(branching, torch.randn(2, 4), dynamic="batch=2..4, length=3..14", frozen=frozen)
    forbid_building(monkeypatch)
    for batch, length in itertools.product(range(2, 5), range(3, 15)):
        same(fast, branching, torch.randn(batch, length))


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x / max(len(x) - 30, 1), id="a maximum as a number"),
        pytest.param(lambda x: x[: max(len(x) - 3, 1)] * min(len(x), 13), id="a maximum as a size"),
        pytest.param(lambda x: x[: math.ceil(len(x) / 2)] / math.sqrt(len(x)), id="a ceiling and a root"),
        pytest.param(lambda x: x + int((len(x) - 20) / 3) + int(len(x) * 0.3), id="towards zero"),
        pytest.param(lambda x: F.interpolate(x.T[None], scale_factor=1.5), id="a factor"),
    ],
)
def test_arithmetic_on_a_size_holds_for_the_whole_range(traced, function):
    fast = traced(function, torch.randn(8, 3), dynamic="n=2..40", frozen=False)
    for rows in range(2, 41):
        same(fast, function, torch.randn(rows, 3))


def test_sizes_are_followed_across_a_graph_break_and_a_live_bundle_finds_its_plans(traced, monkeypatch, tmp_path):
    dynamic = {"x": "batch=1..7, length=3..14", 1: "batch"}
    fast = traced(broken, torch.randn(1, 4), torch.randn(1), dynamic=dynamic, frozen=False)
    assert len(fast._recipe.graphs) == 4
    fast.save(tmp_path / "bundle")
    loaded = burnish.load(tmp_path / "bundle", broken)
    for result in (loaded, fast):
        for batch, length in itertools.product((4, 1, 2, 7), (4, 3, 14)):
            same(result, broken, torch.randn(batch, length), torch.randn(batch))
        forbid_building(monkeypatch)


def test_a_size_is_not_taken_for_a_fixed_one_that_it_equals_by_accident(traced):
    model = nn.Conv2d(3, 2, 1)
    fast = traced(model, torch.randn(3, 3, 2, 4), dynamic="batch=2..4", frozen=False)
    for batch in 2, 3, 4:
        same(fast, model, torch.randn(batch, 3, 2, 4))
    fast = traced(torch.sin, torch.randn(3, 3, 2, 4), dynamic="batch=2..4", frozen=False)
    for batch in 2, 3, 4:
        same(fast, torch.sin, torch.randn(batch, 3, 2, 4))


def test_threads_that_meet_a_variant_together_do_not_use_up_the_tracing(traced):
    def call(x):
        together.wait()
        with torch.inference_mode():
            return fast(x)

    fast = traced(branching, torch.randn(2, 4), dynamic="batch=1..4, length=3..14", frozen=False)
    together = threading.Barrier(8)
    with ThreadPoolExecutor(8) as threads:
        for x in map(torch.randn, itertools.product((1, 2), (4, 12))):
            assert_close(list(threads.map(call, [x] * 8)), [branching(x)] * 8)


def test_a_live_model_follows_its_weights_and_misses_when_it_changes(traced):
    model = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.5))
    fast = traced(model, torch.randn(3, 4), dynamic="batch=2..9", frozen=False)
    model[0].weight.mul_(2)
    same(fast, model, torch.randn(7, 4))
    model[1].negative_slope = 0.25
    with pytest.raises(GuardError, match="something else"):
        fast(torch.randn(7, 4))


def test_images_vary_in_steps_and_keep_their_layout(traced, frozen):
    class Pyramid(nn.Conv2d):
        def forward(self, x):
            return torch.cat([x, F.interpolate(super().forward(x), scale_factor=2)], 1)

    def image(*shape):
        return torch.randn(2, 3, *shape).contiguous(memory_format=torch.channels_last)

    model = Pyramid(3, 2, 3, stride=2, padding=1)
    fast = traced(model, image(8, 8), dynamic="..., height=4..16 by 4, width=4..16 by 4", frozen=frozen)
    for shape in (4, 4), (16, 8), (12, 16):
        same(fast, model, image(*shape))
    with pytest.raises(GuardError, match=r"outside height=4\.\.16 by 4"):
        fast(image(6, 8))
    with pytest.raises(GuardError, match="another order"):
        fast(image(8, 8).contiguous())


def test_calls_outside_the_ranges_miss_with_a_reason(traced):
    fast = traced(torch.add, torch.randn(3, 4), torch.randn(3, 4), dynamic="batch=2..9")
    for shapes, reason in {
        ((10, 4), (10, 4)): "the shape of argument 0 lies outside batch=2..9",
        ((5, 4), (1, 4)): "the shape of argument 1 is not (batch, 4)",
        ((5, 3), (5, 3)): "the shape of argument 0 is not (batch, 4)",
        ((4,), (4,)): "the shape of argument 0 is not (batch, 4)",
    }.items():
        with pytest.raises(GuardError, match=re.escape(reason)):
            fast(*map(torch.randn, shapes))


def test_a_write_to_an_argument_happens_and_overlap_is_a_miss(traced):
    def accumulate(total, x):
        return total.add_(x).sum()

    fast = traced(accumulate, torch.randn(3), torch.randn(3), dynamic="n=2..9")
    total, x = torch.zeros(7), torch.randn(8)
    fast(total, x[:7])
    assert torch.equal(total, x[:7])
    with pytest.raises(GuardError, match="shares memory"):
        fast(x[:7], x[1:])


def test_a_sample_sets_the_ranges_and_is_what_is_raced(traced, monkeypatch):
    def rigged(calls, device, seconds):
        return {name: Timing((float(call().numel()),) * 7) for name, call in calls.items()}

    def model(x, *, mask):
        return x * mask

    monkeypatch.setattr(race, "interleave", rigged)
    shapes = [(2, 5), (4, 9), (4, 30)]
    sample = [((torch.randn(shape),), {"mask": torch.rand(shape)}) for shape in shapes]
    fast = traced(model, *sample[0][0], kwargs=sample[0][1], dynamic=sample)
    report = fast.report
    assert report.is_sampled and report.ranges == ("x.shape[0]=2..4", "x.shape[1]=5..30")
    assert [batch.seconds["burnish"] for batch in report.batches] == list(map(math.prod, shapes))
    assert report.contenders[-1].seconds == pytest.approx((10 + 36 + 120) / 3)
    same(fast, model, torch.randn(3, 17), mask=torch.rand(3, 17))


def test_torch_compile_is_dynamic_too_and_leaves_no_mark_on_the_arguments(tuned, monkeypatch):
    compiled = []

    def inductor(module, inputs, mode, settings):
        compiled.append(module)
        return lambda *inputs: [result.contiguous() for result in module(*inputs)]

    def rigged(calls, device, seconds):
        return {name: Timing((1.0 if name == "torch.compile" else 2.0,) * 7) for name in calls}

    def model(x):
        return x.mT * 2

    monkeypatch.setattr("burnish.capture.internals.inductor", inductor)
    monkeypatch.setattr(race, "interleave", rigged)
    monkeypatch.setattr(Compiler, "propose", lambda *_: [])
    example = torch.randn(1, 5, 3)
    fast = tuned(model, example, dynamic="batch=1..4, length=2..9", force=False)
    assert fast.report.winner == "torch.compile" and len(compiled) == 2 and not vars(example)
    for batch, length in itertools.product(range(1, 5), range(2, 10)):
        same(fast, model, torch.randn(batch, length, 3))
    assert len(compiled) == 2


@pytest.mark.parametrize("dynamic", [None, "batch=1..3, length=4..12"], ids=["static", "dynamic"])
def test_padded_batches_are_right_though_the_examples_mask_was_all_ones(traced, frozen, dynamic):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes)).eval()
    ids, dynamic = torch.randint(20, (2, 6)), dynamic and dynamic.replace("1..3", "1..3" if frozen else "2..3")
    fast = traced(model, ids, kwargs={"attention_mask": torch.ones_like(ids)}, dynamic=dynamic, frozen=frozen)
    for shape in [(2, 6), *[(3, 12), (2 - frozen, 5)] * bool(dynamic)]:
        ids, mask = torch.randint(20, shape), torch.ones(shape, dtype=torch.int64)
        mask[0, 2:] = 0
        assert not torch.allclose(model(ids, attention_mask=mask)[0], model(ids)[0], atol=1e-5)
        same(fast, model, ids, attention_mask=mask)


def looping(x, y):
    return sum(x[step] for step in range(len(x))) + y.sum()


@pytest.mark.parametrize(
    ("dynamic", "message"),
    [
        (True, "`dynamic` is a bool"),
        ("batch=1-8", "has 'batch=1-8' for a dimension"),
        ("batch=0..8", "starts at 1 or more"),
        ("batch=3..8 by 3", "multiples of the step"),
        ("batch", "gives batch no range"),
        ("_, _", "names no dimension"),
        ("batch=4..8", "dimension 0 of x is 3, which lies outside batch=4..8"),
        ("a=1..8, b=1..8, c=1..8", "lists 3 dimensions for x, whose shape is (3, 4)"),
        ("n=1..8, n", "n is 3, but dimension 1 of x is 4"),
        ({"x": "n=1..8", "y": "n=1..9"}, "gives n two ranges"),
        ({"z": "n=1..8"}, "names 'z', which holds no tensor. The example's tensors are: x, y"),
        ({"x": (1, 8)}, "gives a tuple for 'x'"),
        ({"y": "n=1..8"}, "y varies in size, so it may have no gaps"),
        ([], "No batch in `dynamic` has other shapes"),
        ([(torch.ones(2, 4), torch.ones(2).int())], "Batch 0 in `dynamic` differs from the example"),
        ({"x": "steps=2..40"}, "needs the very value of steps"),
    ],
)
def test_bad_ranges_are_named(traced, dynamic, message):
    with pytest.raises(BurnishError, match=re.escape(message)):
        traced(looping, torch.randn(3, 4), torch.randn(6)[::2], dynamic=dynamic)


def test_a_size_at_which_the_model_fails_is_named(traced):
    with pytest.raises(BurnishError, match=r"The model fails at width=\d+ with RuntimeError"):
        traced(nn.Linear(4, 4), torch.randn(3, 4), dynamic="_, width=2..9")
    with pytest.raises(BurnishError, match=r"the shapes are \((\d), 4\), \(\1,\)\. If one is wrong"):
        traced(torch.mul, torch.randn(4, 4), torch.randn(4), dynamic="rows=2..9")
    with pytest.raises(BurnishError, match="one shape"):
        burnish.optimize(torch.sin, (torch.ones(3),), dynamic="n=2..9", llm="openai:model")


def test_a_live_model_that_fails_at_a_size_prints_no_traceback(traced, capsys):
    with pytest.raises(BurnishError, match="IndexError"):
        traced(lambda x: torch.ones(3)[torch.arange(len(x))], torch.ones(3), dynamic="n=2..9", frozen=False)
    assert "Traceback" not in capsys.readouterr().err


@pytest.mark.gpu
def test_sizes_that_come_again_are_replayed_within_a_bound(tuned, frozen, monkeypatch):
    from burnish.runtime import graphs

    model = nn.Sequential(*(layer for _ in range(24) for layer in (nn.Linear(16, 16), nn.GELU()))).cuda()
    fast = tuned(model, torch.randn(4, 16, device="cuda"), dynamic="rows=2..16", frozen=frozen)
    assert all(graph.cuda_graph for graph in fast._recipe.graphs.values())
    recorded, record = [], graphs.Replay._record
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 6)
    monkeypatch.setattr(graphs.Replay, "_record", lambda *given: recorded.append(1) or record(*given))
    inputs = [torch.randn(rows, 16, device="cuda") for _ in range(4) for rows in range(2, 17)]
    assert_close([fast(x) for x in inputs], [model(x) for x in inputs])
    assert 0 < len(recorded) <= 6


def test_sizes_beyond_the_most_volume_are_neither_tuned_for_nor_checked_and_buckets_share_arguments():
    example = Example(lambda x, table: x.sin() + table.sum(), (torch.randn(2, 7), torch.randn(99)), None)
    with example.borrowed():
        ranges = replace(Ranges.of("batch=1..16, length=2..512", example), most_volume=512)
        captured = capture_ranges(example, True, ranges)
    inputs = [each for site in captured.sites.values() for each in (site.inputs, *dict(map(reversed, site.elsewhere)))]
    assert max(x.numel() for x, *_ in (*inputs, *(batch.args for batch in captured.checked))) == 512
    assert {len(x) for x, _ in inputs} >= {1, 16} and len({table.data_ptr() for _, table in inputs}) == 1
