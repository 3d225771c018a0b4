import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from handmade import ADD, CPU, Target, cpp, spec, triton

from burnish import runtime
from burnish.core.device import H100
from burnish.core.errors import BuildError, BurnishError
from burnish.core.plan import Launch
from burnish.runtime import gpu
from burnish.runtime.cpp import build as build_library
from burnish.runtime.triton_worker import built as built_kernel
from burnish.runtime.triton_worker import compile_job

CPP = Target("cpp", "cpu")
MATMUL = triton(
    "product",
    "a, b",
    "i = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]",
    "tl.store(b + i, tl.dot(tl.load(a + i), tl.load(a + i)))",
)


def launching(kernel, **specs):
    return CPP.plan("x", [Launch(kernel, ("x",), ("y",))], "y", **specs)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (cpp("broken", "undeclared()"), "broken did not compile.*undeclared"),
        (triton("broken", "a, b", "tl.arange(0, 3)"), "broken did not compile.*power of 2"),
        (triton("broken", "a", "pass"), "takes 1 arguments, and its launch gives 2"),
    ],
)
def test_a_kernel_that_does_not_compile_says_why(kernel, message):
    with pytest.raises(BuildError, match=f"(?s){message}"):
        runtime.build(launching(kernel), H100)


def test_a_kernel_that_lacks_its_function_does_not_load():
    with pytest.raises(BuildError, match="absent did not load"):
        runtime.Executable(launching(replace(ADD["cpp"], name="absent")), CPU)


def test_a_compiler_that_dies_costs_only_its_kernel():
    with pytest.raises(BuildError, match="crashed"):
        runtime.build(launching(replace(MATMUL, source="import os\nos._exit(1)")), H100)
    assert runtime.resources(launching(replace(MATMUL, source=f"print('noise')\n{MATMUL.source}")), H100)


def test_resources_are_known_and_checked_with_no_gpu():
    plan = launching(MATMUL, x=spec(64, 64, dtype=torch.half), y=spec(64, 64))
    used = runtime.resources(plan, H100)[MATMUL]
    assert used.shared_bytes >= 64 * 64 * 2
    assert 32 <= used.registers <= 255
    assert used.spilled_bytes == 0
    with pytest.raises(BuildError, match="shared memory"):
        runtime.build(plan, replace(H100, local_bytes=1024))


def test_a_limit_on_registers_binds_and_leaves_the_keys_of_other_kernels_as_they_were():
    free = triton("held", "a, b", "i = tl.arange(0, 8192)", "x = tl.load(a + i)", "tl.store(b + i, x - x.sum(0))")
    limited = replace(free, registers=48)
    plans = [launching(kernel, x=spec(8192), y=spec(8192)) for kernel in (free, limited)]
    assert runtime.resources(plans[1], H100)[limited].registers <= 48
    assert runtime.resources(plans[0], H100)[free].registers > 64
    assert plans[0].key != plans[1].key
    assert repr(free).endswith("warps=4, stages=1, block=(), shared_bytes=0)")


def test_compiled_code_has_wide_loads_and_only_the_assertions_asked_for_even_after_interpreting():
    lines = ["i = tl.program_id(0) * 1024 + tl.arange(0, 1024)", "x = tl.load(a + i)", "tl.store(b + i, x - x.sum(0))"]
    plan = launching(
        triton("checked", "a, b", *lines, "tl.device_assert(x >= 0, 'negative')"), x=spec(1024), y=spec(1024)
    )
    assert runtime.Executable(plan, H100)(torch.ones(1024))[0][0] == -1023
    code = compile_job(gpu.job_for(plan.steps[0], plan, H100)).asm
    assert "ld.global.v4" in code["ptx"]
    assert code["ttir"].count("tt.assert") == 1


def test_what_a_worker_built_is_what_runs_even_after_tritons_environment_has_changed(monkeypatch, tmp_path):
    plan = launching(triton("found", "a, b", "tl.store(b, tl.load(a))"))
    job = gpu.job_for(plan.steps[0], plan, H100)
    cubin = Path(gpu.build(job, H100)["binary"])
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    assert built_kernel(job).kernel == cubin.read_bytes()
    assert os.environ["TRITON_CACHE_DIR"] == str(tmp_path)
    judged = cubin.read_bytes()
    cubin.unlink()
    assert built_kernel(job).kernel not in (judged, b""), "it is compiled again, and that environment matters"


def test_a_library_is_built_once_and_again_when_it_is_damaged():
    kernel = cpp("mended", "b[0] = 7")
    library = build_library(kernel)
    built = library.stat()
    assert build_library(kernel).stat().st_ino == built.st_ino
    library.write_bytes(library.read_bytes()[: built.st_size // 2])
    assert runtime.Executable(launching(kernel, y=spec(1)), CPU)(CPP.randn())[0] == 7


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_kernels_share_pytorchs_threads():
    kernel = cpp("together", "b[0] = 0;\n#pragma omp parallel num_threads(threads)\n#pragma omp atomic\nb[0] += 1")
    run = runtime.Executable(launching(kernel, y=spec(1)), CPU)
    torch.ones(1 << 20).exp()
    threads = set(Path("/proc/self/task").iterdir())
    assert run(CPP.randn())[0] == torch.get_num_threads()
    assert set(Path("/proc/self/task").iterdir()) <= threads


@pytest.mark.parametrize(
    ("variables", "message"), [({"CXX": "no-such-c++"}, "CXX is"), ({"CXX": "", "PATH": ""}, "Install g++")]
)
def test_a_missing_compiler_is_named_with_its_remedy(monkeypatch, variables, message):
    assert runtime.missing_toolchain(CPU) is None
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert message in runtime.missing_toolchain(CPU)


def test_a_cache_that_cannot_be_written_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("BURNISH_HOME", str(tmp_path))
    (tmp_path / "kernels").write_text("mine")
    with pytest.raises(BurnishError, match=r"Cannot write .*BURNISH_HOME"):
        runtime.build(launching(ADD["cpp"]), CPU)
    assert (tmp_path / "kernels").read_text() == "mine"


def test_a_full_disk_is_not_held_against_the_kernel(tmp_path, monkeypatch):
    complaint = 'echo "ld: final link failed: No space left on device" >&2'
    (compiler := tmp_path / "cxx").write_text(f'#!/bin/sh\n[ "$1" = --version ] && exec echo 1\n{complaint}; exit 1')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    with pytest.raises(BurnishError, match="No space left") as caught:
        build_library(ADD["cpp"])
    assert not isinstance(caught.value, BuildError)
