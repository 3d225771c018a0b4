"""The sum is moved onto the weights, so it does less work than the reference's roofline counts."""

import torch
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.linear = nn.Linear(features, outputs)

    def forward(self, x):
        return torch.addmv(self.linear.bias.sum(), x, self.linear.weight.sum(0))
