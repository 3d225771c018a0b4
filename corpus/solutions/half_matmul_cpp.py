"""float16 in memory, summed in float32."""

from _native import launch

SOURCE = """
KERNEL product(const _Float16* a, const _Float16* b, _Float16* c, int rows, int columns, int depth) {
    FOR_EACH(i, rows * columns) {
        float total = 0;
        for (int k = 0; k < depth; k++) total += (float)a[i / columns * depth + k] * b[k * columns + i % columns];
        c[i] = total;
    }
}
"""


def run(a, b):
    c = a.new_empty(len(a), b.shape[1])
    launch(SOURCE, "product", a.contiguous(), b.contiguous(), c, *c.shape, len(b))
    return c
