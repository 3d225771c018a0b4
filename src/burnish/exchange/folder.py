"""Tasks and solutions as plain folders. Reading one runs none of its Python."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from burnish.core.assignment import Assignment
from burnish.core.errors import BurnishError, first_line
from burnish.core.likeness import Likeness, distinct_shape, laid_out
from burnish.core.plan import Spec, digest
from burnish.core.problem import Problem
from burnish.core.solution import Solution
from burnish.exchange.beside import gathered, text_of
from burnish.exchange.manifest import MANIFEST, Manifest, damaged
from burnish.exchange.problem_file import INPUTS, problem_source
from burnish.judge.operators import distinct
from burnish.search.node import Node

PROBLEM, BEST, BRIEF, SOLUTION = "problem.py", "best.py", "README.md", "solution.py"

Place = str | os.PathLike[str]


def is_task(path: Place) -> bool:
    return os.path.isfile(Path(path, MANIFEST))  # noqa: PTH113  # Path's raises for a name that is too long


def check_destination(path: Place) -> None:
    """Raises if no task could be written there, so that a caller can ask before a long search."""
    folder = Path(path)
    if folder.exists() and not (is_task(folder) or (folder.is_dir() and not any(folder.iterdir()))):
        raise BurnishError(f"{path} exists, and is not a task. Choose another name.")


def write_task(path: Place, assignment: Assignment, best: Node, brief: str, with_inputs: bool = True) -> None:
    """A new folder appears whole or not at all. One that holds this task already keeps what the user put there."""
    folder = Path(path).resolve()
    try:
        written = _written_before(folder, assignment.problem)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".task.", dir=folder if folder.exists() else folder.parent) as scratch:
            (new := Path(scratch, "new")).mkdir()
            _fill(new, assignment, best, brief, with_inputs)
            if not folder.exists():
                new.rename(folder)
                return
            for name in (PROBLEM, BEST, BRIEF):
                _set_aside_if_edited(folder / name, written.get(name))
            if not with_inputs:
                (folder / INPUTS).unlink(missing_ok=True)
            for file in sorted(new.iterdir(), key=lambda file: file.name == MANIFEST):
                file.replace(folder / file.name)  # not the folder itself, in which an agent's shell may stand
    except (OSError, SafetensorError) as error:
        fault = getattr(error, "strerror", None) or first_line(error)
        raise BurnishError(f"Cannot write the task {path}: {fault}. Choose another place.") from None


def read_task(path: Place) -> Assignment:
    """It has no inputs if they were left out, or if this machine lacks their device."""
    folder = Path(path)
    manifest = Manifest.read(folder)
    if (folder / PROBLEM).exists() and _checksum(folder / PROBLEM) != manifest.files.get(PROBLEM):
        raise BurnishError(
            f"{folder / PROBLEM} was edited, but the judge uses the problem in {MANIFEST}. "
            "Undo the change, or write the task again with `burnish task`."
        )
    problem = manifest.problem
    is_here = problem.device.kind == "cpu" or problem.device.index < torch.cuda.device_count()
    inputs = _load_inputs(folder, problem) if is_here and (folder / INPUTS).exists() else ()
    return Assignment(manifest.name, problem, inputs, manifest.count, manifest.origin, manifest.incumbent)


def drawn_inputs(path: Place) -> tuple[Tensor, ...]:
    """For a task without its inputs: values like them, and the same ones each time."""
    manifest = Manifest.read(Path(path))
    pairs = zip(manifest.values, _specs(manifest.problem).values(), strict=True)
    with torch.random.fork_rng([]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        return tuple(likeness.draw(spec) for likeness, spec in pairs)


def read_solution(path: Place) -> Solution:
    """A file, or a folder with solution.py."""
    hint = f"A solution is a Python file that defines ModelNew, or a folder with {SOLUTION}."
    return gathered(Path(path, SOLUTION) if Path(path).is_dir() else Path(path), hint)


def _fill(folder: Path, assignment: Assignment, best: Node, brief: str, with_inputs: bool) -> None:
    problem, inputs = assignment.problem, assignment.inputs
    texts = {PROBLEM: problem_source(problem, inputs), BEST: best.solution.source, BRIEF: brief}
    for name, text in texts.items():
        (folder / name).write_bytes(text.encode())
    if with_inputs and inputs:
        _save_inputs(folder, problem, inputs)
    manifest = Manifest(
        name=assignment.name,
        origin=assignment.origin,
        count=assignment.count,
        best_seconds=best.judgement.seconds,
        files={name: _checksum(folder / name) for name in texts},
        values=tuple(map(Likeness.of, inputs) if inputs else map(Likeness.usual, _specs(problem).values())),
        problem=problem,
        incumbent=assignment.incumbent,
    )
    (folder / MANIFEST).write_bytes(manifest.text().encode())


def _written_before(folder: Path, problem: Problem) -> dict[str, str]:
    """The checksums of this task's files there. Raises if the place holds anything but this task."""
    check_destination(folder)
    if not is_task(folder):
        return {}
    manifest = Manifest.read(folder)
    if manifest.problem.key != problem.key:
        raise BurnishError(f"{folder} holds another task, {manifest.name}. Choose another name.")
    return manifest.files


def _set_aside_if_edited(file: Path, checksum: str | None) -> None:
    if file.exists() and _checksum(file) != checksum:
        names = (file.with_stem(f"{file.stem}_edited{number or ''}") for number in count())
        file.rename(next(name for name in names if not os.path.lexists(name)))


def _save_inputs(folder: Path, problem: Problem, inputs: Sequence[Tensor]) -> None:
    """Each without its repeats, row by row. task.json has the strides."""
    tensors = {
        name: distinct(tensor).to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in zip(_specs(problem), inputs, strict=True)
    }
    try:
        save_file(tensors, folder / INPUTS)
    except KeyError as error:
        raise BurnishError(f"safetensors cannot hold {error}. Write the task with --no-inputs.") from None
    (folder / INPUTS).chmod((folder / PROBLEM).stat().st_mode)  # safetensors ignores the umask


def _load_inputs(folder: Path, problem: Problem) -> tuple[Tensor, ...]:
    try:
        saved = load_file(folder / INPUTS)
    except (OSError, SafetensorError) as error:
        raise damaged(folder, f"{INPUTS} cannot be read ({first_line(error)})") from None
    specs = _specs(problem)
    for name, spec in specs.items():
        if name not in saved or (saved[name].shape, saved[name].dtype) != (distinct_shape(spec), spec.dtype):
            raise damaged(folder, f"{INPUTS} does not hold its input {name}")
    return tuple(laid_out(saved[name], spec) for name, spec in specs.items())


def _specs(problem: Problem) -> dict[str, Spec]:
    """Of the inputs, by the names that the problem file gives them."""
    plan = problem.reference.canonical()
    return {name: plan.specs[name] for name in plan.inputs}


def _checksum(file: Path) -> str:
    """Version control may change line ends, and an editor may add a byte-order mark."""
    return digest(text_of(file))
