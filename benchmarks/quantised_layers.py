"""The linear layers of Qwen2.5-7B, summed: low-bit formats beside bfloat16 and PyTorch's own int4 kernel.

    python benchmarks/quantised_layers.py [--case int4x1 int4x16 nf4x1 ...] [--blocks 7] [--out FILE]

A case is a format and a batch. The weights are random. Some blocks, together far larger than the L2 cache, run in turn
until they stand for all 28. On a GPU each side is one CUDA graph, and GemLite joins them if it is installed.
"""

import argparse
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from _results import Results
from torch import nn

from burnish import Weights, pipeline
from burnish.core.device import Device
from burnish.core.formats import FORMATS
from burnish.judge import hold, interleave
from burnish.pipeline.entrants import autotuning
from burnish.quant.quantiser import quantise

SIDES = [(3584, 4608), (3584, 3584), (3584, 2 * 18944), (18944, 3584)]
BLOCKS, GROUP = 28, 128
CASES = [*(f"int4x{batch}" for batch in (1, 2, 4, 8, 16)), *(f"{name}x1" for name in FORMATS if name != "int4")]


class Layers(nn.ModuleList):
    def forward(self, inputs):
        return [layer(x) for layer, x in zip(self, inputs, strict=True)]


def pytorchs_int4(layer: nn.Linear):
    """With random codes, since only its time counts."""
    (rows, width), device = layer.weight.shape, layer.weight.device
    scales = layer.weight.new_ones((width // GROUP, rows, 2))
    if device.type == "cpu":
        words = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (rows, width), dtype=torch.int32), 8)
        return lambda x: torch._weight_int4pack_mm_for_cpu(x, words, GROUP, scales)
    words = torch._convert_weight_to_int4pack(torch.randint(256, (rows, width // 2), device=device).byte(), 8)
    return lambda x: torch._weight_int4pack_mm(x, words, GROUP, scales)


def gemlites_int4(layer: nn.Linear):
    """With random codes too. It brings its own tuning for some cards."""
    from gemlite import DType, GemLiteLinear

    rows, width = layer.weight.shape
    made = GemLiteLinear(4, GROUP, width, rows, input_dtype=DType.BF16, output_dtype=DType.BF16)
    codes = torch.randint(16, (rows, width), dtype=torch.uint8, device=layer.weight.device)
    made.pack(codes, layer.weight.new_ones((rows, width // GROUP)), zeros=8)
    return made


def replayed(call, inputs):
    def work():
        for _ in range(BLOCKS * len(SIDES) // len(inputs)):
            call(inputs)

    if not inputs[0].is_cuda:
        return work
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return graph.replay


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", nargs="+", default=CASES, metavar="FORMATxBATCH")
    parser.add_argument("--blocks", type=int, default=7, choices=[2, 4, 7, 14, 28])
    parser.add_argument("--budget", default="10")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()
    device = Device.of(flags.device)
    packages = ["gemlite"] if device.kind == "cuda" and find_spec("gemlite") else []
    settings = {"blocks": flags.blocks, "budget": flags.budget}
    results = Results(flags.out, "low-bit-layers", device, settings, packages)
    like = {"dtype": torch.bfloat16, "device": flags.device}
    model = Layers(nn.Linear(*sides, bias=False, **like) for sides in SIDES * flags.blocks).eval()
    rivals, twins = {"bfloat16": model, "PyTorch's int4": partial(Layers.forward, [*map(pytorchs_int4, model)])}, {}
    if packages:
        rivals["GemLite"] = partial(Layers.forward, [*map(gemlites_int4, model)])
    options = pipeline.Options(flags.budget, frozen=True, on_miss="raise", force=True)
    for case in (case for case in flags.case if case not in results):
        format, _, batch = case.rpartition("x")
        with hold(device):
            twins = {format: twins.get(format) or quantise(model, Weights(format))[0]}
        inputs = [torch.randn(int(batch), layer.in_features, **like) for layer in model]
        fast = pipeline.run(twins[format], (inputs,), None, options)
        with autotuning(device):
            for call in rivals.values():
                call(inputs)
        with hold(device):
            sides = {name: replayed(call, inputs) for name, call in (rivals | {"burnish": fast}).items()}
            timings = interleave(sides, device, 0.5)
        times = {name: each.seconds for name, each in timings.items()}
        regions = [{"seconds": each.seconds, "rejections": each.rejections} for each in fast.report.regions]
        results.add(case, {"seconds": times, "regions": regions, "notes": fast.report.notes})
        print(case, "; ".join(f"{name} {1e3 * seconds:.3f} ms" for name, seconds in times.items()), flush=True)


if __name__ == "__main__":
    main()
