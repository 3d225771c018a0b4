"""The file that holds the results of a suite: the optimiser's, or the scores of solutions."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from filelock import FileLock
from rich.console import RenderableType

from burnish.cli import output
from burnish.core.codec import decode, encode
from burnish.core.errors import BurnishError
from burnish.core.home import home
from burnish.core.plan import digest
from burnish.report import bench_table
from burnish.report.scoring import Scoresheet, marks
from burnish.report.scoring_tables import scoring_table
from burnish.report.suite import Suite, score

Results = TypeVar("Results", Suite, Scoresheet)


class _Kind(NamedTuple):
    format: str
    scores: Callable[[Any], object]
    table: Callable[[Any], RenderableType]


_KINDS: dict[type, _Kind] = {
    Suite: _Kind("burnish bench 1", score, bench_table),
    Scoresheet: _Kind("burnish solutions 1", marks, scoring_table),
}


def show(suite: Results, as_json: bool) -> None:
    output.show(document(suite), _KINDS[type(suite)].table(suite), as_json)


def document(suite: Results) -> dict[str, Any]:
    """The scores are for readers; Burnish always works them out anew."""
    kind = _KINDS[type(suite)]
    return {"format": kind.format, "scores": encode(kind.scores(suite)), "suite": encode(suite)}


def read(path: Path) -> Any:
    """A Suite or a Scoresheet."""
    try:
        data = json.loads(path.read_bytes())
        for container, kind in _KINDS.items():
            if data["format"] == kind.format:
                suite: object = decode(data["suite"], container)
                kind.scores(suite)  # a result without its times is damage too
                return suite
    except OSError as error:
        raise BurnishError(f"Cannot read {path}: {error.strerror}. Name a result file of `burnish bench`.") from None
    except (ValueError, KeyError, TypeError, ZeroDivisionError, BurnishError):
        pass
    raise BurnishError(
        f"{path} is damaged, or is not a result file of this Burnish, and is left as it is. Name another file."
    )


def add(path: Path, news: Results) -> Results:
    """Joins news to what the file holds, and returns the whole. Shards on one machine may share the file."""
    with FileLock(home() / f"bench-{digest(path.resolve())}.lock"):
        whole = join(read(path), news, path) if path.exists() else news
        output.write_json(path, document(whole))
    return whole


def join(suite: Results, news: Results, source: Path) -> Results:
    ours, theirs = asdict(suite.settings), asdict(news.settings)
    if type(suite) is not type(news):
        differences = ["with --solutions against without"]
    else:
        differences = [f"{key} {ours[key]} against {theirs[key]}" for key in ours if ours[key] != theirs[key]]
    if differences:
        raise BurnishError(
            f"{source} holds results of other settings ({'; '.join(differences)}), and is left as it is. "
            "Use the same settings, or another file."
        )
    return suite.joined(news)
