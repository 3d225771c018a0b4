"""The command line."""

from burnish.cli.app import main

__all__ = ["main"]
