"""Tokens a second at 8 and at 4 bits, beside llama.cpp with the same threads. It needs the package `gguf`.

    python benchmarks/quantised_cpu.py --llama NAME=FOLDER [NAME=FOLDER ...] [--out FILE]

Each folder holds the programs of one build of llama.cpp. The sides take turns, and each has the median of its rounds.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import _llama_cpp
import torch
from _decoding import timed
from _results import Results
from transformers import AutoModelForCausalLM

import burnish
from burnish.core.device import Device

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = {"int8/32": "Q8_0", "int4/32": "Q4_0"}  # each has a 16-bit scale for 32 weights
CONTEXT, TOKENS = 32, 128


def measure(lm, format: str, builds: dict[str, Path], folder: Path, flags: argparse.Namespace) -> dict:
    start = time.perf_counter()
    options = {"max_batch": 1, "budget": flags.budget, "against": "eager", "on_miss": "raise"}
    fast = burnish.optimize_decode(lm, 1024, weights=format, **options)
    facts = {"tuning_seconds": time.perf_counter() - start, "notes": [*fast.report.notes, *fast.prefill_report.notes]}
    file = _llama_cpp.converted(lm, PAIRS[format], next(iter(builds.values())), folder)
    prompt, threads = torch.randint(lm.config.vocab_size, (1, CONTEXT)), torch.get_num_threads()
    rounds = [
        timed({"burnish": fast.generate}, prompt, TOKENS, 1)
        | {name: _llama_cpp.timed(file, programs, threads, CONTEXT, TOKENS) for name, programs in builds.items()}
        for _ in range(flags.rounds)
    ]
    rates = {name: 1 / statistics.median(each[name]["token_seconds"] for each in rounds) for name in rounds[0]}
    return {"tokens_a_second": rates, "bytes": fast.report.quantisation.bytes, "rounds": rounds, **facts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama", nargs="+", required=True, metavar="NAME=FOLDER")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--budget", default="60")
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()
    builds = {name: Path(folder) for name, _, folder in (each.partition("=") for each in flags.llama)}
    settings = {"model": MODEL, "budget": flags.budget, "threads": torch.get_num_threads()}
    results = Results(flags.out, "low-bit", Device.of("cpu"), settings, ["transformers"])
    lm = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        for format in PAIRS:
            if format not in results:
                results.add(format, measure(lm, format, builds, Path(folder), flags))
            print(format, {name: round(rate, 1) for name, rate in results[format]["tokens_a_second"].items()})


if __name__ == "__main__":
    main()
