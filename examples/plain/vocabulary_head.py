"""A sparse retriever's head, as in SPLADE: each word's weight is its largest over the sequence."""

import torch
from torch import nn

BATCH, LENGTH, HIDDEN, WORDS = 64, 256, 768, 30522


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Linear(HIDDEN, WORDS, dtype=torch.bfloat16)

    def forward(self, states, is_token):
        return (self.words(states).relu().log1p() * is_token[..., None]).amax(1)


def get_init_inputs():
    return []


def get_inputs():
    lengths = torch.randint(LENGTH // 2, LENGTH + 1, (BATCH, 1))
    return [torch.randn(BATCH, LENGTH, HIDDEN, dtype=torch.bfloat16), torch.arange(LENGTH) < lengths]
