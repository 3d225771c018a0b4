"""A C++ extension, which allocates its own result."""

import torch
from torch import nn
from torch.utils.cpp_extension import load_inline

SOURCE = """
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

at::Tensor gelu(const at::Tensor& x) {
    at::Tensor y = at::empty_like(x);
    const float* in = x.data_ptr<float>();
    float* out = y.data_ptr<float>();
    for (int64_t i = 0; i < x.numel(); i++) out[i] = 0.5f * in[i] * (1 + std::erf(0.70710678f * in[i]));
    return y;
}

TORCH_LIBRARY(corpus, library) { library.def("gelu", gelu); }
"""
load_inline("corpus_gelu_cpp", SOURCE, is_python_module=False, no_implicit_headers=True)


class ModelNew(nn.Module):
    def forward(self, x):
        return torch.ops.corpus.gelu(x.contiguous())
