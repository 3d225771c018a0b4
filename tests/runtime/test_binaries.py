"""Triton's binaries. C++ ones are tested whole, in tests/pipeline/test_shipping.py."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from handmade import Target
from old_bundles import unpacked
from triton.backends import nvidia

import burnish
from burnish.runtime import bundle, cpp
from burnish.runtime.recipe import Graph

SCRIPT = """
import sys
from pathlib import Path
from triton.backends.nvidia.driver import CudaLauncher, CudaUtils
from burnish.core.device import H100, Device
from burnish.runtime import binaries, bundle, kernels, triton_worker

Device.of = lambda name: H100
(entry,) = bundle.entries(folder := sys.argv[1])
if not entry.binaries:
    bundle.update(folder, lambda: [binaries.with_binaries(entry, Path(folder + " scratch"))])
else:
    binaries.make_ready(entry, H100)
    ((_, job),) = kernels.triton_jobs(entry.recipe.graphs["key"].plan, H100)
    compiled = triton_worker.built(job)
    assert "ptx" not in compiled.asm, "it was compiled again"
    with triton_worker.caching_in(job.cache):
        CudaUtils(), CudaLauncher(compiled.src, compiled.metadata)
    print(compiled.kernel.hex())
"""


def driver_that_does_nothing(folder):
    """Triton's launchers link to it."""
    sources = "".join(Path(nvidia.__path__[0], name).read_text() for name in ("driver.c", "driver.py"))
    names = {name + suffix for name in re.findall(r"\bcu[A-Z]\w+", sources) for suffix in ("", "_v2")}
    (folder / "driver.cpp").write_text("".join(f'extern "C" int {name}() {{ return 0; }}\n' for name in names))
    subprocess.run([*cpp.compiler().command, folder / "driver.cpp", "-o", folder / "libcuda.so.1"], check=True)
    return {"TRITON_LIBCUDA_PATH": str(folder), "LD_LIBRARY_PATH": str(folder)}


@pytest.mark.skipif(bool(torch.version.cuda), reason="a CUDA build of PyTorch may load the real driver")
def test_tritons_kernels_and_launchers_need_no_compiler(tmp_path):
    target = Target("triton", "cpu")
    recipe, report = bundle.read(folder := unpacked(1, tmp_path / "bundle"))
    graphs = {"key": Graph(target.plan("xw", [target.add("x", "w", "y")], "y"))}
    bundle.write(folder, replace(recipe, device=target.device, graphs=graphs), report)
    environment = os.environ | driver_that_does_nothing(tmp_path) | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", SCRIPT, folder]
    subprocess.run(command, env=environment, check=True)
    bare = environment | {"BURNISH_HOME": "/dev/null/none", "CC": "false"}
    (cubin,) = folder.glob("binaries/0/*/*.cubin")
    assert subprocess.check_output(command, env=bare, text=True).strip() == cubin.read_bytes().hex()


@pytest.mark.gpu
def test_on_a_card_a_bundle_with_binaries_needs_no_compiler(tmp_path):
    model, x = torch.nn.Softmax(-1), torch.randn(64, 100, device="cuda")
    burnish.optimize(model, (x,), budget=0, frozen=True, force=True).save(tmp_path / "bundle", binaries=True)
    script = """
import sys, torch, burnish
fast, x = burnish.load(sys.argv[1], torch.nn.Softmax(-1), check=True), torch.randn(64, 100, device="cuda")
fast.warmup()
torch.testing.assert_close(fast(x), x.softmax(-1))
assert fast.report.kernels and not fast.fallbacks
"""
    bare = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "BURNISH_HOME": "/dev/null/none", "CC": "false"}
    subprocess.run([sys.executable, "-c", script, tmp_path / "bundle"], env=bare, check=True)
