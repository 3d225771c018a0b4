"""The commands that look after the store."""

import typer

app = typer.Typer()
