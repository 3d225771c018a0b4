"""On a stream of its own, which waits for the caller's and is waited for."""

import iterated_copy
import torch
from _native import launch

SOURCE = "KERNEL step(const float* x, float* y, int count) { FOR_EACH(i, count) y[i] = tanhf(x[i]); }"


class ModelNew(iterated_copy.ModelNew):
    def __init__(self, steps):
        super().__init__(steps)
        self.side = torch.cuda.Stream()

    def forward(self, x):
        x = x.contiguous()
        y, caller = torch.empty_like(x), torch.cuda.current_stream()
        self.side.wait_stream(caller)
        with torch.cuda.stream(self.side):
            for step in range(self.steps):
                launch(SOURCE, "step", y if step else x, y, x.numel())
        caller.wait_stream(self.side)
        return y
