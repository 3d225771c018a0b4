"""Burnish's own compiler: Triton for GPUs, vectorised C++ for CPUs."""

from burnish.compiler.arrange import arranged
from burnish.compiler.proposer import Compiler
from burnish.compiler.regions import assemble, partition

__all__ = ["Compiler", "arranged", "assemble", "partition"]
