"""The command that shows a result as a page."""

import os
from pathlib import Path
from typing import Annotated

import typer

from burnish.cli.failures import reported
from burnish.core.errors import BurnishError

app = typer.Typer()


@app.command()
def report(
    source: Annotated[
        Path | None,
        typer.Argument(metavar="[BUNDLE]", help="A bundle, or a result file of `bench`. Default: the latest run."),
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Follow a running search, on 127.0.0.1.")] = False,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="For --watch. Default: any that is free.")] = None,
    device: Annotated[
        str | None, typer.Option(help="Which of a bundle's plans: its number, cpu, sm_90, H100. Default: the first.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The HTML file. Default: NAME.html, in this folder.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Say where the page is as JSON.")] = False,
) -> None:
    """Show a bundle, a benchmark or a running search as one page that needs no network."""
    with reported(resumes=False):
        if watch and out:
            raise BurnishError("--watch serves the page, and saves none. Leave out --out or --watch.")
        if port and not watch:
            raise BurnishError("--port is for --watch. Leave it out, or add --watch.")
        if device and not (source and os.path.isdir(source)):  # noqa: PTH112  # Path's raises for a long name
            raise BurnishError("--device picks one of a bundle's plans. Leave it out, or name a bundle.")
        from burnish.cli import pages

        if watch:
            pages.watch(source, device, port or 0, json)
        else:
            pages.save(source, device, out, json)
