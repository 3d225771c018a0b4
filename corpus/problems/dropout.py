import torch
import torch.nn.functional as F
from torch import nn

rows = 37
columns = 100


class Model(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.dropout = nn.Dropout(p)

    def forward(self, x):
        return self.dropout(F.gelu(x))


def get_init_inputs():
    return [0.25]


def get_inputs():
    return [torch.rand(rows, columns)]
