"""Each program takes one slice of the sum and adds it atomically, so the order differs from call to call."""

import linear_triton
import triton
import triton.language as tl


@triton.jit
def product(x, weight, y, rows, outputs, features, TILE: tl.constexpr, STEP: tl.constexpr):
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    output = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    k = tl.program_id(2) * STEP + tl.arange(0, STEP)
    a = tl.load(x + row * features + k[None, :], (row < rows) & (k[None, :] < features), other=0.0)
    b = tl.load(weight + output * features + k[:, None], (output < outputs) & (k[:, None] < features), other=0.0)
    part = tl.dot(a, b, input_precision="ieee")
    tl.atomic_add(y + row * outputs + output, part, (row < rows) & (output < outputs))


class ModelNew(linear_triton.ModelNew):
    def forward(self, x):
        outputs, features = self.linear.weight.shape
        y = x.new_zeros(len(x), outputs)
        grid = triton.cdiv(len(x), 64), triton.cdiv(outputs, 64), triton.cdiv(features, 32)
        product[grid](x.contiguous(), self.linear.weight, y, len(x), outputs, features, 64, 32)
        return y + self.linear.bias
