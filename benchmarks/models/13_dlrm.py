"""A DLRM with the features and layers that MLPerf uses for Criteo's clicks, and with smaller tables."""

from itertools import pairwise

import torch
from torch import nn

BATCH = 8192
DENSE_FEATURES = 13
TABLES = 26
ROWS = 100_000
WIDTH = 128


def layers(*widths):
    return [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]


class Model(nn.Module):
    def __init__(self, tables, rows, width):
        super().__init__()
        self.bottom = nn.Sequential(*layers(DENSE_FEATURES, 512, 256, width))
        self.tables = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="sum") for _ in range(tables))
        self.register_buffer("pairs", torch.tril_indices(tables + 1, tables + 1, -1))
        self.top = nn.Sequential(*layers(width + self.pairs.size(1), 1024, 1024, 512, 256), nn.Linear(256, 1))
        for table in self.tables:
            nn.init.normal_(table.weight, std=width**-0.25)  # so that their products are of ordinary size
        self.to(torch.bfloat16)

    def forward(self, dense, sparse):
        dense = self.bottom(dense)
        features = torch.stack([dense, *(table(ids) for table, ids in zip(self.tables, sparse, strict=True))], 1)
        interactions = (features @ features.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, interactions], 1))


def get_init_inputs():
    return [TABLES, ROWS, WIDTH]


def get_inputs():
    return [torch.randn(BATCH, DENSE_FEATURES, dtype=torch.bfloat16), torch.randint(ROWS, (TABLES, BATCH, 1))]
