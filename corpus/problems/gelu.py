"""One element short of a whole number of tiles."""

import torch
import torch.nn.functional as F
from torch import nn

rows = 63
columns = 65


class Model(nn.Module):
    def forward(self, x):
        return F.gelu(x)


def get_init_inputs():
    return []


def get_inputs():
    return [torch.rand(rows, columns)]
