"""It counts the cells of each window as it visits them."""

from _native import launch

SOURCE = """
KERNEL average_pool(const float* x, float* y, int count, int height, int width, int rows, int columns) {
    FOR_EACH(i, count) {
        const float* plane = x + i / (rows * columns) * height * width;
        float total = 0, cells = 0;
        for (int j = 0; j < 9; j++) {
            int row = i / columns % rows * 2 - 1 + j % 3, column = i % columns * 2 - 1 + j / 3;
            if (row < 0 || row >= height || column < 0 || column >= width) continue;
            total += plane[row * width + column], cells++;
        }
        y[i] = total * (1 / cells);
    }
}
"""


def run(x):
    batch, channels, height, width = x.shape
    y = x.new_empty(batch, channels, (height + 1) // 2, (width + 1) // 2)
    launch(SOURCE, "average_pool", x.contiguous(), y, y.numel(), height, width, *y.shape[2:])
    return y
