"""The commands that look after the store."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from burnish.cli import flags, output
from burnish.cli.failures import reported
from burnish.core.duration import seconds_of
from burnish.core.errors import BurnishError

if TYPE_CHECKING:
    from burnish.search import Store
    from burnish.search.upkeep import Entry

app = typer.Typer()
commands = typer.Typer(no_args_is_help=True)
app.add_typer(commands, name="store", help="List, prune and merge what Burnish has measured.")

_DAY = 86400
_KEY_SHOWN = 8
_SHAPES_SHOWN = 3


@commands.command("list")
def list_(
    store: Annotated[
        Path | None, typer.Argument(metavar="STORE", help="Another's file or folder. It is only read.")
    ] = None,
    limit: Annotated[int, typer.Option(min=0, help="Rows in the table, the last used first. --json has all.")] = 30,
    json: flags.Json = False,
) -> None:
    """Show what the store holds."""
    with reported(resumes=False):
        from burnish.report import text
        from burnish.search import Store, upkeep

        with Store.copy_of(_file(store)) if store else Store() as opened:
            entries, lessons, size = upkeep.entries(opened), len(opened.lessons()), _bytes(opened)
        outdated = sum(each.is_outdated for each in entries)
        line = f"{opened.path}, {text.size(size)}: {_counts(entries)}, {text.counted(lessons, 'lesson')}."
        line += f" Outdated, for `burnish store prune` to remove: {text.counted(outdated, 'region')}." * bool(outdated)
        _show({"store": str(opened.path), "bytes": size, "lessons": lessons}, entries, limit, line, json)


@commands.command()
def prune(
    keys: Annotated[
        list[str] | None, typer.Argument(metavar="KEY", help="Remove just these, even if they hold solutions.")
    ] = None,
    unused: Annotated[
        float | None, typer.Option(min=0, metavar="DAYS", help="Also measurements that were not used for so long.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would go, and remove nothing.")] = False,
    json: flags.Json = False,
) -> None:
    """Remove what another Burnish or PyTorch measured. Solutions and lessons stay."""
    with reported(resumes=False):
        if keys and unused is not None:
            raise BurnishError("--unused chooses what goes, and so do keys. Leave one out.")
        seconds = None if unused is None else seconds_of(unused * _DAY, "--unused")
        from burnish.report import text
        from burnish.search import Store, upkeep

        with Store() as store:
            before = _bytes(store)
            chosen = upkeep.named(store, keys) if keys else upkeep.stale(store, seconds)
            gone = chosen if dry_run else upkeep.prune(store, chosen)
            after = _bytes(store)
        sizes = f" The store took {text.size(before)}, and takes {text.size(after)}."
        line = f"Would remove {_counts(gone)}." if dry_run else f"Removed {_counts(gone)}.{sizes}"
        _show({"store": str(store.path), "bytes": after, "dry_run": dry_run}, gone, len(gone) * dry_run, line, json)


@commands.command()
def merge(
    source: Annotated[Path, typer.Argument(metavar="STORE", help="Its file or folder. It is left as it is.")],
    into: Annotated[Path | None, typer.Option(metavar="STORE", help="Default: the one that Burnish uses.")] = None,
    json: flags.Json = False,
) -> None:
    """Add what another store holds. A store is code: trust its source."""
    with reported(resumes=False):
        from burnish.report import text
        from burnish.search import Store, merging

        with Store.copy_of(_file(source)) as theirs, Store(into and _file(into)) as ours:
            merged = merging.merge(ours, theirs)
        counts = [text.counted(count, name.removesuffix("s")) for name, count in vars(merged).items()]
        output.show({"store": str(ours.path), **vars(merged)}, f"{ours.path} gained {', '.join(counts)}.\n", json)


def _file(store: Path) -> Path:
    return store / "store.sqlite" if store.is_dir() else store


def _bytes(store: "Store") -> int:
    return store.query("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")[0][0]


def _counts(entries: "Sequence[Entry]") -> str:
    from burnish.report.text import counted

    attempts, solutions = sum(each.attempts for each in entries), sum(each.solutions for each in entries)
    return f"{counted(len(entries), 'region')}, {counted(attempts, 'attempt')}, {counted(solutions, 'solution')}"


def _show(data: dict[str, Any], entries: "Sequence[Entry]", limit: int, line: str, as_json: bool) -> None:
    from rich.console import Group
    from rich.text import Text

    from burnish.report import text

    def row(entry: "Entry") -> list[str]:
        day = f"{datetime.fromtimestamp(entry.used):%Y-%m-%d}" if entry.used else text.ABSENT
        words = (
            entry.key[:_KEY_SHOWN],
            entry.device,
            text.operators(entry.ops),
            text.operators(entry.shapes, _SHAPES_SHOWN),
        )
        figures = str(entry.attempts), str(entry.solutions), text.times(entry.speedup)
        return [*map(text.printable, words), *figures, "outdated" if entry.is_outdated else day]

    headers = "Key", "Device", "Operators", "Inputs", ">Attempts", ">Solutions", ">Best", "Used"
    table = [text.table(headers, map(row, entries[:limit]))] if entries[:limit] else []
    more = [Text(f"and {len(entries) - limit} more")] if table and entries[limit:] else []
    output.show(data | {"entries": list(map(vars, entries))}, Group(*table, *more, Text(line)), as_json)
