"""The E step for a mixture of diagonal Gaussians, and the statistics that the M step needs."""

import torch
from torch import nn

POINTS, COMPONENTS, WIDTH = 1 << 20, 64, 32


class Model(nn.Module):
    def forward(self, points, means, log_variances, log_weights):
        precisions = (-log_variances).exp()
        features = torch.cat([points, points.square()], -1)
        natural = torch.cat([means * precisions, -precisions / 2], -1)
        offsets = log_weights - (means.square() * precisions + log_variances).sum(-1) / 2
        responsibilities = (features @ natural.T + offsets).softmax(-1)
        return responsibilities.sum(0), responsibilities.T @ features


def get_init_inputs():
    return []


def get_inputs():
    means, log_variances = torch.randn(COMPONENTS, WIDTH) / 2, torch.randn(COMPONENTS, WIDTH) / 4
    return [torch.randn(POINTS, WIDTH), means, log_variances, torch.randn(COMPONENTS).log_softmax(0)]
