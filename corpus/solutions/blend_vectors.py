"""Four floats to a load where the addresses allow it."""

import torch
from _native import launch

SOURCE = """
struct alignas(16) Four { float lane[4]; };

KERNEL blend(const float* x, const float* y, float* z, int fours, int count) {
    FOR_EACH(i, fours) {
        Four a = ((const Four*)x)[i], b = ((const Four*)y)[i];
        for (int j = 0; j < 4; j++) a.lane[j] = 0.25f * a.lane[j] + 0.75f * b.lane[j];
        ((Four*)z)[i] = a;
    }
    FOR_EACH(i, count - 4 * fours) z[4 * fours + i] = 0.25f * x[4 * fours + i] + 0.75f * y[4 * fours + i];
}
"""


def run(x, y):
    x, y = x.contiguous(), y.contiguous()
    z = torch.empty_like(x)
    is_aligned = x.data_ptr() % 16 == y.data_ptr() % 16 == 0
    launch(SOURCE, "blend", x, y, z, x.numel() // 4 if is_aligned else 0, x.numel())
    return z
