"""What the problems that come from transformers share."""

import torch
from torch import nn


class Model(nn.Module):
    """An unmodified model with random weights, in bfloat16. `inputs` names the arguments of a call."""

    def __init__(self, kind, config, inputs):
        super().__init__()
        config.use_cache = False
        self.model = kind(config).to(torch.bfloat16)
        self.inputs = inputs

    def forward(self, *values):
        return self.model(**dict(zip(self.inputs, values, strict=True)))[0]


def tokens(config, batch, length):
    return torch.randint(config.vocab_size, (batch, length))


def images(batch, side=224):
    return torch.randn(batch, 3, side, side, dtype=torch.bfloat16)
