"""A training step of the Llama-3.2-1B shape in bfloat16: Burnish beside torch.compile and Liger-Kernel.

    python benchmarks/training_llama.py [--layers 16] [--batch 4] [--length 2048] [--budget 60]
                                        [--memory liger none 12GB ...] [--mode default ...] [--out FILE]

A step is the forward and backward pass of the loss alone, and all sides share one set of random weights. The rivals
are measured first. Then, for each limit on memory, Burnish is tuned and all take turns; "liger" stands for Liger's
peak. A peak is what a step holds beside the weights, gradients included. It needs `pip install liger-kernel`.
"""

import argparse
import copy
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import torch
from _results import Results
from _training import Sides, Step, installed, run_cases, shown_sides
from decode_shapes import SHAPES
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama

from burnish.core.amount import bytes_of
from burnish.core.device import Device
from burnish.core.errors import BurnishError

AGREEMENT = 0.25  # of the worst gradient, after all layers in bfloat16; it only tells another function from this one
RIVALS = "rivals"


class Loss(nn.Module):
    def __init__(self, lm):
        super().__init__()
        self.lm = lm

    def forward(self, tokens):
        return self.lm(input_ids=tokens, labels=tokens, use_cache=False, return_dict=True).loss


def with_liger(model: Loss) -> Callable:
    """A twin with the same weights. What Liger changes in transformers' module holds only while the twin is called."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    twin, names = copy.deepcopy(model, {id(each): each for each in model.parameters()}), vars(modeling_llama)
    before = dict(names)
    try:
        apply_liger_kernel_to_llama(model=twin.lm)
    finally:
        changes = {name: names[name] for name in before if names[name] is not before[name]}
        names.update(before)

    def call(tokens):
        with patch.multiple(modeling_llama, **changes):
            return twin(tokens)

    return call


def ligers_functions(loss: torch.Tensor) -> list[str]:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return sorted({node.name() for node in seen if "liger" in node.name().lower()})


@cache
def with_rivals(layers: int, batch: int, length: int, modes: tuple[str, ...], device: str) -> tuple:
    config = SHAPES["llama-3.2-1b"]()
    config.num_hidden_layers = layers
    torch.manual_seed(0)
    with torch.device(device):
        model = Loss(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)).train()
        args = [torch.randint(config.vocab_size, (batch, length))]
    step, functions = partial(Step, args=args, weights=list(model.parameters())), []

    def liger() -> Step:
        call = with_liger(model)
        functions.extend(ligers_functions(call(*args)))
        return step(call)

    sides = Sides(step(model), Device.of(device), AGREEMENT)
    sides.enter("liger", liger)
    if leaked := ligers_functions(model(*args)):
        raise RuntimeError(f"The other sides would use {leaked[0]}.")
    for mode in modes:
        sides.enter(f"torch.compile {mode}", partial(step, torch.compile(model, mode=mode, dynamic=False)))
    return model, args, sides, functions


def measure(case: str, flags: argparse.Namespace) -> dict:
    model, args, sides, functions = with_rivals(flags.layers, flags.batch, flags.length, (*flags.mode,), flags.device)
    limit = None
    if case != RIVALS:
        if case == "liger" and case not in sides.peaks:
            raise RuntimeError("Liger did not run, so it has no peak to keep to.")
        limit = sides.peaks[case] if case == "liger" else None if case == "none" else case
        sides.enter_burnish(model, args, flags.budget, memory=limit)
    return sides.timed(flags.seconds) | {"memory_limit": limit, "ligers_functions": functions}


def amount(text: str) -> str:
    if text not in ("liger", "none"):
        try:
            bytes_of(text, "The limit")
        except BurnishError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--budget", default="60")
    parser.add_argument("--memory", nargs="*", type=amount, default=["liger", "none"], metavar="LIMIT")
    parser.add_argument("--mode", nargs="*", default=["default"], help="of torch.compile")
    parser.add_argument("--seconds", type=float, default=3.0, help="of timing, for each limit")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()
    settings = {name: getattr(flags, name) for name in ("layers", "batch", "length", "budget", "mode")}
    packages = installed("transformers", "liger-kernel")
    results = Results(flags.out, "training-llama", Device.of(flags.device), settings, packages)
    run_cases([RIVALS, *flags.memory], partial(measure, flags=flags), results, shown_sides)


if __name__ == "__main__":
    main()
