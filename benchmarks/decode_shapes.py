"""The time for a token through `generate`, for two published shapes with random weights in bfloat16.

    python benchmarks/decode_shapes.py SHAPE [--case 1x2048 ...] [--mode reduce-overhead ...] [--bundles FOLDER]
                                             [--out FILE]

A case is a batch and a context. A decoder is tuned for each length of cache that the cases need. It races eager alone
there, and PyTorch's compiled modes here, through transformers' own static cache. With --bundles the decoders are kept
in that folder, and a later run loads them.
"""

import argparse
import time
from itertools import groupby
from pathlib import Path

import torch
from _decoding import rivals, shown, timed
from _results import Results
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen2Config

import burnish
from burnish.core.device import Device
from burnish.decode.floor import read_bandwidth, token_bytes

SHAPES = {
    "llama-3.2-1b": lambda: LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        tie_word_embeddings=True,
    ),
    "qwen2.5-7b": lambda: Qwen2Config(
        vocab_size=152064,
        hidden_size=3584,
        intermediate_size=18944,
        num_hidden_layers=28,
        num_attention_heads=28,
        num_key_value_heads=4,
        max_position_embeddings=131072,
    ),
}
CASES = ["1x2048", "1x128", "4x2048", "16x2048", "1x16384"]
USUAL_CACHE = 4096


def suite_of(flags: argparse.Namespace) -> str:
    return "-".join(filter(None, ["decode", flags.shape, flags.weights, flags.kv_cache])).replace("/", "-")


def tuned(lm, max_length: int, max_batch: int, flags: argparse.Namespace) -> tuple:
    start, bundle = time.perf_counter(), flags.bundles and flags.bundles / f"{suite_of(flags)}-{max_length}"
    if is_kept := bool(bundle and bundle.exists()):
        fast = burnish.load(bundle, lm)
    else:
        options = {name: getattr(flags, name) for name in ("budget", "weights", "kv_cache")}
        fast = burnish.optimize_decode(lm, max_length, max_batch=max_batch, **options, against="eager", on_miss="raise")
        if bundle:
            fast.save(bundle)
    regions = [region for report in (fast.report, fast.prefill_report) for region in report.regions]
    return fast, {
        "max_length": max_length,
        "tuning_seconds": None if is_kept else time.perf_counter() - start,
        "notes": [*fast.report.notes, *fast.prefill_report.notes],
        "rejections": [reason for region in regions for reason in region.rejections],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--case", nargs="+", default=CASES, metavar="BATCHxCONTEXT")
    parser.add_argument("--mode", nargs="*", default=["reduce-overhead", "max-autotune"])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--budget", default="60")
    parser.add_argument("--weights", help="a low-bit format for Burnish's side")
    parser.add_argument("--kv-cache")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--bundles", type=Path)
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()
    device = Device.of(flags.device)
    settings = {name: getattr(flags, name) for name in ("mode", "tokens", "rounds", "budget", "weights", "kv_cache")}
    results = Results(flags.out, suite_of(flags), device, settings, ["transformers"])
    torch.manual_seed(0)
    with torch.device(flags.device):
        lm = AutoModelForCausalLM.from_config(SHAPES[flags.shape](), dtype=torch.bfloat16).eval()
    lm.generation_config.pad_token_id = 0
    bandwidth = read_bandwidth(device)
    cases = [tuple(map(int, case.split("x"))) for case in flags.case if case not in results]

    def room(case: tuple) -> int:
        return max(USUAL_CACHE, case[1] + flags.tokens)

    for max_length, group in groupby(sorted(cases, key=room), room):
        alike = list(group)
        fast, facts = tuned(lm, max_length, max(batch for batch, _ in alike), flags)
        for batch, context in alike:
            prompt = torch.randint(lm.config.vocab_size, (batch, context), device=flags.device)
            times = timed({**rivals(lm, flags.mode), "burnish": fast.generate}, prompt, flags.tokens, flags.rounds)
            floor = token_bytes(fast._original, context + flags.tokens / 2, batch, flags.kv_cache) / bandwidth
            results.add(f"{batch}x{context}", {"times": times, "floor_seconds": floor, "bandwidth": bandwidth, **facts})
            print(f"{batch}x{context}: floor {1e3 * floor:.3f} ms; {shown(times)}", flush=True)


if __name__ == "__main__":
    main()
