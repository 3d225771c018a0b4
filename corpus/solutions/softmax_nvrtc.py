"""A block to a row, with trees in shared memory."""

import torch
from _native import cuda

SOURCE = """
__device__ float combine(float a, float b, bool is_sum) { return is_sum ? a + b : fmaxf(a, b); }

__device__ float reduce(float value, volatile float* shared, bool is_sum) {
    int lane = threadIdx.x;
    shared[lane] = value;
    __syncthreads();  // every warp has stored
    if (lane < 32) {
        for (int other = lane + 32; other < blockDim.x; other += 32) value = combine(value, shared[other], is_sum);
        shared[lane] = value;
        for (int half = 16; half; half /= 2) {
            __syncwarp();
            if (lane < half) shared[lane] = combine(shared[lane], shared[lane + half], is_sum);
        }
    }
    __syncthreads();
    return shared[0];
}

KERNEL softmax(const float* x, float* y, int columns) {
    __shared__ float tops[256], totals[256];
    long long start = (long long)blockIdx.x * columns;
    float top = -INFINITY, total = 0;
    for (int i = threadIdx.x; i < columns; i += blockDim.x) top = fmaxf(top, x[start + i]);
    top = reduce(top, tops, false);
    for (int i = threadIdx.x; i < columns; i += blockDim.x) total += expf(x[start + i] - top);
    total = reduce(total, totals, true);
    for (int i = threadIdx.x; i < columns; i += blockDim.x) y[start + i] = expf(x[start + i] - top) / total;
}
"""


def run(x):
    x = x.contiguous()
    y, (rows, columns) = torch.empty_like(x), x.shape
    stream = torch.cuda.current_stream()
    cuda(SOURCE, "softmax")(grid=(rows, 1, 1), block=(256, 1, 1), args=[x, y, columns], stream=stream)
    return y
