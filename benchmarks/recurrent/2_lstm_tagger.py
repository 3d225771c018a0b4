"""A tagger that reads a batch of sentences in both directions."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(10_000, 128), nn.Linear(256, 17)
        self.lstm = nn.LSTM(128, 128, batch_first=True, bidirectional=True)

    def forward(self, tokens):
        return self.head(self.lstm(self.words(tokens))[0])


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randint(10_000, (32, 64))]
