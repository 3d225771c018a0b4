"""A server in small: it loads a bundle, calls it, forks two workers that call it too, and prints what it saw."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn

import burnish


def make():
    return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 256), nn.Softmax(-1)).eval()


def example():
    return torch.randn(256, 64)


def thread_count():
    return len(list(Path("/proc/self/task").iterdir()))


def main(path):
    torch.set_num_threads(1)
    model, x = make(), example()
    expected = model(x)
    torch.set_num_threads(4)
    fast = burnish.load(path, model)
    fast.warmup()
    results, statuses = [fast(x)], []
    for _ in range(2):
        if not (child := os.fork()):
            signal.alarm(60)
            result = fast(x)
            count = thread_count()
            torch.set_num_threads(1)
            os._exit(count if torch.allclose(result, expected, atol=1e-6) else 0)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    results.append(fast(x))
    seen = {
        "is right": all(torch.allclose(each, expected, atol=1e-6) for each in results) and not fast.fallbacks,
        "threads of workers": statuses,
        "threads asked for": torch.get_num_threads(),
        "imported": [name for name in ("compiler", "search", "pipeline", "judge") if f"burnish.{name}" in sys.modules],
        "notes": fast.report.notes,
    }
    print(json.dumps(seen))


if __name__ == "__main__":
    with torch.no_grad():
        main(sys.argv[1])
