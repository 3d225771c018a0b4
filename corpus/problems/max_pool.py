import torch
import torch.nn.functional as F
from torch import nn

batch = 2
channels = 4
height = 15
width = 15


class Model(nn.Module):
    def forward(self, x):
        return F.max_pool2d(x, 3, stride=2, padding=1)


def get_init_inputs():
    return []


def get_inputs():
    return [torch.rand(batch, channels, height, width)]
