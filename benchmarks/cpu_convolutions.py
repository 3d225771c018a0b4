"""Writes a suite of convolution chains that suit a CPU, as problem files.

    python benchmarks/cpu_convolutions.py FOLDER
    burnish bench FOLDER --device cpu

The kinds are those of KernelBench's level 2, in about its proportions: five plain and three transposed convolutions
in two dimensions, and three and five in three. Half have few channels. Each takes tens of milliseconds in eager.
"""

import argparse
from pathlib import Path

# The input's shape, the layers, and the result. `shift` has one element for each filter.
PROBLEMS = {
    "conv2d_relu_shift": ((8, 64, 56, 56), ["Conv2d(64, 128, 3)"], "y.relu() + shift"),
    "conv2d_hardswish_pool_mish": (
        (6, 64, 64, 64),
        ["Conv2d(64, 128, 3)", "Hardswish()", "MaxPool2d(2)", "Mish()"],
        "y",
    ),
    "conv2d_scale_leaky": ((8, 8, 112, 112), ["Conv2d(8, 64, 3)"], "F.leaky_relu(y * 0.5, 0.1)"),
    "conv2d_group_norm_pool": (
        (8, 8, 128, 128),
        ["Conv2d(8, 64, 3)", "GroupNorm(16, 64)", "MaxPool2d(4)"],
        "y.clamp(0, 2)",
    ),
    "conv2d_least_channel": ((8, 16, 96, 96), ["Conv2d(16, 64, 3)"], "y.min(1, keepdim=True).values.tanh()"),
    "transposed2d_mish_clamp": (
        (8, 64, 48, 48),
        ["ConvTranspose2d(64, 64, 3, 2, 1, 1)", "Mish()"],
        "(y + 0.25).clamp(-1, 1) * 3",
    ),
    "transposed2d_softmax_sigmoid": (
        (8, 64, 32, 32),
        ["ConvTranspose2d(64, 128, 4, 2, 1)", "Softmax(1)"],
        "((y + shift) * 1.5).sigmoid()",
    ),
    "transposed2d_pool_mean": (
        (8, 64, 64, 64),
        ["ConvTranspose2d(64, 64, 3, 1, 1)", "MaxPool2d(2)", "Hardtanh()"],
        "y.mean((2, 3)).tanh()",
    ),
    "conv3d_softmax_pool": ((16, 3, 16, 32, 32), ["Conv3d(3, 16, 3)", "Softmax(1)", "MaxPool3d(2)"], "y"),
    "conv3d_gelu_sigmoid": ((4, 8, 16, 48, 48), ["Conv3d(8, 32, 3)", "GELU()", "Sigmoid()"], "y + shift"),
    "conv3d_group_norm_mean": (
        (16, 3, 16, 32, 32),
        ["Conv3d(3, 16, 4)", "Hardswish()", "GroupNorm(4, 16)"],
        "y.mean((2, 3, 4))",
    ),
    "transposed3d_layer_norm_pool": (
        (1, 32, 8, 32, 32),
        ["ConvTranspose3d(32, 64, 3, 2, 1, 1)", "LayerNorm(64)", "AvgPool3d(2)", "GELU()"],
        "y",
    ),
    "transposed3d_logsumexp": (
        (2, 3, 16, 32, 32),
        ["ConvTranspose3d(3, 16, 3, 2, 1)"],
        "F.silu(y.logsumexp(1, keepdim=True))",
    ),
    "transposed3d_leaky_pool": (
        (2, 16, 8, 32, 32),
        ["ConvTranspose3d(16, 32, 3, 2, 1, 1)", "LeakyReLU(0.1)"],
        "F.max_pool3d(y * shift, 2)",
    ),
    "transposed3d_batch_norm_centre": (
        (2, 16, 8, 32, 32),
        ["ConvTranspose3d(16, 32, 3, 2, 1)", "BatchNorm3d(32)"],
        "y - y.mean((2, 3, 4), keepdim=True)",
    ),
    "transposed3d_clamp": ((1, 64, 8, 24, 24), ["ConvTranspose3d(64, 128, 3, 2, 1)"], "y.clamp(min=-0.5) / 3"),
}

FILE = """import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential({layers})
        self.shift = nn.Parameter(torch.randn(self.layers[0].out_channels, {ones}))

    def forward(self, x):
        y, shift = self.layers(x), self.shift
        return {result}


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn{shape}]
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for number, (name, (shape, layers, result)) in enumerate(PROBLEMS.items(), start=1):
        modules, ones = ", ".join(f"nn.{layer}" for layer in layers), ", ".join(["1"] * (len(shape) - 2))
        (folder / f"{number}_{name}.py").write_text(FILE.format(layers=modules, ones=ones, result=result, shape=shape))


if __name__ == "__main__":
    main()
