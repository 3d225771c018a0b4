"""A recipe and its report as a folder."""

from __future__ import annotations

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from burnish.core.codec import decode, encode
from burnish.core.errors import BurnishError
from burnish.core.plan import Kernel, Launch
from burnish.core.report import Report
from burnish.core.source import show
from burnish.runtime.hoist import hoist
from burnish.runtime.recipe import Recipe

FORMAT, VERSION = "burnish bundle", 4
_READABLE = (1, 2, 3, VERSION)  # 2 added CUDA kernels, 3 precisions and 4 ranges. Each new field has a default.
_MANIFEST, _REPORT = "manifest.json", "report.json"
_SUFFIXES = {"cpp": "cpp", "cuda": "cu", "triton": "py"}


def write(path: str | os.PathLike[str], recipe: Recipe, report: Report) -> None:
    """The folder appears whole or not at all. It may replace an empty folder, or a bundle that holds nothing else."""
    folder = Path(path).resolve()
    try:
        check_destination(folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
            for name, text in _files(recipe, report).items():
                file = Path(scratch, "new", name)
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(text.encode())
            _swap(Path(scratch, "new"), folder, Path(scratch, "old"))
    except OSError as error:
        raise BurnishError(f"Cannot write the bundle {path}: {error.strerror}. Choose another place.") from None


def check_destination(path: str | os.PathLike[str]) -> None:
    """Raises unless a bundle may be written there, so that a caller can ask before a long search."""
    folder = Path(path)
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        listed = {_MANIFEST, *_manifest(folder)["files"]}
    except (BurnishError, KeyError, TypeError):
        raise BurnishError(
            f"{path} exists, and is not a bundle that Burnish can replace. Choose another name."
        ) from None
    present = {file.relative_to(folder).as_posix() for file in folder.rglob("*") if not file.is_dir()}
    if strangers := present - listed:
        raise BurnishError(
            f"{path} holds {min(strangers)}, which is no part of the bundle. Move it, or save elsewhere."
        )


def read(path: str | os.PathLike[str]) -> tuple[Recipe, Report]:
    folder = Path(path)
    manifest = _manifest(folder)
    try:
        if manifest.pop("checksum") != _checksum(_json(manifest)):
            raise ValueError(f"{_MANIFEST} has changed")
        files = {name: _verified(folder, name, checksum) for name, checksum in manifest["files"].items()}
        recipe = _with_kernels(
            decode(manifest["recipe"], Recipe), lambda each: replace(each, source=files[each.source])
        )
        return recipe, decode(json.loads(files[_REPORT]), Report)
    except (OSError, ValueError, KeyError, TypeError, AttributeError, BurnishError) as error:
        raise _damaged(folder, error) from None


def _files(recipe: Recipe, report: Report) -> dict[str, str]:
    """In the manifest, each kernel has the name of its file in place of its source."""
    names = {
        kernel: f"kernels/{number}_{re.sub(r'[^A-Za-z0-9_]', '', kernel.name)[:80]}.{_SUFFIXES[kernel.language]}"
        for number, kernel in enumerate(recipe.kernels)
    }
    files = {name: kernel.source for kernel, name in names.items()} | dict(_listings(recipe))
    files[_REPORT] = _json(encode(report))
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "files": {name: _checksum(text) for name, text in files.items()},
        "recipe": encode(_with_kernels(recipe, lambda kernel: replace(kernel, source=names[kernel]))),
    }
    return files | {_MANIFEST: _json(manifest | {"checksum": _checksum(_json(manifest))})}


def _listings(recipe: Recipe) -> Iterator[tuple[str, str]]:
    """For people to read. Loading takes the plans from the manifest."""
    for number, graph in enumerate(recipe.graphs.values()):
        stages = zip(("prepare", "run"), hoist(graph.plan), strict=True) if recipe.frozen else [("run", graph.plan)]
        yield from ((f"plans/{number}_{stage}.py", show(plan)) for stage, plan in stages)


def _with_kernels(recipe: Recipe, change: Callable[[Kernel], Kernel]) -> Recipe:
    graphs = {}
    for key, graph in recipe.graphs.items():
        steps = (
            replace(step, kernel=change(step.kernel)) if isinstance(step, Launch) else step for step in graph.plan.steps
        )
        graphs[key] = replace(graph, plan=replace(graph.plan, steps=tuple(steps)))
    return replace(recipe, graphs=graphs)


def _swap(new: Path, folder: Path, old: Path) -> None:
    if folder.exists():
        folder.rename(old)
    try:
        new.rename(folder)
    except BaseException:
        if old.exists() and not folder.exists():
            old.rename(folder)
        raise


def _manifest(folder: Path) -> dict[str, Any]:
    foreign = BurnishError(f"{folder} is not a Burnish bundle. Give the folder that `save` or `--out` wrote.")
    if not folder.exists():
        raise BurnishError(f"There is no bundle at {folder}. Give the folder that `save` or `--out` wrote.")
    if not (folder / _MANIFEST).is_file():
        raise foreign
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise _damaged(folder, f"{_MANIFEST} cannot be read ({error})") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise foreign
    if manifest.get("version") not in _READABLE:
        raise BurnishError(
            f"The bundle {folder} has format {manifest.get('version')}, and this Burnish reads format {VERSION} "
            "and older. "
            "Upgrade Burnish, or optimise the model again."
        )
    return manifest


def _verified(folder: Path, name: str, checksum: str) -> str:
    file = folder / name
    if Path(name).is_absolute() or ".." in Path(name).parts or not file.is_file():
        raise ValueError(f"{name} is missing")
    found = file.read_bytes().decode(errors="replace")
    for text in (found, found.replace("\r\n", "\n")):  # version control may have changed the line ends
        if _checksum(text) == checksum:
            return text
    raise ValueError(f"{name} has changed")


def _damaged(folder: Path, fault: object) -> BurnishError:
    return BurnishError(f"The bundle {folder} is damaged: {fault}. Copy it afresh, or optimise the model again.")


def _json(data: Mapping[str, Any]) -> str:
    return json.dumps(data, indent=1, allow_nan=False) + "\n"


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
