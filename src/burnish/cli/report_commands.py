"""The command that shows a result as a page."""

import typer

app = typer.Typer()
