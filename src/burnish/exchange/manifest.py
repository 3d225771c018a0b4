"""task.json: all that the judge needs of a task, but for its inputs."""

from __future__ import annotations

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from burnish.core.bounds import MANIFEST_MIB, read_at_most
from burnish.core.codec import decode, encode
from burnish.core.errors import BurnishError
from burnish.core.likeness import Likeness
from burnish.core.plan import op_names
from burnish.core.problem import Candidate, Problem

FORMAT, VERSION = "burnish task", 1
MANIFEST = "task.json"


@dataclass(frozen=True)
class Manifest:
    name: str
    origin: str
    count: int
    best_seconds: float | None
    files: dict[str, str]  # the checksum of each text file
    values: tuple[Likeness, ...]  # of each input
    problem: Problem
    incumbent: Candidate | None

    def text(self) -> str:
        """One key a line, and first those that people read."""
        data = {"format": FORMAT, "version": VERSION, "name": self.name} | _summary(self.problem) | encode(self)
        lines = (f" {json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in data.items())
        return "{\n" + ",\n".join(lines) + "\n}\n"

    @staticmethod
    def read(folder: Path) -> Manifest:
        data = _data(folder)
        try:
            manifest = decode({field.name: data[field.name] for field in fields(Manifest)}, Manifest)
            changed = [key for key, value in _summary(manifest.problem).items() if data[key] != value]
        except KeyError as error:
            raise damaged(folder, f"{MANIFEST} lacks {error}") from None
        except BurnishError:
            raise damaged(folder, f"{MANIFEST} does not hold a problem") from None
        if changed:  # a wider range, say, would promise what was never judged
            raise damaged(folder, f'"{changed[0]}" in {MANIFEST} no longer agrees with its problem')
        if len(manifest.values) != len(manifest.problem.reference.inputs):
            raise damaged(folder, f'"values" in {MANIFEST} does not describe each input')
        return manifest


def damaged(folder: Path, fault: str) -> BurnishError:
    return BurnishError(f"The task {folder} is damaged: {fault}. Copy it afresh, or write it with `burnish task`.")


def _data(folder: Path) -> dict[str, Any]:
    foreign = BurnishError(f"{folder} is not a Burnish task. Give a folder that `burnish task` wrote.")
    if not (folder / MANIFEST).is_file():
        raise foreign
    try:
        data = json.loads(read_at_most(folder / MANIFEST, MANIFEST_MIB))
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(folder, f"{MANIFEST} cannot be read ({error})") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise foreign
    if data.get("version") != VERSION:
        raise BurnishError(
            f"The task {folder} has format {data.get('version')}, and this Burnish reads format {VERSION}. "
            "Use the Burnish that wrote it, or write it again."
        )
    return data


def _summary(problem: Problem) -> dict[str, Any]:
    """The problem, for readers who do not decode plans."""
    plan = problem.reference.canonical()
    inputs = {
        name: {
            "dtype": str(plan.specs[name].dtype).removeprefix("torch."),
            "ranges": [[size, size] for size in plan.specs[name].shape],
            "strides": list(plan.specs[name].strides),
            "weight": name in plan.weights,
        }
        for name in plan.inputs
    }
    return {
        "ops": list(op_names(plan)),
        "device": encode(problem.device),
        "frozen": problem.frozen,
        "precision": encode(problem.precision),
        "inputs": inputs,
    }
