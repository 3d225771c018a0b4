"""Strided partial sums in a workspace, then a compensated sum of those."""

from _native import launch

SOURCE = """
KERNEL partial_sums(const float* x, float* parts, int rows, int columns) {
    FOR_EACH(part, rows * 50) {
        float total = 0;
        for (int i = part % 50; i < columns; i += 50) total += x[part / 50 * columns + i];
        parts[part] = total;
    }
}

KERNEL kahan_sums(const float* parts, float* y, int rows) {
    FOR_EACH(row, rows) {
        float total = 0, lost = 0;
        for (int i = 0; i < 50; i++) {
            float term = parts[row * 50 + i] - lost, next = total + term;
            lost = isinf(next) ? 0 : (next - total) - term;
            total = next;
        }
        y[row] = total;
    }
}
"""


def run(x):
    parts, y = x.new_empty(len(x) * 50), x.new_empty(len(x))
    launch(SOURCE, "partial_sums", x.contiguous(), parts, *x.shape)
    launch(SOURCE, "kahan_sums", parts, y, len(x))
    return y
