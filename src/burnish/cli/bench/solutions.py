"""Finds the problem that each file in a folder of solutions solves."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from burnish.cli.bench import selection
from burnish.core.errors import BurnishError

_RUN_FILE = re.compile(r"level_(\d+)_problem_(\d+)_sample_(\d+)(?:_kernel)?", re.IGNORECASE)
_LEVEL = re.compile(r"level[ _-]?(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Matches:
    solutions: dict[str, dict[str, Path | None]]  # for each problem, by name; None where a run lacks a sample
    strays: list[str]  # they match no problem, or several equally well


def match(folder: Path, problems: Mapping[str, Path]) -> Matches:
    if not folder.is_dir():
        raise BurnishError(f"{folder} is not a folder. Give --solutions a folder, or use `burnish check` for one file.")
    # The workloads of one definition share its file, and so its solutions.
    by_file = defaultdict(list)
    for name, path in problems.items():
        by_file[selection.file_of(path).absolute().with_suffix("")].append(name)
    own = {path.resolve() for path in problems.values()}
    files = {name: path for name, path in selection.visible(folder, ".py").items() if path.resolve() not in own}
    runs = [run for path in files.values() if (run := _RUN_FILE.fullmatch(path.stem))]
    levels, numbers = {int(run[1]) for run in runs}, {int(run[3]) for run in runs}
    found = Matches({name: {} for name in problems}, [])
    for name, path in files.items():
        run = _RUN_FILE.fullmatch(path.stem)
        fits = _by_number(run, levels, list(by_file)) if run else _by_name(path.absolute(), list(by_file))
        if len(fits) != 1:
            found.strays.append(f"{name}.py")
        for problem in by_file[fits[0]] if len(fits) == 1 else []:
            found.solutions[problem][f"{name}.py"] = path
    if not any(found.solutions.values()):
        raise BurnishError(
            f"No .py file in {folder} matches a problem. Name each as its problem, put it in a folder of that name, "
            "or name it as KernelBench does, level_1_problem_23_sample_0_kernel.py, with the problems in level1."
        )
    for samples in found.solutions.values() if runs else []:
        # KernelBench writes no file for a sample that held no code. To leave it out would raise pass@k.
        have = [int(run[3]) for name in samples if (run := _RUN_FILE.fullmatch(Path(name).stem))]
        if len(have) == len(samples):
            samples.update({f"sample {number}": None for number in sorted(numbers - set(have))})
    return found


def _by_number(run: re.Match[str], levels: set[int], problems: Sequence[Path]) -> list[Path]:
    """Problems in a folder that names no level can only be those of a run that has a single one."""

    def fits(problem: Path) -> bool:
        number = re.match(r"\d+", problem.name)
        named = [int(level[1]) for part in problem.parent.parts if (level := _LEVEL.fullmatch(part))]
        return number is not None and int(number[0]) == int(run[2]) and (set(named[-1:]) or levels) == {int(run[1])}

    return list(filter(fits, problems))


def _by_name(solution: Path, problems: Sequence[Path]) -> list[Path]:
    """By the file's name, or else its folder's. Between problems of one name, the folders above decide."""
    for place in (solution.with_suffix(""), solution.parent):
        shared = {problem: _shared_ending(place, problem) for problem in problems}
        if most := max(shared.values()):
            return [problem for problem, count in shared.items() if count == most]
    return []


def _shared_ending(one: Path, other: Path) -> int:
    pairs = list(zip(reversed(one.parts), reversed(other.parts), strict=False))
    return next((count for count, (a, b) in enumerate(pairs) if a.casefold() != b.casefold()), len(pairs))
