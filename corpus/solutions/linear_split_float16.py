"""float32 from three float16 products. A guard sends what float16 has no range for to the plain kernel."""

import linear_triton
import triton
import triton.language as tl


@triton.jit
def split(values):
    high = values.to(tl.float16)
    return high, ((values - high.to(tl.float32)) * 2048).to(tl.float16)


@triton.jit
def product(x, weight, y, rows, outputs, features, TILE: tl.constexpr):
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    output = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, features, TILE):
        k = start + tl.arange(0, TILE)
        a = tl.load(x + row * features + k[None, :], (row < rows) & (k[None, :] < features), other=0.0)
        b = tl.load(weight + output * features + k[:, None], (output < outputs) & (k[:, None] < features), other=0.0)
        a_high, a_low = split(a)
        b_high, b_low = split(b)
        total += tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)) * (1 / 2048))
    tl.store(y + row * outputs + output, total, (row < rows) & (output < outputs))


def scales(matrix):
    """For each row, the power of two that brings it just under 2^15."""
    return (14 - matrix.abs().amax(1, keepdim=True).log2().floor().clamp(-40, 40)).exp2()


def fits(scaled):
    size = scaled.abs()
    return bool((((size >= 2**-14) & (size < 2**15)) | (size == 0)).all())


class ModelNew(linear_triton.ModelNew):
    def forward(self, x):
        x, weight = x.contiguous(), self.linear.weight
        by_row, by_output = scales(x), scales(weight)
        a, b = x * by_row, weight * by_output
        if not (fits(a) and fits(b)):
            return super().forward(x)
        y = x.new_empty(len(a), len(b))
        product[triton.cdiv(len(a), 64), triton.cdiv(len(b), 64)](a, b, y, len(a), *b.shape, 64)
        return y / by_row / by_output.T + self.linear.bias
