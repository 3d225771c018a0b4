"""In a Python thread, on the caller's stream, and joined."""

import threading

import iterated_copy
import torch


class ModelNew(iterated_copy.ModelNew):
    def forward(self, x):
        y, backend = torch.empty_like(x), torch.get_device_module(x.device)
        thread = threading.Thread(target=self.work, args=(x, y, backend.stream(backend.current_stream())))
        thread.start()
        thread.join()
        return y

    def work(self, x, y, stream):
        with stream:
            y.copy_(super().forward(x))
