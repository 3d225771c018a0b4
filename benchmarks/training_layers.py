"""Single layers in plain PyTorch, forward and backward in bfloat16: Burnish beside Liger's kernels or peft's DoRA.

    python benchmarks/training_layers.py [NAME ...] [--budget 10] [--shrink N] [--mode default ...] [--out FILE]

The sizes are those of Llama-3-8B at 4 x 2048 tokens. Eager and torch.compile run the same plain code as Burnish. A side
counts if its results and gradients agree with eager's. On a GPU each has two times: what a caller waits for, and the
card's own while the host is ahead of it. It needs `pip install liger-kernel peft`.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from _results import Results
from _training import Sides, Step, installed, run_cases, shown_sides
from torch import Tensor, nn

from burnish.core.device import Device

AGREEMENT = 0.03  # relative distance; two results in bfloat16 lie about 0.005 apart
BATCH, HEADS, KEY_HEADS = 4, 32, 8
EPSILON, SCALE = 1e-5, 2.0


class Sizes(NamedTuple):
    length: int = 2048
    width: int = 4096
    inner: int = 14336
    vocabulary: int = 128256
    rank: int = 64


class Case(NamedTuple):
    model: nn.Module
    args: list[Tensor]
    rival: Callable[[], Callable]  # makes the other library's function of the same arguments and weights
    library: str = "liger"


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(1 + 0.1 * drawn(width).detach())

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPSILON)).to(x.dtype)


class SwiGLU(nn.Module):
    def forward(self, gate, up):
        return F.silu(gate) * up


class Rotary(nn.Module):
    def forward(self, query, key, cos, sin):
        def turned(x):
            first, second = x.chunk(2, -1)
            return x * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]

        return turned(query), turned(key)


class CrossEntropy(nn.Module):
    def forward(self, logits, labels):
        return F.cross_entropy(logits.float(), labels)


class DoRA(nn.Module):
    """As in the paper and in peft, the norm gets no gradient."""

    def __init__(self, width, rank):
        super().__init__()
        linear = partial(nn.Linear, bias=False, dtype=torch.bfloat16)
        self.base = linear(width, width).requires_grad_(False)
        self.down, self.up = linear(width, rank), linear(rank, width)
        self.magnitude = nn.Parameter((torch.rand(width) + 0.5).bfloat16())

    def forward(self, x):
        norm = (self.base.weight + SCALE * self.up.weight @ self.down.weight).detach().norm(dim=1)
        return self.magnitude / norm * (self.base(x) + SCALE * self.up(self.down(x)))


def drawn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)


def sharing(rival: nn.Module, model: nn.Module) -> nn.Module:
    for name, weight in model.named_parameters():
        rival.register_parameter(name, weight)
    return rival


def liger(name: str) -> Callable:
    import liger_kernel.transformers

    return getattr(liger_kernel.transformers, name)


def rms_norm(sizes: Sizes) -> Case:
    model, args = RMSNorm(sizes.width), [drawn(BATCH, sizes.length, sizes.width)]
    return Case(model, args, lambda: sharing(liger("LigerRMSNorm")(sizes.width, EPSILON), model))


def layer_norm(sizes: Sizes) -> Case:
    model, args = nn.LayerNorm(sizes.width, EPSILON, dtype=torch.bfloat16), [drawn(BATCH, sizes.length, sizes.width)]
    nn.init.normal_(model.weight, 1, 0.1)
    nn.init.normal_(model.bias, 0, 0.1)
    return Case(model, args, lambda: sharing(liger("LigerLayerNorm")(sizes.width, EPSILON), model))


def swiglu(sizes: Sizes) -> Case:
    def rival() -> Callable:
        from liger_kernel.ops.swiglu import LigerSiLUMulFunction

        return LigerSiLUMulFunction.apply

    return Case(SwiGLU(), [drawn(BATCH, sizes.length, sizes.inner) for _ in range(2)], rival)


def rotary(sizes: Sizes) -> Case:
    """The heads lie in memory as the projections leave them."""
    width = sizes.width // HEADS
    heads = [drawn(BATCH, sizes.length, count, width).transpose(1, 2) for count in (HEADS, KEY_HEADS)]
    angles = torch.outer(torch.arange(sizes.length), 500000 ** -(torch.arange(0, width, 2) / width)).repeat(1, 1, 2)
    args = [*(each.detach().requires_grad_() for each in heads), angles.cos().bfloat16(), angles.sin().bfloat16()]
    return Case(Rotary(), args, lambda: liger("liger_rotary_pos_emb"))


def cross_entropy(sizes: Sizes) -> Case:
    rows = BATCH * sizes.length
    args = [drawn(rows, sizes.vocabulary), torch.randint(sizes.vocabulary, (rows,))]
    return Case(CrossEntropy(), args, lambda: liger("LigerCrossEntropyLoss")())


def dora(sizes: Sizes) -> Case:
    model = DoRA(sizes.width, sizes.rank)

    def rival() -> Callable:
        from peft import LoraConfig, inject_adapter_in_model

        config = LoraConfig(r=sizes.rank, lora_alpha=int(SCALE * sizes.rank), target_modules=["0"], use_dora=True)
        layer = inject_adapter_in_model(config, nn.Sequential(model.base))[0]
        layer.lora_A["default"], layer.lora_B["default"] = model.down, model.up
        layer.lora_magnitude_vector["default"].weight = model.magnitude
        return layer

    return Case(model, [drawn(BATCH, sizes.length, sizes.width)], rival, "peft")


CASES = {each.__name__: each for each in (rms_norm, layer_norm, swiglu, rotary, cross_entropy, dora)}


def measure(name: str, flags: argparse.Namespace) -> dict:
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.device(flags.device):
        model, args, rival, library = CASES[name](Sizes(*(size // flags.shrink for size in Sizes())))
    step = partial(Step, args=args, weights=list(model.parameters()))
    sides = Sides(step(model), Device.of(flags.device), AGREEMENT)
    # Kernels meet kernels, even if eager is quicker. DoRA's matmuls may stay with the library, as peft's do.
    sides.enter_burnish(model, args, flags.budget, force=library == "liger")
    sides.enter(library, lambda: step(rival()))
    for mode in flags.mode:
        sides.enter(f"torch.compile {mode}", partial(step, torch.compile(model, mode=mode, dynamic=False)))
    return sides.timed(flags.seconds, on_device=True) | {"shapes": [list(each.shape) for each in args]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--budget", default="10")
    parser.add_argument("--shrink", type=int, default=1, choices=[2**power for power in range(7)], help="every size")
    parser.add_argument("--mode", nargs="*", default=["default"], help="of torch.compile")
    parser.add_argument("--seconds", type=float, default=0.5, help="of timing, for each layer and clock")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()
    if unknown := set(flags.names) - CASES.keys():
        parser.error(f"there is no layer {unknown.pop()!r}")
    settings = {name: getattr(flags, name) for name in ("budget", "shrink", "mode")}
    packages = installed("liger-kernel", "peft")
    results = Results(flags.out, "training-layers", Device.of(flags.device), settings, packages)
    run_cases(flags.names or CASES, partial(measure, flags=flags), results, shown_sides)


if __name__ == "__main__":
    main()
