"""Runs a solution's process under NVIDIA's compute-sanitizer, and reads its reports."""

from __future__ import annotations

import os
import re
import shutil
from pathlib import Path
from typing import Literal

from burnish.judge.solutions.timeline import LIBRARY_MARKS

_PREFIX = "========="
_OPTIONS = {
    # Libraries try calls that fail, on purpose. Without padding, a short overrun lands in the next allocation.
    "memcheck": ["--report-api-errors", "no", "--padding", "256"],
    # Its warnings are about the threads of one warp, and right kernels draw them too.
    "racecheck": ["--racecheck-detect-level", "error"],
}
_FAULT = re.compile(
    r"(?:Error: )?(Race reported|Invalid (?:__\w+__|access|managed|atomic)|Out-of-range|Misaligned|Illegal"
    r"|Stack overflow|Malloc/Free|Hardware exception|Warp (?:illegal|misaligned|out of range))",
    re.IGNORECASE,
)


def sanitizer(tool: Literal["memcheck", "racecheck"]) -> tuple[list[str], dict[str, str]] | None:
    """The words to put before a command, and variables to set for it. None when it is not installed."""
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if not program:
        return None
    words = [program, "--tool", tool, *_OPTIONS[tool], "--target-processes", "application-only"]
    words += ["--show-backtrace", "no", "--print-limit", "3", "--demangle", "simple", "--launch-timeout", "0"]
    # The libraries' kernels are not on trial, and checking them is slow.
    words += [word for mark in LIBRARY_MARKS if ":" not in mark for word in ("--kernel-name-exclude", f"kns={mark}")]
    # To the sanitizer, one of PyTorch's pools is a single allocation in which every address is good.
    return words, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if tool == "memcheck" else {}


def complaint(printed: str) -> str | None:
    """The first fault in a process's output. Completes "compute-sanitizer found ..."."""
    for first, *details in _reports(printed):
        if _FAULT.match(first):
            text = " ".join([first.removeprefix("Error: "), *details[:3]])
            text = re.sub(r"\+0x[0-9a-f]+| \[\d+ hazards?\]", "", text).replace("Race reported", "race")
            text = re.sub(r" (?:Access (?:at|to)|Address) 0x[0-9a-f]+ is", ", which is", text)
            return f"{'an' if text[0] in 'IO' else 'a'} {text[0].lower()}{text[1:400]}"
    return None


def refusal(printed: str) -> str | None:
    """Why the sanitizer could not do its work, in its own words. That says nothing about the solution."""
    errors = (first for first, *_ in _reports(printed) if re.match(r"(Internal Sanitizer )?Error:", first))
    return next((error.partition(": ")[2].rstrip(".") for error in errors if not _FAULT.match(error)), None)


def _reports(printed: str) -> list[list[str]]:
    """A report's later lines are indented. The program's own output may lie between them."""
    reports: list[list[str]] = []
    for line in re.findall(rf"{_PREFIX} (.*\S)", printed):
        if line.startswith(" ") and reports:
            reports[-1].append(line.strip())
        else:
            reports.append([line.strip()])
    return reports
