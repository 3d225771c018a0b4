"""Reads what ran, and whose it was, from the events of a profiler's Chrome trace."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from burnish.core.assessment import Launched

Event = Mapping[str, Any]

# Prefixes for the names of spans around what the profiler cannot see for itself.
OWN, GENERATED, INTERPRETED = "burnish own ", "burnish generated ", "burnish interpreted "
FAILED = "burnish failed"  # a span that cancels the one around it

# Parts of kernels' names, mangled or not. They decide where no operator stands behind a launch, as in a CUDA graph.
LIBRARY_MARKS = (
    *("at::native", "at6native", "at::cuda", "at_cuda_detail", "pytorch_flash", "PyTorchMemEffAttention"),
    *("cublas", "cudnn", "nvjet_", "_xmma_", "ampere_sgemm", "cutlass_75_", "cutlass_80_", "cutlass3x_sm"),
)
_NAMESPACES = ("aten", "prims", "inductor", "quantized", "_quantized", "mkl", "mkldnn", "onednn")
_AUTOGRAD = ("autograd::", "torch::autograd::")  # spans around the nodes of a backward pass
_INDUCTOR = re.compile(r"triton_[a-z]{3}_fused")


def kernels(events: Sequence[Event]) -> list[Launched]:
    """Each launch on a GPU. Copies and fills by the driver count as PyTorch's."""
    operators = {event["args"].get("External id"): event["name"] for event in _of(events, "cpu_op")}
    graphs = {
        event["args"].get("correlation")
        for event in _of(events, "cuda_runtime", "cuda_driver")
        if "GraphLaunch" in event["name"]
    }
    launches = []
    for event in _of(events, "kernel", "gpu_memcpy", "gpu_memset"):
        name, args = event["name"], event["args"]
        name = "kernel" if name == "Kernel" else name  # the profiler writes it so, for TensorBoard's sake
        operator = operators.get(args.get("External id"), "")
        # Inductor puts a span of the same name around its launches. Code that was copied from its output has none.
        is_inductors = _INDUCTOR.match(name) and (operator == name or args.get("correlation") in graphs)
        is_librarys = _is_pytorchs(operator) or any(mark in name for mark in LIBRARY_MARKS)
        is_own = event["cat"] == "kernel" and not (is_inductors or is_librarys)
        registers, shared = args.get("registers per thread"), args.get("shared memory")
        launches.append(Launched(name, is_own, 1, event["dur"] / 1e6, registers, shared_bytes=shared))
    return launches


def calls(events: Sequence[Event]) -> list[Launched]:
    """Each outermost operator and each native call on a CPU. An own call's time leaves out what it handed on."""
    threads = defaultdict(list)
    for event in _of(events, "cpu_op", "user_annotation"):
        is_operator = "::" in event["name"] and not event["name"].startswith(_AUTOGRAD)
        if is_operator or event["name"].startswith((OWN, GENERATED, INTERPRETED, FAILED)):
            threads[event["tid"]].append(event)
    return [call for spans in threads.values() for call in _unnested(spans)]


def peak_bytes(events: Sequence[Event]) -> int:
    """The most that the CPU's allocator had handed out at one time."""
    changes = sorted((event for event in events if event.get("name") == "[memory]"), key=lambda event: event["ts"])
    return max(accumulate((event["args"]["Bytes"] for event in changes if not event["args"]["Device Type"]), initial=0))


def grouped(launches: Iterable[Launched]) -> tuple[Launched, ...]:
    """One entry for the launches that differ only in their times, the costliest first."""
    groups = defaultdict(list)
    for launch in launches:
        groups[replace(launch, seconds=None)].append(launch.seconds or 0.0)
    totals = [replace(kind, count=len(times), seconds=sum(times)) for kind, times in groups.items()]
    return tuple(sorted(totals, key=lambda total: -(total.seconds or 0.0)))


def own_share(launches: Sequence[Launched]) -> float | None:
    total = sum(launch.seconds or 0.0 for launch in launches)
    return sum(launch.seconds or 0.0 for launch in launches if launch.is_own) / total if total else None


def _unnested(spans: Sequence[Event]) -> Iterator[Launched]:
    around: list[Event] = []
    found: dict[int, tuple[str, float]] = {}
    failed: set[int] = set()
    for span in sorted(spans, key=lambda span: (span["ts"], -span["dur"])):
        while around and span["ts"] >= around[-1]["ts"] + around[-1]["dur"]:
            around.pop()
        if span["name"] == FAILED:
            failed |= {id(each) for each in around[-1:] if not _is_pytorchs(each["name"])}
            continue
        if around:
            name, microseconds = found[id(around[-1])]
            if _is_pytorchs(name) or name.startswith((GENERATED, INTERPRETED)):
                continue
            found[id(around[-1])] = name, microseconds - span["dur"]
        found[id(span)] = span["name"], span["dur"]
        around.append(span)
    for name, microseconds in (found[key] for key in found if key not in failed):
        bare = name.removeprefix(OWN).removeprefix(GENERATED).removeprefix(INTERPRETED)
        yield Launched(bare, not (_is_pytorchs(name) or name.startswith(GENERATED)), 1, max(microseconds, 0.0) / 1e6)


def _is_pytorchs(operator: str) -> bool:
    return operator.partition("::")[0] in _NAMESPACES


def _of(events: Sequence[Event], *categories: str) -> list[Event]:
    return [event for event in events if event.get("cat") in categories]
