"""The file that holds a suite's results."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock

from burnish.cli import output
from burnish.core.codec import decode, encode
from burnish.core.errors import BurnishError
from burnish.core.home import home
from burnish.core.plan import digest
from burnish.report.suite import Suite, score

FORMAT = "burnish bench 1"


def document(suite: Suite) -> dict[str, Any]:
    """The scores are for readers; Burnish always works them out anew."""
    return {"format": FORMAT, "scores": encode(score(suite)), "suite": encode(suite)}


def read(path: Path) -> Suite:
    try:
        data = json.loads(path.read_bytes())
        if data["format"] == FORMAT:
            suite = decode(data["suite"], Suite)
            score(suite)  # a result without its times is damage too
            return suite
    except OSError as error:
        raise BurnishError(f"Cannot read {path}: {error.strerror}. Name a result file of `burnish bench`.") from None
    except (ValueError, KeyError, TypeError, ZeroDivisionError, BurnishError):
        pass
    raise BurnishError(
        f"{path} is damaged, or is not a result file of this Burnish, and is left as it is. Name another file."
    )


def add(path: Path, news: Suite) -> Suite:
    """Joins news to what the file holds, and returns the whole. Shards on one machine may share the file."""
    with FileLock(home() / f"bench-{digest(path.resolve())}.lock"):
        whole = join(read(path), news, path) if path.exists() else news
        output.write_json(path, document(whole))
    return whole


def join(suite: Suite, news: Suite, source: Path) -> Suite:
    ours, theirs = asdict(suite.settings), asdict(news.settings)
    if differences := [f"{key} {ours[key]} against {theirs[key]}" for key in ours if ours[key] != theirs[key]]:
        raise BurnishError(
            f"{source} holds results of other settings ({'; '.join(differences)}), and is left as it is. "
            "Use the same settings, or another file."
        )
    return suite.joined(news)
