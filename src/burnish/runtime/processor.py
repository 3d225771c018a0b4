"""Which instructions this processor has, and which a binary that is built for a target may hold."""

from __future__ import annotations

import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

NATIVE = "native"

# The levels of the x86-64 psABI, under Linux's names for their features.
_V2 = ("x86_64", "cx16", "lahf_lm", "popcnt", "pni", "sse4_1", "sse4_2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "abm", "movbe", "xsave", "torch avx2")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl", "torch avx512")
_PORTABLE = {"x86-64-v4": _V4, "x86-64-v3": _V3, "armv8-a": ("aarch64", "fp", "asimd")}
_TARGETS = {"avx512": ("x86-64-v4", "x86-64-v3"), "avx2": ("x86-64-v3",), "neon": ("armv8-a",)}
_MAKE = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")


def targets(arch: str) -> dict[str, tuple[str, ...]]:
    """Those worth building for, the best first, with what each needs.

    Linux has no name for some of the instructions that a native build may use, so that needs this very model too.
    """
    portable = {name: (platform.system(), *_PORTABLE[name]) for name in _TARGETS.get(arch, ())}
    is_known = any("=" in feature for feature in features())
    return ({NATIVE: tuple(sorted(features()))} if is_known else {}) | portable


@cache
def features() -> frozenset[str]:
    """PyTorch asks the processor itself. That counts under an emulator, where Linux speaks of the host."""
    capability = torch.backends.cpu.get_cpu_capability().lower()
    found = {platform.system(), platform.machine(), f"torch {capability}", *["torch avx2"] * (capability == "avx512")}
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines():
            key, _, value = map(str.strip, line.partition(":"))
            found.update(value.split() if key in ("flags", "Features") else [f"{key}={value}"] * (key in _MAKE))
    return frozenset(found)
