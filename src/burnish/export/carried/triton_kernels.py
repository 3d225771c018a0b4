"""Builds and launches Triton kernels."""

import contextvars
import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from triton.compiler import ASTSource

from burnish.export.carried.checks import Unfit
from burnish.export.carried.operators import Kernel
from burnish.export.carried.texts import module_of


class TritonKernels:
    """Each is compiled for the types that it was checked with. Triton's JIT would choose by the values of the sizes."""

    def __init__(self, arch: str, index: int) -> None:
        self._arch, self._index = arch, index
        # Tensor descriptors need memory at each launch. The allocator is set in a context of ours, not the user's.
        self._context = contextvars.Context()
        self._context.run(triton.set_allocator, lambda size, *_: torch.empty(size, dtype=torch.uint8, device=index))

    def add(self, name: str, source: str, types: Sequence[str], **options: Any) -> Kernel:
        function = getattr(module_of(source), name)
        compiled = functools.cache(lambda: self._compile(function, types, options))

        def launch(grid: Sequence[int], tensors: Sequence[Tensor], sizes: Sequence[int]) -> None:
            if triton.knobs.runtime.interpret:
                function[grid](*tensors, *sizes)
                return
            with torch.cuda.device(self._index):
                self._context.copy().run(lambda: compiled()[grid](*tensors, *sizes))

        return launch

    def _compile(self, function: Any, types: Sequence[str], options: dict[str, Any]) -> Any:
        target = triton.runtime.driver.active.get_current_target()
        if (arch := f"sm_{target.arch}" if target.backend == "cuda" else target.arch) != self._arch:
            raise Unfit(f"The kernels are for {self._arch}, and this card is {arch}.")
        aligned = {(at,): [["tt.divisibility", 16]] for at, kind in enumerate(types) if kind.startswith("*")}
        source = ASTSource(function, dict(zip(function.arg_names, types, strict=True)), attrs=aligned)
        return triton.compile(source, target=target, options=options)
