"""Training mode: the batch's own statistics, which also move the running ones."""

import torch
from _native import launch
from torch import nn

SOURCE = """
KERNEL batch_norm(const float* x, const float* weight, const float* bias, float* means, float* variances, float* y,
                  int rows, int columns) {
    FOR_EACH(c, columns) {
        float mean = 0, squares = 0;
        for (int i = c; i < rows * columns; i += columns) mean += x[i];
        mean /= rows;
        for (int i = c; i < rows * columns; i += columns) squares += (x[i] - mean) * (x[i] - mean);
        float scale = weight[c] / sqrtf(squares / rows + 1e-5f);
        for (int i = c; i < rows * columns; i += columns) y[i] = (x[i] - mean) * scale + bias[c];
        means[c] = 0.9f * means[c] + 0.1f * mean;
        variances[c] = 0.9f * variances[c] + 0.1f * squares / (rows - 1);
    }
}
"""


class ModelNew(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.norm = nn.BatchNorm1d(columns)

    def forward(self, x):
        if not self.training:
            return self.norm(x)
        x, norm = x.contiguous(), self.norm
        y = torch.empty_like(x)
        launch(SOURCE, "batch_norm", x, norm.weight, norm.bias, norm.running_mean, norm.running_var, y, *x.shape)
        norm.num_batches_tracked += 1
        return y
