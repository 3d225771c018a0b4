"""In float64 inside, so nearer to the truth than the reference."""

import torch
from _native import launch

SOURCE = """
KERNEL softmax(const float* x, float* y, int rows, int columns) {
    FOR_EACH(row, rows) {
        const float* in = x + row * columns;
        double top = -INFINITY, total = 0;
        for (int i = 0; i < columns; i++) top = fmax(top, (double)in[i]);
        for (int i = 0; i < columns; i++) total += exp(in[i] - top);
        for (int i = 0; i < columns; i++) y[row * columns + i] = exp(in[i] - top) / total;
    }
}
"""


def run(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    launch(SOURCE, "softmax", x, y, *x.shape)
    return y
