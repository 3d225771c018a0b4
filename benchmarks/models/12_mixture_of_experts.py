"""A mixture-of-experts layer of OLMoE-1B-7B's sizes, which drops no token.

It is written the fastest way that PyTorch has: the tokens are sorted by expert, and go through grouped matmuls.
"""

import torch
from torch import nn
from torch.nn import functional as F

TOKENS = 2048
WIDTH = 2048
HIDDEN = 1024
EXPERTS = 64
CHOSEN = 8


class Model(nn.Module):
    def __init__(self, width, hidden, experts, chosen):
        super().__init__()
        self.chosen = chosen
        self.router = nn.Linear(width, experts, bias=False)
        self.gate_and_up = nn.Parameter(torch.randn(experts, 2 * hidden, width) * width**-0.5)
        self.down = nn.Parameter(torch.randn(experts, width, hidden) * hidden**-0.5)
        self.to(torch.bfloat16)

    def forward(self, x):
        shares, experts = self.router(x).softmax(-1, dtype=torch.float32).topk(self.chosen)
        experts, order = experts.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(len(self.down), device=x.device), right=True, out_int32=True)
        gate, up = F.grouped_mm(x[order // self.chosen], self.gate_and_up.mT, offs=ends).chunk(2, -1)
        answers = F.grouped_mm(F.silu(gate) * up, self.down.mT, offs=ends)
        answers = answers[order.argsort()].unflatten(0, shares.shape)
        return (answers * shares[..., None].to(x.dtype)).sum(1)


def get_init_inputs():
    return [WIDTH, HIDDEN, EXPERTS, CHOSEN]


def get_inputs():
    return [torch.randn(TOKENS, WIDTH, dtype=torch.bfloat16)]
