"""Compiles Triton kernels, with no GPU.

Run as a script, it serves one JSON job a line. It imports neither PyTorch nor Burnish, so that it starts quickly.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

STARTS_EARLY = "# It is launched before the last kernel has ended."  # the last line of such a kernel
_SWITCHING = threading.RLock()
_BUILT = "built"
_BINARIES = (".cubin", ".hsaco")


class Job(NamedTuple):
    path: str
    name: str
    types: tuple[str, ...]  # of the parameters, such as "*fp32" and "i64"
    arch: str  # such as "sm_90" or "gfx942"
    warp: int  # its threads
    warps: int
    stages: int
    registers: int  # 0 for no limit
    cache: str  # the folder for Triton's cache


def load_module(path: str) -> ModuleType:
    module = ModuleType("burnish_kernel")
    module.__file__ = path
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


@contextlib.contextmanager
def caching_in(folder: str) -> Iterator[None]:
    """Inductor moves Triton's cache when it first runs, after which processes would miss each other's work."""
    from triton import knobs

    with _SWITCHING, knobs.cache.scope():
        knobs.cache.dir = folder
        yield


def compile_job(job: Job) -> Any:
    """Triton's `CompiledKernel`. What `built` gives for the job from now on, in any process."""
    import triton
    from triton.backends.compiler import GPUTarget

    backend, arch = ("hip", job.arch) if job.arch.startswith("gfx") else ("cuda", int(job.arch.removeprefix("sm_")))
    with caching_in(job.cache):
        compiled = triton.compile(_source(job), target=GPUTarget(backend, arch, job.warp), options=options(job))
        _index(job).put_group(_BUILT, compiled.metadata_group)
    return compiled


def built(job: Job) -> Any:
    """The very machine code that was last compiled for the job, if there is any.

    Triton's own key depends on the environment, which Inductor changes when it first runs. A process that looked
    there might compile again, while it holds the card, and run other code than was judged.
    """
    from triton.compiler import CompiledKernel

    with caching_in(job.cache):
        index = _index(job)
        files = index.get_group(_BUILT) or {}
    if all(any(name.endswith(suffix) for name in files) for suffix in (".json", _BINARIES)):
        return CompiledKernel(_source(job), files, index.key)
    return compile_job(job)


def _source(job: Job) -> Any:
    from triton.compiler import ASTSource

    function = getattr(load_module(job.path), job.name)
    if len(function.arg_names) != len(job.types):
        raise TypeError(f"it takes {len(function.arg_names)} arguments, and its launch gives {len(job.types)}")
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(job.types) if kind.startswith("*")}
    return ASTSource(function, dict(zip(function.arg_names, job.types, strict=True)), attrs=aligned)


def options(job: Job) -> dict[str, Any]:
    source = Path(job.path).read_bytes()
    return {
        "num_warps": job.warps,
        "num_stages": job.stages,
        "maxnreg": job.registers or None,
        "debug": b"device_assert" in source,
        "sanitize_overflow": False,
    } | ({"launch_pdl": True} if source.endswith(f"\n{STARTS_EARLY}\n".encode()) else {})


def _index(job: Job) -> Any:
    from triton.runtime import cache

    key = json.dumps([job, options(job), cache.triton_key()])  # the path is named after the source
    return cache.get_cache_manager(hashlib.sha256(key.encode()).hexdigest())


def explain(error: BaseException) -> str:
    """Triton wraps an error once for each function that it passes through. The innermost says the most."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip()[-600:]}"


def _build_launcher(compiled: Any, job: Job) -> None:
    """Triton compiles a C stub at a kernel's first launch. Where there is a driver, do it now, off the device."""
    from triton.backends.nvidia.driver import CudaLauncher, CudaUtils

    with contextlib.suppress(Exception), caching_in(job.cache):
        CudaUtils()
        CudaLauncher(compiled.src, compiled.metadata)


def _answer(job: Job) -> dict[str, Any]:
    try:
        compiled = compile_job(job)
    except Exception as error:
        return {"error": explain(error)}
    _build_launcher(compiled, job)
    binary = next(path for name, path in compiled.metadata_group.items() if name.endswith(_BINARIES))
    tensor_columns = getattr(compiled.metadata, "tmem_size", None) or 0
    return {"shared": compiled.metadata.shared, "tensor_columns": tensor_columns, "binary": binary}


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides; its end closes the pipe
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # what a compiler prints must not pass for an answer
        for line in sys.stdin:
            print(json.dumps(_answer(Job(*json.loads(line)))), file=answers, flush=True)


if __name__ == "__main__":
    serve()
