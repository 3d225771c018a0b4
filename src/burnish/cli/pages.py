"""`burnish report`: finds what there is to show, and saves or serves its page."""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from burnish.cli import output
from burnish.cli.bench import results
from burnish.core.errors import BurnishError
from burnish.pipeline import journal
from burnish.report.page import Page, report_page, running_page, scoring_page, suite_page
from burnish.report.page.rendering import is_page
from burnish.report.suite import Suite
from burnish.report.watching import Edition, Server
from burnish.runtime import bundle


def save(source: Path | None, device: str | None, out: Path | None, as_json: bool) -> None:
    page = _page_of(source, device) if source else _latest_run().page()
    name = source.resolve().name.removesuffix(".json").removesuffix(".bundle") if source else "report"
    path = out or Path(f"{name}.html")
    output.check_writable(path)
    if source and source.resolve() in path.resolve().parents:
        raise BurnishError(f"{path} would lie in the bundle, which holds only its own files. Give --out another place.")
    if os.path.lexists(path) and not is_page(path):
        raise BurnishError(f"{path} holds something else, and is left as it is. Give --out a new name, or remove it.")
    output.write_text(path, page.html())
    output.show({"file": str(path)}, f"Wrote {path}. Open it in a browser.\n", as_json)


def watch(source: Path | None, device: str | None, port: int, as_json: bool) -> None:
    if source and _modified(source):
        _page_of(source, device)  # what is neither a bundle nor results will not become either
    with Server(partial(_latest, source, device, time.time()), port) as server, suppress(KeyboardInterrupt):
        output.show({"url": server.url}, f"Watching at {server.url} until Ctrl-C.\n", as_json)
        sys.stdout.flush()
        server.serve_forever()


def _page_of(source: Path, device: str | None) -> Page:
    if not (_modified(source) or bundle.exists(source)):
        raise BurnishError(f"There is no bundle or result file at {source}. Give what `save` or `--out` wrote.")
    if source.is_file():
        found = results.read(source)
        return suite_page(found) if isinstance(found, Suite) else scoring_page(found)
    entries = bundle.entries(source)
    shown = bundle.pick(entries, device)
    others = [
        f"The bundle also holds a plan for {entry.label}. `burnish report --device {number}` shows it."
        for number, entry in enumerate(entries, 1)
        if entry is not shown
    ]
    return report_page(replace(shown.report, notes=(*shown.report.notes, *others)), source.resolve().name)


def _latest(source: Path | None, device: str | None, since: float) -> Edition:
    """A bundle appears only when its search is over. Until then, a run with newer news stands in for it."""
    if source is None:
        return _latest_run()
    written = _modified(source)
    if not (written and source.is_file()):
        with suppress(BurnishError):
            return _latest_run(max(since, written))
    if not written:
        raise BurnishError(f"There is no {source} yet, and no search is running.")
    return Edition(written, partial(_page_of, source, device))


def _latest_run(since: float = 0.0) -> Edition:
    """The newest that is running, or else the newest that has had news since then."""
    runs = [(journal.is_running(file), file, _modified(file)) for file in journal.runs()]
    if not (runs := [(is_running, file, news) for is_running, file, news in runs if is_running or news > since]):
        raise BurnishError("No search has run with this BURNISH_HOME. Start `burnish optimize`, or name a bundle.")
    is_running, file, _ = latest = max(runs)
    return Edition(latest, lambda: running_page(journal.read(file), is_running))


def _modified(path: Path) -> float:
    """Zero if there is no such file."""
    try:
        return path.stat().st_mtime
    except OSError:
        return 0.0
