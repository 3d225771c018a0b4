import torch
from torch import nn

batch = 2
channels = 4
height = 15
width = 15
filters = 8


class Model(nn.Module):
    def __init__(self, channels, filters):
        super().__init__()
        self.convolution = nn.Conv2d(channels, filters, 3)

    def forward(self, x):
        return self.convolution(x)


def get_init_inputs():
    return [channels, filters]


def get_inputs():
    return [torch.rand(batch, channels, height, width)]
