"""Loss curves of a small transformer and a small CNN, trained through Burnish's kernels and in eager PyTorch.

    python benchmarks/training_curves.py --text FILE [NAME ...] [--steps 200] [--device cpu] [--out FILE]

The transformer reads the bytes of a text, such as WikiText-2's valid.txt, and the CNN reads scikit-learn's digits. All
runs start from the same weights and see the same batches. Burnish's gap from eager in float32 is held against two
yardsticks: the gaps of eager in float64 and of eager under bfloat16 autocast from that same curve.
"""

import argparse
import copy
import hashlib
import time
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from _results import Results
from _training import run_cases
from torch import nn

import burnish
from burnish.core.device import Device

YARDSTICKS = ("float64", "bfloat16 autocast")
LENGTH, WIDTH, HEADS = 64, 64, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        heads = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """Without dropout, so that the curves differ by rounding alone."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(0.02 * torch.randn(LENGTH, WIDTH))
        self.layers = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens, labels):
        return F.cross_entropy(self.layers(self.embedding(tokens) + self.positions).flatten(0, 1), labels.flatten())


class CNN(nn.Module):
    def __init__(self):
        super().__init__()
        first, second = (
            nn.Sequential(nn.Conv2d(given, made, 3, padding=1, bias=False), nn.BatchNorm2d(made), nn.ReLU())
            for given, made in ((1, 16), (16, 32))
        )
        self.layers = nn.Sequential(first, nn.MaxPool2d(2), second, nn.Flatten(), nn.Linear(32 * 4 * 4, 10))

    def forward(self, images, labels):
        return F.cross_entropy(self.layers(images), labels)


def transformer(flags: argparse.Namespace) -> tuple:
    text = torch.tensor(list(flags.text.read_bytes()))
    rows = text[torch.randint(len(text) - LENGTH, (flags.steps, 16, 1)) + torch.arange(LENGTH + 1)]
    batches = [(each[:, :-1].contiguous(), each[:, 1:].contiguous()) for each in rows]
    return Transformer(), batches, partial(torch.optim.AdamW, lr=3e-3)


def cnn(flags: argparse.Namespace) -> tuple:
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32), torch.tensor(digits.target)
    batches = [(images[rows], labels[rows]) for rows in torch.randint(len(labels), (flags.steps, 64))]
    return CNN(), batches, partial(torch.optim.SGD, lr=0.01, momentum=0.9)


CASES = {"transformer": transformer, "cnn": cnn}


def losses(model: nn.Module, batches: list, optimiser_of, call=None, autocast: bool = False) -> list[float]:
    weight, optimiser, curve = next(model.parameters()), optimiser_of(model.parameters()), []
    for inputs, labels in batches:
        optimiser.zero_grad()
        with torch.autocast(weight.device.type, torch.bfloat16, enabled=autocast):
            loss = (call or model)(inputs.to(weight.dtype) if inputs.is_floating_point() else inputs, labels)
        loss.backward()
        optimiser.step()
        curve.append(loss.item())
    return curve


def gap(one: list[float], other: list[float]) -> dict[str, float]:
    gaps = torch.tensor(one, dtype=torch.float64) - torch.tensor(other, dtype=torch.float64)
    return {"largest": gaps.abs().max().item(), "rms": gaps.square().mean().sqrt().item()}


def measure(name: str, flags: argparse.Namespace) -> dict:
    torch.manual_seed(flags.seed)
    model, batches, optimiser_of = CASES[name](flags)
    model, batches = model.to(flags.device), [tuple(each.to(flags.device) for each in batch) for batch in batches]
    curve = partial(losses, batches=batches, optimiser_of=optimiser_of)
    curves = {
        "float32": curve(copy.deepcopy(model)),
        "float64": curve(copy.deepcopy(model).double()),
        "bfloat16 autocast": curve(copy.deepcopy(model), autocast=True),
    }
    start = time.perf_counter()
    fast = burnish.optimize(model, batches[0], train=True, force=True, budget=0, on_miss="raise")
    seconds, report = time.perf_counter() - start, fast.report
    if report.winner != "burnish" or not report.kernels:
        raise RuntimeError(" ".join(["None of Burnish's kernels would run.", *report.notes]))
    curves["burnish"] = curve(model, call=fast)
    gaps = {side: gap(curves[side], curves["float32"]) for side in ("burnish", *YARDSTICKS)}
    return {
        "gaps_from_float32": gaps,
        "is_within": {side: all(gaps["burnish"][key] <= gaps[side][key] for key in gaps[side]) for side in YARDSTICKS},
        "burnish_from_float64": gap(curves["burnish"], curves["float64"]),
        "first_and_last": {side: [each[0], each[-1]] for side, each in curves.items()},
        "kernels": len(report.kernels),
        "kernel_share": report.kernel_share,
        "left_to_pytorch": report.left_to_pytorch,
        "tuning_seconds": seconds,
        "notes": report.notes,
    }


def shown(result: dict) -> str:
    gaps = [
        f"{side} at most {each['largest']:.2e}, RMS {each['rms']:.2e}"
        for side, each in result["gaps_from_float32"].items()
    ]
    first, last = result["first_and_last"]["burnish"]
    return f"loss {first:.4f} to {last:.4f}, {result['kernels']} kernels; from eager float32: {'; '.join(gaps)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()
    if unknown := set(flags.names) - CASES.keys():
        parser.error(f"there is no model {unknown.pop()!r}")
    if not flags.text.is_file():
        parser.error(f"{flags.text} is not a file")
    text = {"name": flags.text.name, "sha256": hashlib.sha256(flags.text.read_bytes()).hexdigest()}
    settings = {"steps": flags.steps, "seed": flags.seed, "text": text}
    results = Results(flags.out, "training-curves", Device.of(flags.device), settings, [])
    run_cases(flags.names or CASES, partial(measure, flags=flags), results, shown)


if __name__ == "__main__":
    main()
