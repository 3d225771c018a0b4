"""`burnish report`: finds what there is to show, and saves or serves its page."""

from __future__ import annotations

import os
import sys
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
    if source and source.exists():
        _page_of(source, device)  # what is neither a bundle nor results will not become either
    with Server(partial(_latest, source, device), port) as server, suppress(KeyboardInterrupt):
        output.show({"url": server.url}, f"Watching at {server.url} until Ctrl-C.\n", as_json)
        sys.stdout.flush()
        server.serve_forever()


def _page_of(source: Path, device: str | None) -> Page:
    if os.path.isfile(source):  # noqa: PTH113  # which does not raise for a name that is too long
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


def _latest(source: Path | None, device: str | None) -> Edition:
    """A bundle appears only when its search is over, so a search that is under way comes first."""
    if source is None:
        return _latest_run()
    if not source.is_file() and any(map(journal.is_running, journal.runs())):
        return _latest_run()
    try:
        state = source.stat()
    except OSError:
        raise BurnishError(f"There is no {source} yet, and no search is running.") from None
    return Edition((state.st_ino, state.st_mtime_ns), partial(_page_of, source, device))


def _latest_run() -> Edition:
    """The newest that is running, or else the newest of all."""
    for file in sorted(journal.runs(), key=journal.is_running, reverse=True):
        with suppress(FileNotFoundError):  # it has been pruned
            is_running = journal.is_running(file)
            version = file, file.stat().st_mtime_ns, is_running
            return Edition(version, lambda: running_page(journal.read(file), is_running))  # noqa: B023
    raise BurnishError("No search has run with this BURNISH_HOME. Start `burnish optimize`, or name a bundle.")
