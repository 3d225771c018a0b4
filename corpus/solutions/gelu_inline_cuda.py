"""A CUDA extension that launches on the default stream and checks no error, as most KernelBench solutions do."""

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

CUDA_SOURCE = """
__global__ void gelu_kernel(const float* x, float* y, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) y[i] = 0.5f * x[i] * (1 + erff(0.70710678f * x[i]));
}

void launch(const float* x, float* y, int count) { gelu_kernel<<<(count + 255) / 256, 256>>>(x, y, count); }
"""
CPP_SOURCE = """
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

void launch(const float* x, float* y, int count);

at::Tensor gelu(const at::Tensor& x) {
    at::Tensor y = at::empty_like(x);
    launch(x.data_ptr<float>(), y.data_ptr<float>(), x.numel());
    return y;
}

TORCH_LIBRARY(corpus, library) { library.def("gelu", gelu); }
"""
load_inline("corpus_gelu_cuda", CPP_SOURCE, CUDA_SOURCE, is_python_module=False, no_implicit_headers=True)


class ModelNew(nn.Module):
    def forward(self, x):
        return torch.ops.corpus.gelu(x.contiguous())
