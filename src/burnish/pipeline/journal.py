"""How far each run has got, in a file for `burnish report --watch`. A run never fails for want of one."""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import psutil

from burnish.core.codec import decode, encode
from burnish.core.errors import BurnishError
from burnish.core.home import home
from burnish.core.report import Listener, Progress, Report, SearchReport

_NEWS, _DRAFT, _ENDED = _SUFFIXES = ".json", ".draft", ".ended"  # the last is empty, and so needs no room on the disk
_NAMES = "[0-9]*-[0-9]*"  # when it began, and its process
_KEPT = 8  # of runs that have ended
_SECONDS_BETWEEN_WRITES = 1.0
_MOST_COST = 0.02  # of the search's time


@dataclass(frozen=True)
class Entry:
    """The latest state of a run."""

    model: str
    device: str
    started: float  # seconds since the epoch
    stage: str = "capture"
    detail: str = ""
    fraction: float | None = None
    seconds: float = 0.0
    searches: tuple[SearchReport, ...] = ()
    report: Report | None = None  # once it is done


class Journal:
    """Passes the news on, and notes it. News comes between measurements, so the writing disturbs none."""

    def __init__(self, model: str, device: str, listener: Listener | None) -> None:
        self._entry, self._listener = Entry(model, device, time.time()), listener
        self._name = f"{time.time_ns()}-{os.getpid()}"
        self._latest: dict[str, Progress] = {}  # by stage, the news that tells of candidates
        self._due = 0.0

    def __enter__(self) -> Self:
        with suppress(OSError, BurnishError):
            traces = {file.with_suffix(_NEWS) for file in _folder().glob(f"{_NAMES}.*")}  # some may have had no news
            for file in sorted((file for file in traces if not is_running(file)), reverse=True)[_KEPT:]:
                for suffix in _SUFFIXES:
                    file.with_suffix(suffix).unlink(missing_ok=True)
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(OSError, BurnishError):
            self._file(_ENDED).touch()

    def __call__(self, news: Progress) -> None:
        if self._listener:
            self._listener(news)
        if news.searches:
            self._latest[news.stage] = news
        # Outside the search, news is rare, and a long silence follows it.
        if news.stage != "search" or self._entry.stage != "search" or time.monotonic() >= self._due:
            self._write(news)

    def conclude(self, report: Report) -> None:
        self._entry, self._latest = replace(self._entry, report=report), {}
        self._write(Progress("done"))

    def _write(self, news: Progress) -> None:
        start = time.monotonic()
        with suppress(Exception):
            searches = tuple(one for each in self._latest.values() if each.searches for one in each.searches())
            entry = replace(self._entry, stage=news.stage, detail=news.detail, fraction=news.fraction)
            self._entry = replace(entry, seconds=time.time() - entry.started, searches=searches)
            draft = self._file(_DRAFT)
            draft.parent.mkdir(exist_ok=True)
            draft.write_text(json.dumps(encode(self._entry)))
            draft.replace(self._file(_NEWS))
        end = time.monotonic()
        self._due = end + max(_SECONDS_BETWEEN_WRITES, (end - start) / _MOST_COST)

    def _file(self, suffix: str) -> Path:
        return _folder() / f"{self._name}{suffix}"


def runs() -> list[Path]:
    """The files of the runs that use this `BURNISH_HOME`, the newest first."""
    return sorted(_folder().glob(_NAMES + _NEWS), reverse=True)


def is_running(file: Path) -> bool:
    """A run that was killed could not say so, and by now another process may have its number."""
    try:
        nanoseconds, number = map(int, file.stem.split("-"))
        process = psutil.Process(number)
        is_alive = process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= nanoseconds / 1e9 + 1
    except (psutil.Error, ValueError):
        return False
    return is_alive and not file.with_suffix(_ENDED).exists()


def read(file: Path) -> Entry:
    try:
        return decode(json.loads(file.read_bytes()), Entry)
    except (OSError, ValueError) as error:
        raise BurnishError(f"Cannot read the news of a run in {file}: {error}.") from None


def _folder() -> Path:
    return home() / "runs"
