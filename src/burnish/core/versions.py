"""The versions that a result was measured with."""

import platform
from functools import cache
from importlib import metadata

import torch


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)} | _installed()
    return found | ({"cuda": torch.version.cuda} if torch.version.cuda else {})


@cache
def _installed() -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in ("burnish", "triton")}
    return {name: distribution.version for name, distribution in found.items() if distribution}
