import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from handmade import CPU, Target

from burnish.core.codec import decode, encode
from burnish.core.plan import Kernel, Launch
from burnish.core.precision import Precision
from burnish.runtime import Executable, bundle
from burnish.runtime.recipe import Graph


@pytest.fixture
def old(tmp_path):
    """A bundle as Burnish 0.1 wrote it."""
    for name, text in json.loads(Path(__file__).with_name("bundle_format_1.json").read_text()).items():
        (file := tmp_path / "old" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return tmp_path / "old"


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
    assert bundle.read(folder) == (recipe, report) and version(folder) == 4
    assert (folder / "kernels/0_k.cu").read_bytes() == kernel.source.encode()


def test_a_precision_is_stored_as_before_unless_it_permits_bfloat16():
    assert encode(Precision(True)) == {"tf32_matmul": True, "tf32_convolution": False}
    assert decode(encode(Precision(bf16=True)), Precision) == Precision(bf16=True)
