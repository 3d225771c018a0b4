"""The commands that work on saved bundles."""

import typer

app = typer.Typer()
