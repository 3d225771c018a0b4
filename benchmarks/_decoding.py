"""What the benchmarks of decoding share: PyTorch's ways to generate, and the clock."""

import copy
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from transformers import CompileConfig

from burnish.core.device import Device
from burnish.judge import hold
from burnish.judge.timing import synchronize
from burnish.pipeline.entrants import autotuning

Generate = Callable[..., torch.Tensor]


def rivals(lm, modes: list[str]) -> dict[str, Generate]:
    """transformers' own loop: in eager, and with a static cache under each mode of torch.compile."""
    torch.compiler.reset()
    found = {"eager": lm.generate}
    for mode in modes:
        config = CompileConfig(mode=mode, dynamic=False)
        config._compile_all_devices = True  # it compiles only on a GPU otherwise
        twin = copy.copy(lm)  # a model keeps one compiled call, and never lets its cache shrink
        found[f"static cache, {mode}"] = partial(twin.generate, cache_implementation="static", compile_config=config)
    return found


def timed(sides: dict[str, Generate], prompt: torch.Tensor, tokens: int, rounds: int) -> dict[str, dict[str, float]]:
    """Medians of interleaved rounds. A token's time is what `tokens` of them add to a call that makes only the first.

    The static cache has the same length in both calls, or the model would be compiled again.
    """
    device = Device.of(prompt.device)
    length = prompt.shape[1] + 1 + tokens

    def call(name: str, count: int) -> float:
        room = {"max_cache_len": length} if name.startswith("static") else {}
        synchronize(device)
        start = time.perf_counter()
        mask, limits = torch.ones_like(prompt), {"min_new_tokens": count, "max_new_tokens": count}
        made = sides[name](prompt, attention_mask=mask, do_sample=False, **limits, **room)
        synchronize(device)
        assert made.shape[1] == prompt.shape[1] + count
        return time.perf_counter() - start

    with hold(device):
        for name in sides:
            with autotuning(device):
                call(name, 3)
            call(name, 4)
        samples = [{name: (call(name, 1), call(name, 1 + tokens)) for name in sides} for _ in range(rounds)]
    return {
        name: {
            "first_token_seconds": statistics.median(each[name][0] for each in samples),
            "token_seconds": statistics.median((each[name][1] - each[name][0]) / tokens for each in samples),
        }
        for name in sides
    }


def shown(times: dict[str, dict[str, float]]) -> str:
    return "; ".join(
        f"{name} {1e3 * each['token_seconds']:.3f} ms (first {1e3 * each['first_token_seconds']:.1f})"
        for name, each in times.items()
    )
