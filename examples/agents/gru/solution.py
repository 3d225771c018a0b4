"""Model-written. A whole GRU layer in one launch: a block takes one sequence, and keeps the weights in registers.

The input's share of the gates does not depend on the state, so one matmul makes it for all frames beforehand.
"""

import torch
import triton
import triton.language as tl

import burnish

UNITS = 2  # hidden units that a thread has a share of: the more, the less of the state it reads
ROWS = 64
COLUMNS = 128
WARPS = 4
TUNABLE = {"UNITS": [1, 2, 4], "ROWS": [32, 64, 128], "COLUMNS": [64, 128], "WARPS": [4, 8]}


@triton.jit
def project(x, weight, bias, gates, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    """Three TF32 products are as exact as one in float32."""
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    columns, depth = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, 16)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, DEPTH, 16):
        left = tl.load(x + rows * DEPTH + start + depth[None, :])
        right = tl.load(weight + columns * DEPTH + start + depth[:, None])
        total = tl.dot(left, right, total, input_precision="tf32x3")
    tl.store(gates + rows * tl.num_programs(0) * COLUMNS + columns, total + tl.load(bias + columns))


SOURCE = r"""
__device__ float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }

template <int HIDDEN, int UNITS>
__global__ void __launch_bounds__(2 * HIDDEN, 1)
recur(const float4* __restrict__ gates, const float4* __restrict__ weight, const float* __restrict__ bias,
      const float* __restrict__ initial, float* __restrict__ states, int frames, int batch) {
  constexpr int SPLIT = 2 * UNITS, QUADS = HIDDEN / 4 / SPLIT, LOADERS = 3 * HIDDEN / 4, AHEAD = 4;
  __shared__ float4 shared[2][HIDDEN / 4];  // one is read while the other is written, so a frame needs one barrier
  __shared__ float4 ring[2 * AHEAD][LOADERS];
  const int unit = threadIdx.x / 2, part = threadIdx.x % SPLIT;
  const bool leads = threadIdx.x % 2 == 0;
  gates += int64_t(blockIdx.x) * frames * LOADERS + threadIdx.x;
  const auto fetch = [&](unsigned frame) {
    if (threadIdx.x < LOADERS && frame < frames) {
      const unsigned slot = __cvta_generic_to_shared(&ring[frame % (2 * AHEAD)][threadIdx.x]);
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(slot), "l"(gates + frame * LOADERS) : "memory");
    }
    asm volatile("cp.async.commit_group;");
  };
  for (int frame = 0; frame < AHEAD; ++frame) fetch(frame);

  // Slot u is for unit ^ u. So when threads swap halves of their slots, each is left with its own unit in slot 0.
  float4 w[3][UNITS][QUADS];
  float b[3], state = initial[blockIdx.x * HIDDEN + unit];
#pragma unroll
  for (int g = 0; g < 3; ++g) {
#pragma unroll
    for (int at = 0; at < UNITS * QUADS; ++at) {
      const int u = at / QUADS, q = at % QUADS;
      w[g][u][q] = weight[(g * HIDDEN + (unit ^ u)) * (HIDDEN / 4) + q * SPLIT + part];
    }
    b[g] = leads ? bias[g * HIDDEN + unit] : 0.f;
  }
  if (leads) reinterpret_cast<float*>(shared[0])[unit] = state;

  for (unsigned frame = 0; frame < frames; ++frame) {
    asm volatile("cp.async.wait_group %0;" ::"n"(AHEAD - 1) : "memory");
    __syncthreads();
    float sum[3][UNITS] = {{b[0]}, {b[1]}, {b[2]}};
#pragma unroll
    for (int q = 0; q < QUADS; ++q) {
      const float4 h = shared[frame & 1][q * SPLIT + part];
#pragma unroll
      for (int at = 0; at < 3 * UNITS; ++at) {
        const float4 v = w[at / UNITS][at % UNITS][q];
        float& total = sum[at / UNITS][at % UNITS];
        total = fmaf(v.w, h.w, fmaf(v.z, h.z, fmaf(v.y, h.y, fmaf(v.x, h.x, total))));
      }
    }
    float input[3];
#pragma unroll
    for (int g = 0; g < 3; ++g) {
      input[g] = reinterpret_cast<float*>(ring[frame % (2 * AHEAD)])[g * HIDDEN + unit];
#pragma unroll
      for (int half = UNITS / 2; half; half /= 2)
#pragma unroll
        for (int u = 0; u < half; ++u) sum[g][u] += __shfl_xor_sync(~0u, sum[g][u + half], 2 * half);
      sum[g][0] += __shfl_xor_sync(~0u, sum[g][0], 1);
    }
    fetch(frame + AHEAD);
    const float reset = sigmoid(input[0] + sum[0][0]), keep = sigmoid(input[1] + sum[1][0]);
    const float fresh = tanhf(input[2] + reset * sum[2][0]);
    state = (1.f - keep) * fresh + keep * state;
    if (leads) {
      reinterpret_cast<float*>(shared[~frame & 1])[unit] = state;
      states[(int64_t(frame) * batch + blockIdx.x) * HIDDEN + unit] = state;
    }
  }
}
"""
HIDDEN = 128
recur = burnish.cuda_kernel(SOURCE, f"recur<{HIDDEN}, {UNITS}>")


class ModelNew(torch.nn.Module):
    def __init__(self, w1, w2, w3, w4):
        super().__init__()
        self.w1, self.w2, self.w3, self.w4 = (torch.nn.Parameter(w, requires_grad=False) for w in (w1, w2, w3, w4))

    def forward(self, x, initial):
        batch, frames, features = x.shape
        assert batch * frames % ROWS == 0 and features % 16 == 0
        gates, states = x.new_empty(batch, frames, 3 * HIDDEN), x.new_empty(frames, batch, HIDDEN)
        grid = 3 * HIDDEN // COLUMNS, batch * frames // ROWS
        project[grid](x, self.w1, self.w3, gates, ROWS, COLUMNS, features, num_warps=WARPS)
        recur[batch, 2 * HIDDEN](gates, self.w2, self.w4, initial, states, frames, batch)
        return states.transpose(0, 1)
