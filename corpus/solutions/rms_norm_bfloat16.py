"""bfloat16 by hand, since Triton's interpreter has none. It keeps the rounding that the model asks for."""

import torch
from _native import launch
from torch import nn

SOURCE = """
typedef unsigned short Bits;
union Word { float value; unsigned bits; };

HELPER float widen(Bits bits) { Word word; word.bits = (unsigned)bits << 16; return word.value; }
HELPER Bits narrow(float value) {
    Word word = {value};
    return value != value ? 0x7fc0 : (word.bits + 0x7fff + (word.bits >> 16 & 1)) >> 16;
}

KERNEL rms_norm(const Bits* x, const Bits* weight, Bits* y, int rows, int columns) {
    FOR_EACH(row, rows) {
        const Bits* in = x + row * columns;
        float squares = 0;
        for (int i = 0; i < columns; i++) squares += widen(in[i]) * widen(in[i]);
        float scale = 1 / sqrtf(squares / columns + 1e-6f);
        for (int i = 0; i < columns; i++)
            y[row * columns + i] = narrow(widen(weight[i]) * widen(narrow(widen(in[i]) * scale)));
    }
}
"""


class ModelNew(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(columns, dtype=torch.bfloat16))

    def forward(self, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        launch(SOURCE, "rms_norm", x, self.weight, y, *x.shape)
        return y
