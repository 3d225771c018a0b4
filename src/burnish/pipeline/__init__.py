"""The line from a model to a faster model."""

from burnish.pipeline.options import Options
from burnish.pipeline.profile import Entry, Profile

__all__ = ["Entry", "Options", "Profile"]
