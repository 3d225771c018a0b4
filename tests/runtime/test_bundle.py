import json
from dataclasses import replace

import pytest
import torch
from handmade import CPU, Target
from old_bundles import unpacked

from burnish.core.codec import decode, encode
from burnish.core.device import H100
from burnish.core.errors import BurnishError
from burnish.core.plan import Kernel, Launch
from burnish.core.precision import Precision
from burnish.runtime import Executable, bundle
from burnish.runtime.recipe import Graph


@pytest.fixture
def old(tmp_path):
    return unpacked(1, tmp_path / "old")


def version(folder):
    return json.loads((folder / "manifest.json").read_text())["version"]


def test_a_bundle_of_format_1_opens_and_its_plan_runs(old):
    recipe, report = bundle.read(old)
    x, w = torch.randn(2, 4, 8)
    assert torch.equal(Executable(recipe.graphs["key"].plan, CPU)(x, w)[0], x + w)
    assert version(old) == 1 and report.kernels == recipe.kernels


def test_a_cuda_kernel_and_its_launch_are_kept_exactly(old, tmp_path):
    kernel = Kernel("k", "cuda", '// é\r\nextern "C" __global__ void k() {}\r\n', block=(8, 4), shared_bytes=64)
    launch = Launch(kernel, ("x", "w"), ("y",), sizes=(-(2**63), 7), grid=(2, 3), resumed=(("y", "x"),))
    recipe, report = bundle.read(old)
    recipe = replace(recipe, frozen=True, graphs={"key": Graph(Target("cpp", "cpu").plan("xw", [launch], "y", "w"))})
    bundle.write(folder := tmp_path / "new", recipe, report)
    assert bundle.read(folder) == (recipe, report) and version(folder) == 6
    assert (folder / "kernels/0_k.cu").read_bytes() == kernel.source.encode()


def test_a_precision_is_stored_as_before_unless_it_permits_bfloat16():
    assert encode(Precision(True)) == {"tf32_matmul": True, "tf32_convolution": False}
    assert decode(encode(Precision(bf16=True)), Precision) == Precision(bf16=True)


def test_a_bundle_of_format_4_opens_and_is_written_again_whole(tmp_path):
    (entry,) = bundle.entries(old := unpacked(4, tmp_path / "old"))
    assert version(old) == 4 and len(entry.recipe.graphs) == 2 and entry.report.kernels == entry.recipe.kernels
    bundle.update(old, lambda: bundle.entries(old))
    assert bundle.entries(old) == (entry,) and version(old) == 6


def test_each_device_has_its_own_entry(old, tmp_path):
    (first,), (second,) = bundle.entries(old), bundle.entries(unpacked(4, tmp_path / "other"))
    second = replace(second, recipe=replace(second.recipe, device=H100))
    bundle.update(old, lambda: [first, second])
    assert bundle.entries(old) == (first, second) and bundle.read(old) == (first.recipe, first.report)
    for name in ("2", "cuda", "sm_90", "h100"):
        assert bundle.read(old, name) == (second.recipe, second.report)
    with pytest.raises(BurnishError, match=r"no plan for '3'. It holds 1: .*; 2: NVIDIA H100"):
        bundle.read(old, "3")


def test_merging_on_one_device_keeps_each_dtype_and_refuses_another_model(old):
    (entry,) = bundle.entries(old)
    single, half, other = (
        replace(entry, recipe=replace(entry.recipe, outline={"weight": f"{weight} on cpu"}))
        for weight in ("float32[8]", "float16[8]", "float32[9]")
    )
    assert bundle.merged([single, half, single]) == [single, half] and half.dtypes == ["float16"]
    with pytest.raises(BurnishError, match="not of one model"):
        bundle.merged([single, other])
