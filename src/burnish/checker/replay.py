"""The command that makes the same check again."""

from __future__ import annotations

import shlex
from pathlib import Path

from burnish.checker.options import Options
from burnish.checker.source import Source
from burnish.checker.variants import spelled
from burnish.core.device import Device


def command(source: Source | None, solution: Path | None, device: Device, options: Options) -> str:
    if source is None or solution is None:
        return f"burnish.check(..., {'backward=True, ' * options.backward}seed={options.seed})"
    usual, limits = Options(), options.limits
    names = [f"./{name}" if name.startswith("-") else name for name in (source.name, str(solution))]
    words = ["burnish", "check", *names, "--device", str(device), "--seed", str(options.seed)]
    for sizes in options.shapes:
        words += ["--shape", spelled(sizes)]
    switches = {
        "--backward": options.backward,
        "--live": not options.frozen,
        "--fixed-weights": options.fixed_weights,
        "--other-shapes": options.other_shapes,
        "--sanitize": options.sanitize,
    }
    values = {
        "--against": options.against != usual.against and options.against,
        "--mode": options.mode != usual.mode and options.mode,
        "--time-limit": limits.seconds != usual.limits.seconds and f"{limits.seconds:g}",
        "--build-limit": limits.build_seconds != usual.limits.build_seconds and f"{limits.build_seconds:g}",
        "--memory-limit": limits.memory and f"{limits.memory / 1e9:g}",
    }
    words += [flag for flag, is_on in switches.items() if is_on]
    return shlex.join(words + [word for flag, value in values.items() if value for word in (flag, value)])
