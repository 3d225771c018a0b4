"""What ten times the layers costs in capture and planning, and how many problems the search is given.

    python benchmarks/depth.py [--layers 4] [--live] [--dynamic] [--out results.json]

The model is a narrow BERT, on a CPU. Each region takes its first candidate, and nothing is judged. Kernels are built
and PyTorch's caches filled by a run that does not count. Times are of the processor, so other work hardly moves them.
"""

from __future__ import annotations

import argparse
import gc
import json
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import BertConfig, BertModel

from burnish.compiler import Compiler
from burnish.pipeline import Options, line, versions
from burnish.pipeline.capturing import capture
from burnish.pipeline.covering import capture_ranges
from burnish.pipeline.example import Example
from burnish.pipeline.ranges import Ranges
from burnish.pipeline.tuning import Cut, Tuning, tasks_of
from burnish.runtime.optimized import Guarded


def measure(layers: int, flags: argparse.Namespace) -> dict[str, Any]:
    seconds: dict[str, float] = {}

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        gc.collect()  # or a collection that other stages made due, and that outlasts a short one, may fall in this
        start = time.process_time()
        yield
        seconds[name] = time.process_time() - start

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "vocab_size": 100}
    model, ids = BertModel(BertConfig(num_hidden_layers=layers, **sizes)).eval(), torch.randint(100, (2, 16))
    example, options = Example(model, (ids,), {"attention_mask": torch.ones_like(ids)}), Options(frozen=not flags.live)
    device, frozen = example.device, options.frozen
    ranges = Ranges.of("batch=2..4, length=8..32", example) if flags.dynamic else None
    with example.borrowed():
        with stage("capture"):
            captured = capture_ranges(example, frozen, ranges) if ranges else capture(example, frozen)
        with stage("regions"):
            cuts = tuple(Cut.of(site, device, frozen) for site in captured.sites.values())
        with stage("tasks"):
            tasks = tasks_of(cuts, device, frozen)
        offers = {task.problem.reference.key: Compiler().propose(task.problem) for task in tasks}
        tuning = Tuning(cuts, {key: found[0] for key, found in offers.items() if found}, {})
        with stage("assembly"):
            recipe, engine = line.assembled(example, captured, line.eager_recipe(example, options, ranges), tuning)
            example.call(Guarded(model, recipe, engine, "raise"))
    return {"layers": layers, "problems": len(tasks), "seconds": seconds | {"all": sum(seconds.values())}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--live", action="store_true")
    parser.add_argument("--dynamic", action="store_true")
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()
    torch.set_num_threads(1)
    _, few, many = (measure(layers, flags) for layers in (2, flags.layers, 10 * flags.layers))
    print(
        f"{'layers':<10}{few['layers']:>8}{many['layers']:>8}\n{'problems':<10}{few['problems']:>8}{many['problems']:>8}"
    )
    for name, taken in few["seconds"].items():
        print(f"{name:<10}{taken:8.2f}{many['seconds'][name]:8.2f}{many['seconds'][name] / taken:7.1f}x")
    if flags.out:
        command = shlex.join(["python", "benchmarks/depth.py", *sys.argv[1 : sys.argv.index("--out")]])
        flags.out.write_text(
            json.dumps({"command": command, "versions": versions(), "rows": [few, many]}, indent=1) + "\n"
        )


if __name__ == "__main__":
    main()
