"""Where Burnish keeps what it has measured and built."""

import os
from pathlib import Path

from burnish.core.errors import BurnishError


def home() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("BURNISH_HOME") or cache / "burnish").absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BurnishError(
            f"Cannot create {folder}: {error.strerror}. Set BURNISH_HOME to a writable folder."
        ) from None
    return folder
