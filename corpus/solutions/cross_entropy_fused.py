"""No probabilities are stored, and the result is a single number."""

from _native import launch

SOURCE = """
KERNEL row_losses(const float* logits, const long long* labels, float* losses, int rows, int columns) {
    FOR_EACH(row, rows) {
        const float* in = logits + row * columns;
        float top = -INFINITY, total = 0;
        for (int i = 0; i < columns; i++) top = fmaxf(top, in[i]);
        for (int i = 0; i < columns; i++) total += expf(in[i] - top);
        losses[row] = labels[row] == -100 ? 0 : logf(total) + (top - in[labels[row]]);
    }
}
"""


def run(logits, labels):
    losses = logits.new_empty(len(logits))
    launch(SOURCE, "row_losses", logits.contiguous(), labels.contiguous(), losses, *logits.shape)
    return losses.sum() / (labels != -100).sum()
