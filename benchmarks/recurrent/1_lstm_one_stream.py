"""An LSTM over one stream of audio frames."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(80, 256, num_layers=2, batch_first=True)

    def forward(self, frames):
        return self.lstm(frames)[0]


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(1, 200, 80)]
