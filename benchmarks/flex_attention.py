"""The masked attentions of examples/plain beside FlexAttention, which is told their masks and scores by hand.

    python benchmarks/flex_attention.py [NAME ...] [--budget 30] [--device cuda] [--batch N] [--out FILE]

Its block mask is made once, outside the time, and it is compiled in its default mode and with max-autotune. A mode
counts if it agrees with Burnish's result, which the judge has checked against the example's own model.
"""

import argparse
import runpy
from functools import partial
from pathlib import Path

import torch
from _results import Results
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import burnish
from burnish.core.device import Device
from burnish.judge import hold, interleave
from burnish.pipeline.entrants import autotuning

EXAMPLES = Path(__file__).parents[1] / "examples" / "plain"
MODES = ("default", "max-autotune-no-cudagraphs")
AGREEMENT = 0.02  # relative distance; two results in bfloat16 lie about 0.003 apart


def alibi(sizes: dict) -> tuple:
    cap, heads = sizes["CAP"], sizes["HEADS"]

    def score(value, batch, head, query, key):
        return cap * torch.tanh(value / cap) - torch.exp2(-8 / heads * (head + 1)) * (query - key)

    return score, lambda batch, head, query, key: query >= key


def window(sizes: dict) -> tuple:
    length = sizes["WINDOW"]
    return None, lambda batch, head, query, key: (query >= key) & (query - key < length)


def neighbourhood(sizes: dict) -> tuple:
    side, reach = sizes["SIDE"], sizes["REACH"]

    def is_near(own, other):
        return (own.clamp(reach, side - 1 - reach) - other).abs() <= reach

    return None, lambda batch, head, query, key: is_near(query // side, key // side) & is_near(query % side, key % side)


CASES = {"alibi": alibi, "window": window, "neighbourhood": neighbourhood}


@torch.no_grad()
def measure(name: str, flags: argparse.Namespace) -> dict:
    example = runpy.run_path(str(EXAMPLES / f"{name}_attention.py"))
    inputs = [each[: flags.batch].to(flags.device) for each in example["get_inputs"]()]
    fast = burnish.optimize(example["Model"](), inputs, budget=flags.budget, frozen=True, force=True, on_miss="raise")
    score, mask = CASES[name](example)
    blocks = create_block_mask(mask, None, None, inputs[0].shape[2], inputs[1].shape[2], device=flags.device)
    sides, expected, distances = {"burnish": partial(fast, *inputs)}, fast(*inputs).float(), {}
    for mode in MODES:
        side = partial(torch.compile(flex_attention, mode=mode, dynamic=False), *inputs, score, blocks)
        with autotuning(Device.of(flags.device)):
            side()
        distances[mode] = (torch.dist(side().float(), expected) / expected.norm()).item()
        if distances[mode] <= AGREEMENT:
            sides[mode] = side
    seconds = {side: timing.seconds for side, timing in interleave(sides, flags.device, 2.0).items()}
    return {"seconds": seconds, "distances": distances, "kernels": len(fast.report.kernels)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--budget", default="30")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batch", type=int, help="take only so many of the example's sequences")
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()
    if unknown := set(flags.names) - CASES.keys():
        parser.error(f"there is no example {unknown.pop()!r}")
    settings = {"budget": flags.budget, "batch": flags.batch}
    results = Results(flags.out, "flex-attention", Device.of(flags.device), settings, [])
    for name in flags.names or CASES:
        if name not in results:
            with hold(flags.device):
                results.add(name, measure(name, flags))
        print(name, *(f"{side} {1e3 * seconds:.3f} ms" for side, seconds in results[name]["seconds"].items()), sep="; ")


if __name__ == "__main__":
    main()
