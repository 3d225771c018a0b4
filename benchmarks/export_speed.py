"""What an export costs beside `burnish.load`: both run the same kernels.

python benchmarks/export_speed.py TARGET BUNDLE
"""

import argparse
from functools import partial

import torch

import burnish
from burnish import export
from burnish.cli import targets
from burnish.export.carried.texts import module_of
from burnish.judge.timing import interleave
from burnish.runtime import bundle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("bundle")
    parser.add_argument("--dtype")
    parser.add_argument("--seconds", type=float, default=5)
    given = parser.parse_args()
    subject = export.Subject(*bundle.read(given.bundle))
    device = targets.choose_device(str(subject.recipe.device))
    model, args, kwargs = targets.load(targets.Request(given.target, device, given.dtype))
    exported = module_of(export.module(subject)).Model(model)
    sides = {"eager": model, "burnish.load": burnish.load(given.bundle, model), "export": exported}
    for mode in ["default", *["reduce-overhead"] * (device.kind == "cuda")]:
        sides[f"export under torch.compile {mode}"] = torch.compile(exported, fullgraph=True, mode=mode)
    calls = {name: partial(side, *args, **kwargs) for name, side in sides.items()}
    with torch.no_grad():
        for call in [*calls.values()] * 3:
            call()
        timings = interleave(calls, device, given.seconds)
    print(f"{device.name}, {len(subject.recipe.kernels)} kernels")
    for name, timing in timings.items():
        print(f"{name:45}{timing.seconds * 1e6:12.1f} us")


if __name__ == "__main__":
    main()
