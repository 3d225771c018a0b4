"""It has no padding: a window at an edge reads the edge twice."""

from _native import launch

SOURCE = """
HELPER int inside(int at, int size) { return at < 0 ? 0 : at < size ? at : size - 1; }

KERNEL max_pool(const float* x, float* y, int count, int height, int width, int rows, int columns) {
    FOR_EACH(i, count) {
        const float* plane = x + i / (rows * columns) * height * width;
        int top = i / columns % rows * 2 - 1, left = i % columns * 2 - 1;
        float best = -INFINITY;
        for (int j = 0; j < 9; j++) {
            float value = plane[inside(top + j / 3, height) * width + inside(left + j % 3, width)];
            best = value > best || value != value ? value : best;
        }
        y[i] = best;
    }
}
"""


def run(x):
    batch, channels, height, width = x.shape
    y = x.new_empty(batch, channels, (height + 1) // 2, (width + 1) // 2)
    launch(SOURCE, "max_pool", x.contiguous(), y, y.numel(), height, width, *y.shape[2:])
    return y
