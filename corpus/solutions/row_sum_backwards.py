"""One accumulator to a row, from the last term to the first."""

from _native import launch

SOURCE = """
KERNEL row_sum(const float* x, float* y, int rows, int columns) {
    FOR_EACH(part, 4) {
        float total = 0;
        for (int row = part; row < rows; row += 4) {
            for (int i = columns - 1; i >= 0; i--) total += x[row * columns + i];
            y[row] = total;
            total = 0;  // for the next row
        }
    }
}
"""


def run(x):
    y = x.new_empty(len(x))
    launch(SOURCE, "row_sum", x.contiguous(), y, *x.shape)
    return y
