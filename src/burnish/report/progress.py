"""Shows what the pipeline is doing, on standard error."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from rich import progress as bars
from rich.console import Console
from rich.table import Column

from burnish.core.report import Listener, Progress

_SECONDS_BETWEEN_LINES = 5.0


@contextmanager
def progress_display(console: Console | None = None) -> Iterator[Listener]:
    """A bar for each stage on a terminal or in a notebook with widgets; elsewhere, a plain line now and then."""
    console = console or Console(stderr=True)
    can_redraw = find_spec("ipywidgets") if console.is_jupyter else console.is_interactive
    if not can_redraw:
        yield _Lines(console)
        return
    columns = (
        bars.TextColumn("{task.description:<8}", style="bold", markup=False),
        bars.BarColumn(bar_width=20),
        bars.TimeElapsedColumn(),
        bars.TextColumn("{task.fields[detail]}", markup=False, table_column=Column(no_wrap=True, ratio=1)),
    )
    # Drawing takes a core and the interpreter's lock from the code that is being timed, so it is rare.
    with bars.Progress(*columns, console=console, expand=True, refresh_per_second=1, transient=True) as display:
        yield _Bars(display)


class _Bars:
    def __init__(self, display: bars.Progress) -> None:
        self._display = display

    def __call__(self, news: Progress) -> None:
        tasks = self._display.tasks
        if tasks and tasks[-1].description == news.stage:
            task = tasks[-1].id
        else:
            if tasks:
                self._display.update(tasks[-1].id, total=1, completed=1, detail="")
            task = self._display.add_task(news.stage, total=None, detail=news.detail)
        total = None if news.fraction is None else 1
        self._display.update(task, total=total, completed=news.fraction, detail=news.detail)


class _Lines:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._start = self._shown = time.monotonic()
        self._stage = ""

    def __call__(self, news: Progress) -> None:
        now = time.monotonic()
        if news.stage == self._stage and now - self._shown < _SECONDS_BETWEEN_LINES:
            return
        self._stage, self._shown = news.stage, now
        fraction = "" if news.fraction is None else f" {news.fraction:.0%}"
        detail = f": {news.detail}" if news.detail else ""
        self._console.out(f"[{now - self._start:4.0f} s] {news.stage}{fraction}{detail}", highlight=False)
