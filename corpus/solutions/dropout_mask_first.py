"""It draws PyTorch's mask before its own kernel runs, where the reference draws it after."""

import gelu_erfc
import torch
from torch import nn


class ModelNew(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.dropout = nn.Dropout(p)

    def forward(self, x):
        return self.dropout(torch.ones_like(x)) * gelu_erfc.run(x)
