"""A late-interaction (MaxSim) reranker, as in ColBERT. Try `burnish optimize examples/demo.py`.

Each query token meets its best match among a document's tokens, and the matches are summed. PyTorch writes out
every similarity and reads it again to take the maximum; one kernel can reduce each tile while it is in the cache.
"""

import torch
from torch import nn
from torch.nn import functional as F

QUERY_TOKENS = 32
DOCUMENTS = 2048
DOCUMENT_TOKENS = 128
HIDDEN = 384
WIDTH = 32


class Model(nn.Module):
    def __init__(self, hidden, width):
        super().__init__()
        self.project = nn.Linear(hidden, width, bias=False)

    def forward(self, query, documents, is_token):
        query = F.normalize(self.project(query), dim=-1)
        similarity = documents @ query.T  # document, document token, query token
        similarity = similarity.masked_fill(~is_token[:, :, None], -torch.inf)
        return similarity.amax(dim=1).sum(dim=-1)


def get_init_inputs():
    return [HIDDEN, WIDTH]


def get_inputs():
    query = torch.randn(QUERY_TOKENS, HIDDEN)
    documents = F.normalize(torch.randn(DOCUMENTS, DOCUMENT_TOKENS, WIDTH), dim=-1)
    lengths = torch.randint(DOCUMENT_TOKENS // 4, DOCUMENT_TOKENS + 1, (DOCUMENTS, 1))
    return [query, documents, torch.arange(DOCUMENT_TOKENS) < lengths]
