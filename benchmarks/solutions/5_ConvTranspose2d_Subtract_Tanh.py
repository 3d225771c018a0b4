"""The bias and the tanh in one pass."""

import torch
from _epilogues import biased, tanh
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, inputs, outputs, side, bias_shape, stride=2, padding=1, output_padding=1):
        super().__init__()
        self.conv_transpose = nn.ConvTranspose2d(inputs, outputs, side, stride, padding, output_padding)
        self.bias = nn.Parameter(torch.randn(bias_shape))

    def forward(self, x):
        return biased(self.conv_transpose(x), self.bias, -1.0, tanh)
