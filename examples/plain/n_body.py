"""The gravitational pull on each body from all the others."""

import torch
from torch import nn

BODIES = 16384
SOFTENING = 1e-2


class Model(nn.Module):
    def forward(self, places, masses):
        offsets = places[None] - places[:, None]
        closeness = (offsets.square().sum(-1) + SOFTENING).rsqrt()
        return (offsets * (masses * closeness**3)[..., None]).sum(1)


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randn(BODIES, 3), torch.rand(BODIES)]
