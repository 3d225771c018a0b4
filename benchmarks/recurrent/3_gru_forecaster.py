"""A forecaster that keeps only a GRU's last state."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(8, 64, num_layers=2), nn.Linear(64, 24)

    def forward(self, history):
        return self.head(self.gru(history)[1][-1])


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(168, 16, 8)]
