"""A decoder's bundle: a folder with its limits, and an ordinary bundle for each of its two plans."""

from __future__ import annotations

import json
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from burnish.core import folders
from burnish.core.bounds import MANIFEST_MIB, read_at_most
from burnish.core.errors import BurnishError
from burnish.decode.limits import Limits
from burnish.runtime import bundle
from burnish.runtime.bundle import DECODER, PARTS, Place
from burnish.runtime.optimized import Optimized

FORMAT, VERSION = "burnish decoder", 1


def save(path: Place, limits: Limits, parts: Mapping[str, Optimized], binaries: bool, add: bool) -> None:
    folder = Path(path).resolve()
    try:
        with folders.replacing(folder) as new:
            check_destination(path)
            is_added = add and bundle.is_decoder(folder)
            for name in ("max_length", "kv_cache") if is_added else ():
                if (earlier := getattr(read_limits(path), name)) != getattr(limits, name):
                    raise BurnishError(f"{path} has {name}={earlier!r}, so this plan cannot join it.")
            for name, part in parts.items():
                if is_added:
                    shutil.copytree(folder / name, new / name)
                part.save(new / name, binaries=binaries, add=is_added)
            (new / DECODER).write_text(json.dumps({"format": FORMAT, "version": VERSION, **asdict(limits)}, indent=1))
    except OSError as error:
        raise BurnishError(f"Cannot write the bundle {path}: {error.strerror}. Choose another place.") from None


def check_destination(path: Place) -> None:
    """It may replace a bundle of either kind that holds nothing else."""
    folder = Path(path)
    if not bundle.is_decoder(folder):
        return bundle.check_destination(path)
    if strangers := {each.name for each in folder.iterdir()} - {DECODER, *PARTS}:
        raise BurnishError(
            f"{path} holds {min(strangers)}, which is no part of the bundle. Move it, or save elsewhere."
        )
    for name in PARTS:
        bundle.check_destination(folder / name)
    return None


def has_weights(path: Place) -> bool:
    """Whether all its plans bring quantised ones, so that the model need not be on their device."""
    return bundle.is_decoder(path) and all(each.weights for each in bundle.entries(Path(path) / PARTS[0]))


def read_limits(path: Place) -> Limits:
    if not bundle.is_decoder(path):
        raise BurnishError(f"There is no decoder's bundle at {path}. Give the folder that `save` or `--out` wrote.")
    try:
        record = json.loads(read_at_most(folders.standing(Path(path)) / DECODER, MANIFEST_MIB))
        kind, version = record.pop("format"), record.pop("version")
        if (kind, version) != (FORMAT, VERSION):
            raise BurnishError(
                f"{path} has the format {kind!r} {version}. Upgrade Burnish, or optimise the model again."
            )
        return Limits(**record)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise BurnishError(f"The bundle {path} is damaged: {DECODER} cannot be read ({error}).") from None
