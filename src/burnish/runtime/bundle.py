"""Recipes and their reports as a folder, with one entry for each device."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from burnish.core import folders
from burnish.core.bounds import MANIFEST_MIB, TooLarge, check_size, read_at_most
from burnish.core.codec import decode, encode
from burnish.core.errors import BurnishError
from burnish.core.plan import Kernel, Launch
from burnish.core.report import Report
from burnish.core.source import show
from burnish.quant import storage
from burnish.quant.layers import Packed
from burnish.runtime.hoist import hoist
from burnish.runtime.recipe import Recipe

FORMAT, VERSION = "burnish bundle", 6
# 2 added CUDA kernels, 3 precisions, 4 ranges, 5 binaries and further entries, and 6 arguments that are state,
# low-bit weights and training. Each new field has a default.
_READABLE = range(1, VERSION + 1)
_MANIFEST, _REPORT, _WEIGHTS = "manifest.json", "report.json", "weights.safetensors"
DECODER, PARTS = "decoder.json", ("step", "prefill")  # a folder with that file holds a bundle under each name
_SUFFIXES = {"cpp": "cpp", "cuda": "cu", "triton": "py"}
_BINARIES = "binaries/"
_TENSOR = re.compile(r"^\w+(\[.*\]) on \w+$")  # in an outline

Place = str | os.PathLike[str]


@dataclass(frozen=True)
class Binaries:
    """An entry's kernels, built for one kind of machine."""

    target: str  # such as "x86-64-v3" or "sm_90"
    needs: tuple[str, ...]  # all that a machine must have before any of them is loaded
    files: Mapping[str, Path]  # by the names that their loader knows


@dataclass(frozen=True)
class StoredWeights:
    """They may be gigabytes, so only those who use them verify them."""

    file: Path
    checksum: str

    def verified(self) -> Path:
        try:
            if _file_checksum(self.file) != self.checksum:
                raise ValueError(f"{self.file.name} has changed")
        except (OSError, ValueError) as error:
            raise _damaged(self.file.parent, error) from None
        return self.file


@dataclass(frozen=True)
class Entry:
    """What was tuned on one device."""

    recipe: Recipe
    report: Report
    binaries: tuple[Binaries, ...] = ()
    weights: StoredWeights | Mapping[str, Packed] | None = None  # quantised ones, read from a bundle or to be written

    @property
    def label(self) -> str:
        device = self.recipe.device
        return f"{device.name} ({device.arch}), torch {self.report.versions.get('torch')}"

    @property
    def dtypes(self) -> list[str]:
        """Of the model's parameters."""
        return sorted({what.partition("[")[0] for what in self.recipe.outline.values() if _TENSOR.match(what)})


def read(path: Place, device: str | None = None) -> tuple[Recipe, Report]:
    """Of the first entry, or of the one that `device` picks."""
    entry = pick(entries(path), device)
    return entry.recipe, entry.report


def entries(path: Place) -> tuple[Entry, ...]:
    """In the order in which they were added. It runs nothing of the bundle's, and needs none of its devices."""
    while True:
        before = _identity(folder := folders.standing(Path(path)))
        try:
            return _entries(folder)
        except BurnishError:
            if _identity(folders.standing(Path(path))) == before:  # or else a writer replaced it meanwhile
                raise


def pick(found: Iterable[Entry], device: str | None) -> Entry:
    return matching(found, device or "1")[0]


def matching(found: Iterable[Entry], device: str) -> list[Entry]:
    """By a number from 1, a kind ("cpu", "cuda"), an architecture ("sm_90") or a part of a label ("H100")."""
    numbered, wanted = list(enumerate(found, 1)), device.lower()
    named = [
        entry
        for number, entry in numbered
        if wanted in (str(number), entry.recipe.device.kind, str(entry.recipe.device), entry.recipe.device.arch)
    ]
    is_number = wanted.isdigit() and len(wanted) < 3
    if chosen := named or [entry for _, entry in numbered if wanted in entry.label.lower() and not is_number]:
        return chosen
    held = "; ".join(f"{number}: {entry.label}" for number, entry in numbered)
    raise BurnishError(f"The bundle has no plan for {device!r}. It holds {held}.")


def merged(contents: Iterable[Entry]) -> list[Entry]:
    """A later entry replaces one for the same device, dtypes and version of PyTorch. All must be for one model."""
    found = list(contents)
    for a, b in pairwise(found):
        check_same_model(a.recipe.outline, b.recipe.outline, f"The plans for {a.label} and for {b.label}")
    return list({(entry.label, frozenset(entry.recipe.outline.items())): entry for entry in found}.values())


def check_same_model(a: Mapping[str, str], b: Mapping[str, str], subject: str) -> None:
    """By their outlines. A model may have another dtype on each device."""
    ours, theirs = ({(path, _TENSOR.sub(r"\1", what)) for path, what in each.items()} for each in (a, b))
    if differing := ours ^ theirs:
        part = f"the layer or parameter {name}" if (name := min(differing)[0]) else "its class"
        raise BurnishError(f"{subject} are not of one model: they differ in {part}.")


def write(path: Place, recipe: Recipe, report: Report) -> None:
    """The folder appears whole or not at all. It may replace an empty folder, or a bundle that holds nothing else."""
    update(path, lambda: [Entry(recipe, report)])


def update(path: Place, contents: Callable[[], Iterable[Entry]]) -> None:
    """As `write`. No other writer comes between the call of `contents`, which may read the bundle, and the end."""
    try:
        with folders.replacing(Path(path).resolve()) as new:
            check_destination(path)
            found = tuple(contents())
            weights = [_write_weights(entry, new / _prefix(number)) for number, entry in enumerate(found)]
            for name, data in _files(found, weights).items():
                check_size(f"The bundle's {name}", len(data), MANIFEST_MIB)
                (new / name).parent.mkdir(parents=True, exist_ok=True)
                (new / name).write_bytes(data)
    except OSError as error:
        raise BurnishError(f"Cannot write the bundle {path}: {error.strerror}. Choose another place.") from None


def exists(path: Place) -> bool:
    return os.path.isfile(folders.standing(Path(path)) / _MANIFEST)  # noqa: PTH113  # Path's raises for a long name


def is_decoder(path: Place) -> bool:
    return os.path.isfile(folders.standing(Path(path)) / DECODER)  # noqa: PTH113


def check_destination(path: Place) -> None:
    """Raises unless a bundle may be written there, so that a caller can ask before a long search."""
    folder = Path(path)
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        return
    try:
        manifest = _manifest(folder)
        weights = (_prefix(number) + _WEIGHTS for number, each in enumerate(_records(manifest)) if "weights" in each)
        listed = {_MANIFEST, *manifest["files"], *weights}
    except (BurnishError, KeyError, TypeError):
        raise BurnishError(
            f"{path} exists, and is not a bundle that Burnish can replace. Choose another name."
        ) from None
    present = {file.relative_to(folder).as_posix() for file in folder.rglob("*") if not file.is_dir()}
    if strangers := present - listed:
        raise BurnishError(
            f"{path} holds {min(strangers)}, which is no part of the bundle. Move it, or save elsewhere."
        )


def _entries(folder: Path) -> tuple[Entry, ...]:
    manifest = _manifest(folder)
    try:
        if manifest.pop("checksum") != _checksum(_json(manifest)):
            raise ValueError(f"{_MANIFEST} has changed")
        files = {name: _verified(folder, name, checksum) for name, checksum in manifest["files"].items()}
        return tuple(_entry(each, _prefix(number), files, folder) for number, each in enumerate(_records(manifest)))
    except TooLarge:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, BurnishError) as error:
        raise _damaged(folder, error) from None


def _records(manifest: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [manifest, *manifest.get("others", ())]


def _entry(record: Mapping[str, Any], prefix: str, files: Mapping[str, bytes], folder: Path) -> Entry:
    def with_source(kernel: Kernel) -> Kernel:
        return replace(kernel, source=files[prefix + kernel.source].decode())

    def binaries(number: int, target: str, needs: tuple[str, ...]) -> Binaries:
        start = f"{prefix}{_BINARIES}{number}/"
        paths = {name.removeprefix(start): folder.absolute() / name for name in files if name.startswith(start)}
        return Binaries(target, needs, paths)

    built = decode(record.get("binaries", []), tuple[tuple[str, tuple[str, ...]], ...])
    return Entry(
        _with_kernels(decode(record["recipe"], Recipe), cache(with_source)),
        decode(json.loads(files[prefix + _REPORT]), Report),
        tuple(binaries(number, *terms) for number, terms in enumerate(built)),
        StoredWeights(folder.absolute() / prefix / _WEIGHTS, record["weights"]) if "weights" in record else None,
    )


def _write_weights(entry: Entry, folder: Path) -> dict[str, str]:
    """Returns what its record says of them."""
    if not entry.weights:
        return {}
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(entry.weights, StoredWeights):
        shutil.copyfile(entry.weights.verified(), folder / _WEIGHTS)
    else:
        storage.write(folder / _WEIGHTS, entry.weights)
    return {"weights": _file_checksum(folder / _WEIGHTS)}


def _files(contents: tuple[Entry, ...], weights: list[dict[str, str]]) -> dict[str, bytes]:
    """The first entry stands where the only one of an older format did."""
    files: dict[str, bytes] = {}
    records = []
    for number, entry in enumerate(contents):
        record, own = _stored(entry)
        records.append(record | weights[number])
        files |= {_prefix(number) + name: data for name, data in own.items()}
    checksums = {name: _checksum(data) for name, data in files.items()}
    manifest = {"format": FORMAT, "version": VERSION, "files": checksums, **records[0], "others": records[1:]}
    return files | {_MANIFEST: _json(manifest | {"checksum": _checksum(_json(manifest))})}


def _stored(entry: Entry) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Its part of the manifest, where each kernel has the name of its file in place of its source; and its files."""
    names = {
        kernel: f"kernels/{number}_{re.sub(r'[^A-Za-z0-9_]', '', kernel.name)[:80]}.{_SUFFIXES[kernel.language]}"
        for number, kernel in enumerate(entry.recipe.kernels)
    }
    texts = {name: kernel.source for kernel, name in names.items()} | dict(_listings(entry.recipe))
    files = {name: text.encode() for name, text in texts.items()} | {_REPORT: _json(encode(entry.report))}
    for number, built in enumerate(entry.binaries):
        files |= {f"{_BINARIES}{number}/{name}": file.read_bytes() for name, file in built.files.items()}
    recipe = _with_kernels(entry.recipe, lambda kernel: replace(kernel, source=names[kernel]))
    return {"recipe": encode(recipe), "binaries": [[each.target, each.needs] for each in entry.binaries]}, files


def _prefix(number: int) -> str:
    return f"entries/{number + 1}/" if number else ""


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


def _manifest(folder: Path) -> dict[str, Any]:
    foreign = BurnishError(f"{folder} is not a Burnish bundle. Give the folder that `save` or `--out` wrote.")
    if not folder.exists():
        raise BurnishError(f"There is no bundle at {folder}. Give the folder that `save` or `--out` wrote.")
    if is_decoder(folder):
        names = " or ".join(str(folder / name) for name in PARTS)
        raise BurnishError(f"{folder} holds a decoder, which has two plans. Give {names}.")
    if not (folder / _MANIFEST).is_file():
        raise foreign
    try:
        manifest = json.loads(read_at_most(folder / _MANIFEST, MANIFEST_MIB))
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


def _verified(folder: Path, name: str, checksum: str) -> bytes:
    file = folder / name
    if Path(name).is_absolute() or ".." in Path(name).parts or not file.is_file():
        raise ValueError(f"{name} is missing")
    found = read_at_most(file, MANIFEST_MIB)
    if _checksum(found) == checksum:
        return found
    # Version control may have changed the line ends. A binary is loaded from its file, so that must be right as it is.
    if _BINARIES not in name and _checksum(text := found.replace(b"\r\n", b"\n")) == checksum:
        return text
    raise ValueError(f"{name} has changed")


def _damaged(folder: Path, fault: object) -> BurnishError:
    return BurnishError(f"The bundle {folder} is damaged: {fault}. Copy it afresh, or optimise the model again.")


def _identity(folder: Path) -> tuple[int, int] | None:
    try:
        facts = folder.stat()
    except OSError:
        return None
    return facts.st_ino, facts.st_ctime_ns


def _json(data: Mapping[str, Any]) -> bytes:
    return (json.dumps(data, indent=1, allow_nan=False) + "\n").encode()


def _checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _file_checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
