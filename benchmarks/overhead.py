"""What a call costs on the host, beyond the work of its kernels.

    python benchmarks/overhead.py [--device cuda] [--layers 8]

The model is so small that its arithmetic takes next to no time. A loaded frozen bundle is compared with its own plan
called with no guards, and a live plan with `torch.compile`.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping

import torch
from torch import nn

import burnish
from burnish.runtime import Executable, bundle

ROUNDS, CALLS = 51, 200


def microseconds(sides: Mapping[str, Callable[[], object]], device: str) -> dict[str, float]:
    """The sides take turns, so that a change in the machine's speed touches them all."""
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(ROUNDS):
        for name, call in sides.items():
            start = time.perf_counter()
            for _ in range(CALLS):
                call()
            if device != "cpu":
                torch.cuda.synchronize(device)
            samples[name].append((time.perf_counter() - start) / CALLS * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--layers", type=int, default=1)
    flags = parser.parse_args()

    layers = (layer for _ in range(flags.layers) for layer in (nn.Linear(16, 16), nn.Tanh()))
    model, x = nn.Sequential(*layers).to(flags.device).eval(), torch.randn(2, 16, device=flags.device)
    live = burnish.optimize(model, (x,), budget=0, force=True, on_miss="raise")
    with tempfile.TemporaryDirectory() as folder:
        burnish.optimize(model, (x,), budget=0, force=True, on_miss="raise", frozen=True).save(folder)
        loaded, (recipe, _) = burnish.load(folder, model), bundle.read(folder)
    (graph,) = recipe.graphs.values()
    weights = [model.get_parameter(paths[0]) for paths in recipe.export.held]
    unguarded = Executable(graph.plan, recipe.device, weights, graph.cuda_graph).run

    sides = {
        "eager": model,
        "torch.compile": torch.compile(model),
        "live": live,
        "frozen bundle": loaded,
        "its plan alone": unguarded,
    }
    times = microseconds({name: lambda side=side: side(x) for name, side in sides.items()}, flags.device)
    print(f"{recipe.device.name}, torch {torch.__version__}, {flags.layers} layers; microseconds a call")
    for name, time_taken in times.items():
        print(f"  {name:<16}{time_taken:8.1f}")
    print(f"A frozen bundle's guards add {times['frozen bundle'] - times['its plan alone']:.1f} microseconds.")
    print(f"A live plan takes {times['live'] / times['torch.compile']:.2f} of the time of torch.compile.")


if __name__ == "__main__":
    main()
