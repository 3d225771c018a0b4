"""The variance from two sums, which float64 has the digits for."""

import torch
from _native import launch
from torch import nn

SOURCE = """
KERNEL layer_norm(const float* x, const float* weight, const float* bias, float* y, int rows, int columns) {
    FOR_EACH(row, rows) {
        const float* in = x + row * columns;
        double sum = 0, squares = 0;
        for (int i = 0; i < columns; i++) sum += in[i], squares += (double)in[i] * in[i];
        double mean = sum / columns, scale = 1 / sqrt(squares / columns - mean * mean + 1e-5);
        for (int i = 0; i < columns; i++) y[row * columns + i] = (in[i] - mean) * scale * weight[i] + bias[i];
    }
}
"""


class ModelNew(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.norm = nn.LayerNorm(columns)

    def forward(self, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        launch(SOURCE, "layer_norm", x, self.norm.weight, self.norm.bias, y, *x.shape)
        return y
