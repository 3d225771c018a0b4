import ctypes
import importlib.util
import os
import subprocess
import sys
import sysconfig
from contextlib import suppress

import pytest
import torch

from burnish.core.device import Device
from burnish.judge.solutions.activity import peak_bytes, warm_up, watch
from burnish.judge.solutions.cupti import Spills

NATIVE = """
#include <Python.h>
void twice(float* x, long n) { for (long i = 0; i < n; i++) x[i] *= 2; }
static PyObject* apply(PyObject* self, PyObject* function) { return PyObject_CallNoArgs(function); }
static PyMethodDef methods[] = {{"apply", apply, METH_O}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "native", 0, -1, methods};
PyMODINIT_FUNC PyInit_native(void) { return PyModule_Create(&module); }
"""
TRITON = """
import triton
import triton.language as tl

@triton.autotune([triton.Config({"BLOCK": 256}, num_warps=2)], key=["n"])
@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, 2 * tl.load(x + i, i < n), i < n)
"""
# An array that is indexed at run time cannot live in registers.
SPILLING = """
extern "C" __global__ void spill(float* x) {
    __shared__ float tile[32];
    float local[64] = {};
    for (int i = 0; i < (int)x[0]; i++) local[(int)x[i] & 63] += x[i];
    tile[threadIdx.x] = local[(int)x[threadIdx.x] & 63];
    __syncthreads();
    x[64 + threadIdx.x] = tile[31 - threadIdx.x];
}
"""
LAUNCHER = 'extern "C" void launch(float* x) { spill<<<1, 32>>>(x); }'


def imported(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def own(activity):
    return {kernel.name: kernel for kernel in activity.kernels if kernel.is_own}


def test_plain_pytorch_has_no_kernel_of_its_own(device):
    x = torch.randn(256, 256, device=device)
    warm_up(Device.of(device))
    (x @ x).relu().relu()
    for _ in range(3):  # a session must not spoil the next
        activity = watch(lambda: (x @ x).relu().relu(), Device.of(device))
        assert 2 in [kernel.count for kernel in activity.kernels]
        assert (own(activity), activity.own_share) == ({}, 0)
        assert activity.peak_bytes == 2 * x.nbytes
    assert "TEARDOWN_CUPTI" not in os.environ


def test_peak_memory_alone(device):
    x = torch.randn(256, 256, device=device)
    assert peak_bytes(lambda: torch.cat([x, x, x]).sum(0), Device.of(device)) == 3 * x.nbytes + 1024
    assert peak_bytes(x.neg_, Device.of(device)) == 0


def test_a_triton_kernel_comes_with_its_config(device, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1" if device == "cpu" else "0")
    (tmp_path / "kernels.py").write_text(TRITON)
    double, x = imported("kernels", tmp_path / "kernels.py").double, torch.randn(1000, device=device)

    def call():
        double[(4,)](x.relu(), torch.empty_like(x), 1000)

    call()
    activity = watch(call, Device.of(device))
    (kernel,) = own(activity).values()
    assert (kernel.name, kernel.count) == ("double", 1)
    assert kernel.config.startswith("BLOCK=256, num_warps=2")
    assert 0 < activity.own_share < 1
    if device == "cuda":
        assert kernel.registers > 0
        assert (kernel.spill_bytes, kernel.shared_bytes) == (0, 0)
    else:
        assert {kernel.name for kernel in activity.kernels} == {"double", "aten::relu", "aten::empty_like"}

    def launches_nothing():
        double[(0,)](x, x, 1000)
        with suppress(Exception):
            double[(4,)](x, None, 1000)
        x.relu()

    assert watch(launches_nothing, Device.of(device)).own_share == 0


def test_native_calls_on_a_cpu(tmp_path):
    path = tmp_path / "native.so"
    command = ["cc", "-shared", "-fPIC", "-I", sysconfig.get_path("include"), "-o", path, "-x", "c", "-"]
    subprocess.run(command, input=NATIVE, text=True, check=True)
    extension, library, x = imported("native", path), ctypes.CDLL(path), torch.ones(8)

    @torch.library.custom_op("watched::same", mutates_args=())
    def same(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    def call():
        library.twice(ctypes.c_void_p(x.data_ptr()), ctypes.c_long(8))
        return same(extension.apply(x.sin))

    call()
    activity = watch(call, Device.of("cpu"))
    assert {kernel.name: kernel.is_own for kernel in activity.kernels} == {
        "twice": True,
        "native.apply": True,
        "watched::same": True,
        "aten::sin": False,
        "aten::clone": False,
    }
    assert x.tolist() == [4] * 8
    assert sys.getprofile() is None
    assert "__call__" not in vars(type(library.twice))

    def fails():
        with suppress(ctypes.ArgumentError):
            library.twice(1.5)
        with suppress(ZeroDivisionError):
            extension.apply(lambda: (x.neg(), 1 / 0))

    assert [kernel.name for kernel in watch(fails, Device.of("cpu")).kernels] == ["aten::neg"]

    as_inductor = eval("lambda: apply(int)", {"__name__": "torch._inductor.compiled", "apply": extension.apply})
    (kernel,) = watch(as_inductor, Device.of("cpu")).kernels
    assert (kernel.name, kernel.is_own) == ("native.apply", False)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_what_inductor_generates_is_pytorchs(mode):
    x, compiled = torch.randn(64, 64, device="cuda"), torch.compile(lambda x: (x.sin() + 1).relu(), mode=mode)
    for _ in range(3):
        compiled(x)
    activity = watch(lambda: compiled(x), Device.of("cuda"))
    assert activity.kernels
    assert own(activity) == {}


def test_a_failing_call_leaves_no_profiler_running(device):
    with pytest.raises(ZeroDivisionError):
        watch(lambda: 1 / 0, Device.of(device))
    assert watch(lambda: torch.ones(4, device=device), Device.of(device)).kernels


def test_spills_are_unknown_where_builds_cannot_be_told_apart():
    spills = Spills()
    for build in [("small", 10, 0), ("tiled", 64, 0), ("tiled", 255, 8), ("tiled", 255, 40)]:
        spills.add(*build)
    asked = [("small", 16), ("tiled", 64), ("tiled", 255), ("other", 16)]
    assert [spills.of(*kernel) for kernel in asked] == [0, 0, None, None]


def test_the_users_own_profiler_goes_on():
    with torch.autograd.profiler.profile() as theirs:
        activity = watch(lambda: torch.ones(4), Device.of("cpu"))
        torch.zeros(4)
    assert (activity.kernels, activity.peak_bytes) == ((), None)
    assert "aten::zeros" in [event.name for event in theirs.function_events]


@pytest.mark.gpu
def test_the_spills_of_a_kernel_with_few_registers_and_a_plain_name():
    x = torch.zeros(1, device="cuda")
    kernel = torch.cuda._compile_kernel('extern "C" __global__ void kernel(float* x) { *x = 1; }', "kernel")
    kernel(args=[x])
    assert own(watch(lambda: kernel(args=[x]), Device.of("cuda")))["kernel"].spill_bytes == 0


@pytest.mark.gpu
@pytest.mark.parametrize("compiler", ["nvcc", "nvrtc"])
def test_the_resources_of_a_cuda_kernel(compiler, tmp_path):
    x = torch.zeros(96, device="cuda")
    if compiler == "nvcc":
        (tmp_path / "spill.cu").write_text(SPILLING.replace('extern "C" ', "") + LAUNCHER)
        command = ["nvcc", "-arch=native", "-shared", "-Xcompiler", "-fPIC", "-o", "spill.so", "spill.cu"]
        subprocess.run(command, cwd=tmp_path, check=True)
        launch, args, name = ctypes.CDLL(tmp_path / "spill.so").launch, [ctypes.c_void_p(x.data_ptr())], "spill(float*)"
    else:
        launch, args, name = torch.cuda._compile_kernel(SPILLING, "spill"), [(1, 1, 1), (32, 1, 1), [x]], "spill"
    launch(*args)
    activity = watch(lambda: launch(*args), Device.of("cuda"))
    kernel = own(activity)[name]
    assert (kernel.count, kernel.spill_bytes, kernel.shared_bytes, activity.own_share) == (1, 256, 128, 1)
    assert kernel.registers > 0
