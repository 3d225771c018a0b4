"""The command that writes a result for use without Burnish."""

import typer

app = typer.Typer()
