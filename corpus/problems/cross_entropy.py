import torch
import torch.nn.functional as F
from torch import nn

rows = 37
columns = 100


class Model(nn.Module):
    def forward(self, logits, labels):
        return F.cross_entropy(logits, labels)


def get_init_inputs():
    return []


def get_inputs():
    return [torch.rand(rows, columns), torch.randint(columns, (rows,))]
