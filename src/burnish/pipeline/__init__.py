"""The line from a model to a faster model."""

from burnish.pipeline.line import run, versions
from burnish.pipeline.options import Options
from burnish.pipeline.profile import Entry, Profile, profile

__all__ = ["Entry", "Options", "Profile", "profile", "run", "versions"]
