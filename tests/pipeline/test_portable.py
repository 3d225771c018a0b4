"""Bundles on other machines than the one that tuned them."""

import random
import shutil
from dataclasses import replace

import numpy
import pytest
import torch
from old_bundles import unpacked
from torch import nn
from torch.testing import assert_close

import burnish
from burnish import BurnishError, FallbackWarning, judge, pipeline
from burnish.capture import Interceptor
from burnish.core.device import H100, Device
from burnish.core.home import home
from burnish.core.verdict import Verdict
from burnish.engines.loading import UNTRUSTED
from burnish.engines.samples import likeness
from burnish.pipeline.retuning import options_of
from burnish.runtime import binaries, bundle, cpp, kernels


def make():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU()).eval()


@pytest.fixture(scope="module")
def original(tmp_path_factory, judges):
    options = pipeline.Options(0, frozen=True, force=True, dynamic="batch=1..8")
    folder = tmp_path_factory.mktemp("portable") / "bundle"
    pipeline.run(make(), (torch.randn(4, 8),), None, options, judge=judges("cpu")).save(folder)
    return folder


@pytest.fixture
def saved(original, tmp_path):
    return shutil.copytree(original, tmp_path / "bundle")


@pytest.fixture
def checks(monkeypatch):
    """The shape of the first argument in each of the judge's checks."""
    shutil.rmtree(home() / "checked", ignore_errors=True)
    shapes, check = [], judge.check_callables

    def spy(reference, candidates, args, *rest, **options):
        shapes.append(tuple(args[0].shape))
        return check(reference, candidates, args, *rest, **options)

    monkeypatch.setattr(judge, "check_callables", spy)
    return shapes


def elsewhere(entry, torch_version=None, **device):
    versions = entry.report.versions | ({"torch": torch_version} if torch_version else {})
    recipe = replace(entry.recipe, device=replace(entry.recipe.device, **device))
    return replace(entry, recipe=recipe, report=replace(entry.report, versions=versions))


def change(folder, how):
    bundle.update(folder, lambda: map(how, bundle.entries(folder)))


def spoiled(entry, **changes):
    """The kernels of its last bucket write nothing."""
    key, graph = list(entry.recipe.graphs.items())[-1]
    last = graph.plan.steps[-1]
    idle = f'extern "C" int {last.kernel.name}(void*, void*, int) {{ return 0; }}'
    steps = (*graph.plan.steps[:-1], replace(last, kernel=replace(last.kernel, source=idle), zeroed=last.writes))
    graphs = entry.recipe.graphs | {key: replace(graph, plan=replace(graph.plan, steps=steps))}
    return replace(entry, recipe=replace(entry.recipe, graphs=graphs, **changes))


def test_where_it_was_tuned_it_is_checked_only_on_request(saved, checks):
    burnish.load(saved, make())
    assert not checks
    burnish.load(saved, make(), (torch.randn(5, 8),), check=True)
    assert checks[0] == (5, 8)


@pytest.mark.parametrize("difference", [{"torch_version": "2.0.1"}, {"name": "Z80"}, {"arch": "z80"}])
def test_elsewhere_each_bucket_is_checked_and_the_pass_is_remembered(saved, checks, difference):
    change(saved, lambda entry: elsewhere(entry, **difference))
    model, x = make(), torch.randn(3, 8)
    for _ in range(2):
        fast = burnish.load(saved, model)
        assert len(checks) == len(set(checks)) == len(bundle.read(saved)[0].graphs) > 1
    assert_close(fast(x), model(x))
    assert not fast.fallbacks and all(word in fast.report.notes[-1] for word in ("passed", *difference.values()))


def test_a_plan_that_is_wrong_here_never_serves_a_call(saved, tmp_path):
    change(saved, lambda entry: spoiled(elsewhere(entry, "2.0.1")))
    model, x = make(), torch.randn(8, 8)
    for folder in (saved, saved, tmp_path / "again"):  # neither a second try nor saving it makes it trusted
        with pytest.warns(FallbackWarning, match="It failed.*retune"):
            fast = burnish.load(folder, model)
        with pytest.warns(FallbackWarning):
            assert torch.equal(fast(x), model(x))
        assert fast.fallbacks == {UNTRUSTED: 1} and not fast.report.kernels
        fast.save(tmp_path / "again")
    change(saved, lambda entry: spoiled(entry, on_miss="raise"))
    with pytest.raises(BurnishError, match="It failed"):
        burnish.load(saved, model)


def test_a_failure_on_a_real_call_outweighs_a_pass_on_made_up_ones(saved, checks, monkeypatch):
    change(saved, lambda entry: elsewhere(entry, "2.0.1"))
    model, call = make(), (torch.randn(5, 8),)
    assert burnish.load(saved, model).report.kernels
    with monkeypatch.context() as patch, pytest.warns(FallbackWarning):
        patch.setattr(judge, "check_callables", lambda *_, **__: {"bundle": Verdict("rejected", "It is off.")})
        burnish.load(saved, model, call)
    with pytest.warns(FallbackWarning, match="It failed. It is off."):
        assert not burnish.load(saved, model).report.kernels
    assert burnish.load(saved, model, call).report.kernels and burnish.load(saved, model).report.kernels


def test_a_failure_stands_even_where_it_was_tuned(saved, checks, monkeypatch):
    model, call = make(), (torch.randn(5, 8),)
    with monkeypatch.context() as patch, pytest.warns(FallbackWarning):
        patch.setattr(judge, "check_callables", lambda *_, **__: {"bundle": Verdict("rejected", "It is off.")})
        burnish.load(saved, model, call, check=True)
    with pytest.warns(FallbackWarning, match="It failed. It is off."):
        assert not burnish.load(saved, model).report.kernels
    assert not checks
    assert burnish.load(saved, model, call).report.kernels and checks
    assert burnish.load(saved, model).report.notes == bundle.read(saved)[1].notes


def test_binaries_that_fail_their_check_serve_no_later_plan(saved, monkeypatch):
    monkeypatch.setattr(cpp, "_carried", {})
    change(saved, lambda entry: binaries.with_binaries(spoiled(entry), saved))
    with pytest.warns(FallbackWarning, match="It failed"):
        burnish.load(saved, make(), check=True)
    assert cpp.is_carried(cpp.driver()) and not any(map(cpp.is_carried, bundle.read(saved)[0].kernels))


def test_a_check_that_misses_the_plan_is_no_pass(saved):
    with pytest.warns(FallbackWarning, match="could not be judged.*outside batch=1..8"):
        burnish.load(saved, make(), (torch.randn(9, 8),), check=True)


def test_arguments_that_cannot_be_made_up_are_asked_for(unsearched, tmp_path):
    class Box:
        def __init__(self, value):
            self.value = value

    def model(box):
        return box.value * 2

    box = Box(torch.randn(3))
    unsearched(model, box, frozen=True).save(folder := tmp_path / "bundle")
    change(folder, lambda entry: elsewhere(entry, "2.0.1"))
    with pytest.raises(BurnishError, match="Give `load` an example call"):
        burnish.load(folder, model)
    fast = burnish.load(folder, model, (box,))
    assert torch.equal(fast(box), box.value * 2)
    with pytest.raises(BurnishError, match="Cannot warm up"):
        fast.warmup()


def test_a_bundle_of_format_4_is_checked_and_runs(tmp_path, checks):
    model, x = make(), torch.randn(7, 8)
    fast = burnish.load(unpacked(4, tmp_path / "old"), model, check=True)
    assert_close(fast(x), model(x))
    assert checks and fast.report.kernels and not fast.fallbacks


@pytest.mark.skipif(Device.of("cpu").arch != "avx2", reason="needs a processor with narrower vectors than AVX-512")
def test_a_plan_for_wider_vectors_gives_way_to_the_model_and_gets_binaries_for_its_own_processor(saved):
    def widened(kernel):
        return replace(kernel, source=kernel.source + "#ifndef __AVX512F__\n#error too narrow\n#endif\n")

    def on_a_xeon(entry):
        return elsewhere(replace(entry, recipe=bundle._with_kernels(entry.recipe, widened)), arch="avx512")

    change(saved, lambda entry: binaries.with_binaries(on_a_xeon(entry), saved))
    assert [each.target for each in bundle.entries(saved)[0].binaries] == ["x86-64-v4"]
    with pytest.warns(FallbackWarning, match="It failed.*too narrow"):
        assert not burnish.load(saved, make()).report.kernels


def test_the_nearest_entry_is_taken(saved, checks):
    (own,) = bundle.entries(saved)
    card = replace(own, recipe=replace(own.recipe, device=replace(H100, index=63)))
    bundle.update(saved, lambda: [card, spoiled(elsewhere(own, arch="z80")), own, spoiled(elsewhere(own, "2.0.1"))])
    assert burnish.load(saved, make()).report == own.report and not checks
    assert burnish.load(saved, make(), device="cpu").report == own.report and not checks
    with pytest.warns(FallbackWarning, match="z80"):
        burnish.load(saved, make(), device="z80")
    with pytest.raises(BurnishError, match=r"another model.* It holds plans for NVIDIA H100"):
        burnish.load(saved, nn.Linear(8, 16))


def test_tuning_again_keeps_the_options_and_the_other_plans(saved, checks):
    change(saved, lambda entry: elsewhere(entry, "2.0.1"))
    model, x = make(), torch.randn(2, 8)
    fast = burnish.retune(saved, model, (x,), budget=0)
    for _ in range(2):
        fast.save(saved, add=True)
    old, new = bundle.entries(saved)
    assert old.recipe.contract == new.recipe.contract and new.recipe.frozen and new.recipe.kernels
    assert burnish.load(saved, model).report == fast.report and not checks
    with pytest.raises(BurnishError, match=r"not of one model: they differ in .* 0\.bias"):
        burnish.retune(saved, nn.Sequential(nn.Linear(8, 4), nn.GELU()), (x,))


def test_ranges_from_a_sample_and_skipped_padding_are_asked_for_again(monkeypatch, tmp_path, checks):
    monkeypatch.setattr("burnish.runtime.missing_toolchain", lambda device: "There is no compiler.")

    def model(x, mask):
        return x.exp() * mask[..., None]

    def batch(rows, length):
        return (torch.randn(rows, length, 2),), {"mask": torch.ones(rows, length)}

    sample = [batch(1, 8), batch(4, 16)]
    options = pipeline.Options(0, True, "raise", force=True, dynamic=sample, skip_padding="mask", precision="bf16")
    pipeline.run(model, *batch(2, 12), options).save(folder := tmp_path / "bundle")
    text = "x_shape_0_=1..4, x_shape_1_=8..16"
    assert options_of(folder, model, *batch(3, 9), 0) == replace(options, dynamic={"0": f"{text}, _", "mask": text})
    assert "passed" in burnish.load(folder, model, check=True).report.notes[-1] and checks


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.uint16])
def test_made_up_indices_stay_within_the_bound_of_each_column(dtype):
    table = torch.stack([torch.arange(100) % 7, torch.arange(100) + 150], 1).to(dtype)
    assert (likeness(table).low, likeness(table).high) == (0, 6)


def test_a_broadcast_mask_is_described_without_a_copy():
    mask = torch.tensor([True, False]).expand(1024, 512, 2)
    with torch.profiler.profile(profile_memory=True) as profile:
        assert likeness(mask).mean == 0.5
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < mask.numel()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x.add_(1) * self.calls + 0 * torch.rand(())


@pytest.mark.parametrize("given", [True, False], ids=["given", "made up"])
def test_warming_up_changes_nothing_and_leaves_no_work(unsearched, frozen, given, tmp_path, monkeypatch):
    unsearched(Counting(), torch.randn(3), frozen=frozen).save(tmp_path / "bundle")
    model, x = Counting(), torch.zeros(3)
    fast = burnish.load(tmp_path / "bundle", model)
    dice = torch.get_rng_state(), random.getstate(), numpy.random.get_state()[2]
    with torch.enable_grad():
        fast.warmup(*[x] * given)
    assert torch.equal(dice[0], torch.get_rng_state()) and dice[1:] == (random.getstate(), numpy.random.get_state()[2])
    assert model.calls == 0 and not x.any() and not fast.fallbacks
    monkeypatch.setattr(Interceptor, "_compile", None)
    monkeypatch.setattr(kernels, "side_by_side", None)
    assert fast(x).tolist() == [1] * 3
    with torch.inference_mode():
        assert fast(x if given else torch.ones(3)).tolist() == [4] * 3


def test_warming_up_on_a_call_that_misses_says_so(saved):
    fast = burnish.load(saved, make())
    with pytest.warns(FallbackWarning, match="outside batch=1..8"):
        fast.warmup(torch.randn(9, 8))
    assert not fast.fallbacks
