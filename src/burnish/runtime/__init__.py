"""Runs plans: builds their kernels, plans their memory, and calls them with as little in between as possible."""

from burnish.runtime.executable import Executable
from burnish.runtime.graphs import graphable
from burnish.runtime.hoist import hoist
from burnish.runtime.kernels import Resources, build, missing_toolchain, resources, toolchain, warm_up
from burnish.runtime.triton_pool import cores

__all__ = [
    "Executable",
    "Resources",
    "build",
    "cores",
    "graphable",
    "hoist",
    "missing_toolchain",
    "resources",
    "toolchain",
    "warm_up",
]
