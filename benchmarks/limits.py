"""How far real models lie below the limit on operators, and how soon an input past each limit is refused."""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path

import torch
import transformers
from _results import Results
from torch.utils._python_dispatch import TorchDispatchMode

import burnish
from burnish.core.bounds import TooLarge
from burnish.core.device import Device


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **(kwargs or {}))


def operators(model, *args, **kwargs) -> dict:
    with torch.no_grad(), Counting() as counting:
        model(*args, **kwargs)
    return {"operators": counting.count}


def llama() -> dict:
    """As deep as Llama 3.1 405B. The width makes no difference to the count."""
    widths = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=126, num_key_value_heads=2, **widths)
    return operators(transformers.LlamaForCausalLM(config).eval(), torch.zeros(1, 8, dtype=torch.long), use_cache=False)


def looping(cell, steps):
    state = None
    for step in steps:
        state = cell(step, state)
    return state


def endless(x):
    while True:
        x = x.sin()


def refusal(function, *args) -> dict:
    start = time.perf_counter()
    try:
        function(*args)
    except TooLarge:
        return {"seconds": round(time.perf_counter() - start, 3)}
    raise AssertionError("It was not refused.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path)
    results = Results(parser.parse_args().out, "limits", Device.of("cpu"), {}, ["transformers"])
    results.add("Llama of 126 layers", llama())
    results.add("LSTMCell for 1000 steps", operators(looping, torch.nn.LSTMCell(4, 4), torch.zeros(1000, 1, 4)))
    results.add("a model that never ends", refusal(burnish.optimize, endless, (torch.ones(2),)))
    with tempfile.TemporaryDirectory() as folder:
        (huge := Path(folder, "manifest.json")).touch()
        os.truncate(huge, 1 << 40)
        results.add("a solution of 1 TiB", refusal(burnish.check, torch.sin, huge, (torch.ones(2),)))
        results.add("a manifest of 1 TiB", refusal(burnish.load, folder, torch.sin))
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
