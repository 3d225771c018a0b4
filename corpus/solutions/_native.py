"""Builds the corpus's C++ with g++ and its CUDA with NVRTC, each at its first call. Arguments are tensors and ints."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch

CPP = """
#include <math.h>
#define HELPER static
#define KERNEL extern "C" void
#define FOR_EACH(i, count) for (int i = 0; i < (count); i++)
"""
CUDA = """
#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#endif
#define HELPER static __device__
#define KERNEL extern "C" __global__ void
#define FOR_EACH(i, count) for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += gridDim.x * blockDim.x)
"""


def launch(source, name, *args):
    """Runs a kernel that is written with the macros above, as C++ or as CUDA: wherever its first argument is."""
    if args[0].is_cuda:
        cuda(source, name)(grid=(16, 1, 1), block=(128, 1, 1), args=list(args))
    else:
        cpp(source, name)(*(ctypes.c_void_p(arg.data_ptr()) if torch.is_tensor(arg) else arg for arg in args))


@cache
def cuda(source, name):
    return torch.cuda._compile_kernel(CUDA + source, name)


@cache
def cpp(source, name):
    with tempfile.TemporaryDirectory() as folder:
        library = str(Path(folder, f"{name}.so"))
        command = ["g++", "-O2", "-std=c++17", "-shared", "-fPIC", "-pthread", "-x", "c++", "-", "-o", library]
        subprocess.run(command, input=CPP + source, text=True, check=True)
        return ctypes.CDLL(library)[name]
