"""A gated cell that no library has, in a Python loop."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.inward, self.across = nn.Linear(32, 256), nn.Linear(128, 256, bias=False)

    def forward(self, x):
        state, states = x.new_zeros(x.shape[1], 128), []
        for step in x:
            keep, fresh = (self.inward(step) + self.across(state)).chunk(2, 1)
            state = torch.lerp(fresh.relu(), state, keep.sigmoid())
            states.append(state)
        return torch.stack(states)


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(64, 8, 32)]
