"""BERT, tuned once for ranges of batch and length, against best PyTorch on random shapes.

    python benchmarks/varying_shapes.py [--device cuda] [--max-autotune] [--out results.json]
    python benchmarks/varying_shapes.py --layers 6 --width 384 --batch 1 16 --length 8 256

Weights are random, and rows are padded to random lengths. On a GPU the model is in bfloat16. The baselines run bare,
with the same dimensions marked as dynamic, and are warm at each shape before it is timed. Best PyTorch is the fastest
of them at that shape. Burnish's first call at each shape is timed too: nothing may be built for it. While it is tuned
it races eager alone.
"""

from __future__ import annotations

import argparse
import json
import random
import shlex
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import BertConfig, BertModel

from burnish import pipeline
from burnish.capture import compiled
from burnish.core.device import Device
from burnish.core.home import home
from burnish.core.plan import Spec
from burnish.judge import hold, interleave
from burnish.judge.timing import WallClock
from burnish.pipeline.entrants import autotuning
from burnish.runtime.recipe import Baseline


def batch_of(rows: int, length: int, device: str) -> dict[str, torch.Tensor]:
    lengths = torch.randint(1, length + 1, (rows, 1)).index_fill(0, torch.tensor(0), length)
    mask = (torch.arange(length) < lengths).long()
    return {
        "input_ids": (torch.randint(1000, 30000, (rows, length)) * mask).to(device),
        "attention_mask": mask.to(device),
    }


def rivals(model: BertModel, example: dict[str, torch.Tensor], flags: argparse.Namespace) -> dict[str, Any]:
    """Each meets the example first, which is of middling size, and compiles again for a batch of one."""
    modes = ["default", *["reduce-overhead"] * (flags.device != "cpu"), *["max-autotune"] * flags.max_autotune]
    specs = [Spec(("batch", "length"), ("length", 1), torch.int64, flags.device)] * 2
    found: dict[str, Any] = {"eager": model}
    for way in (Baseline(mode, freezing) for freezing in (False, True)[: 2 - flags.live] for mode in modes):
        run = compiled(model, way.mode, way.freezing, bare=True, specs=specs)
        found[way.name] = lambda run=run, name=way.name, **batch: run((), batch, partial(sys.exit, f"{name} gave up"))
        with autotuning(Device.of(flags.device)):
            found[way.name](**example)
    return found


def built_files() -> int:
    return sum(1 for _ in home().rglob("*"))


def race(fast: Any, others: dict[str, Any], batch: dict[str, torch.Tensor], device: Device) -> dict[str, Any]:
    files = built_files()
    first = WallClock(device)(partial(fast, **batch), 1)
    row: dict[str, Any] = {"first_call_seconds": first, "files_built": built_files() - files}
    got, wanted = (side(**batch).last_hidden_state.float() for side in (fast, others["eager"]))
    row["error_against_eager"] = ((got - wanted).norm() / wanted.norm()).item()
    with autotuning(device):  # a shape may break a baseline's guards
        for side in others.values():
            side(**batch)
    sides = {name: partial(side, **batch) for name, side in (others | {"burnish": fast}).items()}
    seconds = {name: timing.seconds for name, timing in interleave(sides, device, 0.5).items()}
    best = min(others, key=seconds.get)
    return row | {"seconds": seconds, "best_pytorch": best, "speedup": seconds[best] / seconds["burnish"]}


@torch.no_grad()
def measure(flags: argparse.Namespace) -> dict[str, Any]:
    torch.manual_seed(0)
    sizes = {"hidden_size": flags.width, "intermediate_size": 4 * flags.width, "num_attention_heads": 12}
    model = BertModel(BertConfig(num_hidden_layers=flags.layers, **sizes)).eval()
    model.to(flags.device, torch.float32 if flags.device == "cpu" else torch.bfloat16)
    dynamic = "batch={}..{}, length={}..{}".format(*flags.batch, *flags.length)
    start = time.perf_counter()
    example = batch_of(flags.batch[0], min(flags.length[1], 4 * flags.length[0]), flags.device)
    terms = {"frozen": not flags.live, "force": flags.force, "on_miss": "raise", "against": "eager"}
    fast = pipeline.run(model, (), example, pipeline.Options(flags.budget, dynamic=dynamic, **terms))
    tuning_seconds = time.perf_counter() - start
    middle = batch_of(sum(flags.batch) // 4 + 1, sum(flags.length) // 4 + 1, flags.device)
    others = rivals(model, middle, flags)

    draw, device, rows = random.Random(flags.seed), Device.of(flags.device), []
    for _ in range(flags.shapes):
        shape = draw.randint(*flags.batch), draw.randint(*flags.length)
        with hold(device):
            row = {"shape": shape} | race(fast, others, batch_of(*shape, flags.device), device)
        later = row["first_call_seconds"] / row["seconds"]["burnish"]
        print(f"{shape}: {row['speedup']:.2f}x {row['best_pytorch']}, first call {later:.1f}x a later one")
        rows.append(row)
    speedups, regions = [row["speedup"] for row in rows], fast.report.regions
    return {
        "device": device.name,
        "dynamic": dynamic,
        "winner": fast.report.winner,
        "notes": fast.report.notes,
        "left_to_pytorch": [(each.ops, each.sizes, each.reason, *each.rejections) for each in regions if each.reason],
        "tuning_seconds": tuning_seconds,
        "speedup": statistics.geometric_mean(speedups),
        "least_speedup": min(speedups),
        "files_built_by_calls": sum(row["files_built"] for row in rows),
        "rows": rows,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--batch", type=int, nargs=2, default=(1, 64))
    parser.add_argument("--length", type=int, nargs=2, default=(8, 512))
    parser.add_argument("--shapes", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--budget", default="60")
    parser.add_argument("--live", action="store_true")
    parser.add_argument("--force", action="store_true", help="as in `optimize`")
    parser.add_argument("--max-autotune", action="store_true")
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()
    result = measure(flags)
    print({key: value for key, value in result.items() if key != "rows"})
    if flags.out:
        words = sys.argv[1 : sys.argv.index("--out")]
        setting = {
            "command": shlex.join(["python", "benchmarks/varying_shapes.py", *words]),
            "versions": pipeline.versions(),
        }
        flags.out.write_text(json.dumps(setting | result, indent=1) + "\n")


if __name__ == "__main__":
    main()
