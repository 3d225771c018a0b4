"""One pass by Welford's rule, and a tuple for a result."""

from _native import launch

SOURCE = """
KERNEL var_mean(const float* x, float* variances, float* means, int rows, int columns) {
    FOR_EACH(row, rows) {
        float mean = 0, squares = 0;
        for (int i = 0; i < columns; i++) {
            float value = x[row * columns + i], step = value - mean;
            mean += step / (i + 1);
            squares += step * (value - mean);
        }
        variances[row] = squares / (columns - 1);
        means[row] = mean;
    }
}
"""


def run(x):
    variances, means = x.new_empty(len(x)), x.new_empty(len(x))
    launch(SOURCE, "var_mean", x.contiguous(), variances, means, *x.shape)
    return variances, means
