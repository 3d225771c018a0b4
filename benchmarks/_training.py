"""What the benchmarks of training share: steps, their comparison, and cases that cannot end a run."""

import gc
import statistics
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib import metadata
from multiprocessing import get_context

import torch
from _results import Results
from torch import Tensor, nn

from burnish import pipeline
from burnish.core.device import Device
from burnish.core.errors import first_line
from burnish.judge import hold, interleave, peak_bytes, speedup
from burnish.judge.timing import Evictor, rounds
from burnish.pipeline.peaks import shown as shown_bytes
from burnish.runtime.graphs import held_bytes
from burnish.runtime.internals import drop_cublas_workspaces

_HEAD_START = 40  # evictions; a few milliseconds, in which the host queues a whole step


class Step:
    """A forward and a backward pass. It returns the results, then the gradients of the arguments and the weights.

    It has its own arguments and incoming gradients, since some of Liger's kernels write over theirs.
    """

    def __init__(self, call: Callable, args: Sequence[Tensor], weights: Iterable[Tensor]) -> None:
        self._call, self._args = call, [each.detach().clone().requires_grad_(each.requires_grad) for each in args]
        self._sources = [each for each in (*self._args, *weights) if each.requires_grad]
        self._incoming: list[Tensor] = []

    def __call__(self) -> tuple[Tensor, ...]:
        results = self._call(*self._args)
        results = (results,) if isinstance(results, Tensor) else results
        self._incoming = self._incoming or list(map(_incoming, results))
        gradients = torch.autograd.grad(results, self._sources, self._incoming)
        return *(each.detach() for each in results), *gradients


def _incoming(result: Tensor) -> Tensor:
    """A loss gets 1, as from `backward()`: Liger spares a pass for that. Others lie in memory as their result does."""
    if not result.ndim:
        return torch.ones_like(result)
    generator = torch.Generator(result.device).manual_seed(0)
    return torch.empty_like(result).copy_(torch.randn(result.shape, generator=generator, device=result.device))


class Sides:
    """Those that run and agree with eager. One that does not is left out, with its reason."""

    def __init__(self, eager: Step, device: Device, agreement: float) -> None:
        self._device, self._agreement, self._expected = device, agreement, eager()
        self._steps, self._distances, self._failures, self._facts = {"eager": eager}, {}, {}, {}
        self.peaks = {"eager": self._peak(eager)}

    def enter(self, name: str, make: Callable[[], Step]) -> None:
        with self._attempt(name):
            pooled, step = self._pooled(), make()
            pairs = zip(step(), self._expected, strict=True)
            self._distances[name] = distance = torch.stack([_distance(*pair) for pair in pairs]).max().item()
            if not distance <= self._agreement:
                raise ValueError(f"a result or a gradient is {distance:.2g} of its norm away from eager's")
            step(), step()  # CUDA graphs are recorded late
            self.peaks[name] = self._peak(step) + max(0, self._pooled() - pooled)
            self._steps[name] = step

    def enter_burnish(self, model: nn.Module, args: Sequence[Tensor], budget: str, **others) -> None:
        """It races eager alone there, and the compiled rivals here."""

        def make() -> Step:
            options = pipeline.Options(
                budget, on_miss="raise", against="eager", train=True, other_modes=False, **others
            )
            start = time.perf_counter()
            fast = pipeline.run(model, args, None, options)
            report = fast.report
            self._facts = {
                "tuning_seconds": time.perf_counter() - start,
                "winner": report.winner,
                "raced": {each.name: each.seconds for each in report.contenders},
                "kernels": len(report.kernels),
                "kernel_share": report.kernel_share,
                "left_to_pytorch": report.left_to_pytorch,
                "savings": [vars(each) for each in report.training.savings],
                "notes": report.notes,
                "rejections": [reason for region in report.regions for reason in region.rejections],
            }
            return Step(fast, args, model.parameters())

        for known in (self._steps, self.peaks, self._distances, self._failures):
            known.pop("burnish", None)
        self._facts = {}
        self.enter("burnish", make)

    def timed(self, seconds: float, on_device: bool = False) -> dict:
        """`on_device` adds the card's own time, for steps so short that the host may be what a caller waits for."""
        with hold(self._device):
            timings = interleave(self._steps, self._device, seconds)
        result = {"seconds": {name: each.seconds for name, each in timings.items()}}
        if ours := timings.pop("burnish", None):
            result["speedups"] = {name: vars(speedup(each, ours)) for name, each in timings.items()}
        if on_device and self._device.kind == "cuda":
            with self._attempt("the card's clock"), hold(self._device):
                busy = rounds(list(self._steps.values()), _busy_clock(self._device), seconds)
                result["device_seconds"] = {name: each.seconds for name, each in zip(self._steps, busy, strict=True)}
        facts = {"peak_bytes": self.peaks, "distances": self._distances, "failures": self._failures}
        return result | facts | self._facts

    @contextmanager
    def _attempt(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self._failures[name] = first_line(error)

    def _peak(self, step: Step) -> int:
        """Beside weights and arguments, gradients included; as the race measures it."""
        if self._device.kind == "cuda":
            drop_cublas_workspaces()
        return peak_bytes(step, self._device)

    def _pooled(self) -> int:
        if self._device.kind != "cuda":
            return 0
        gc.collect()
        torch.cuda.empty_cache()
        return held_bytes()


def _distance(found: Tensor, expected: Tensor) -> Tensor:
    return torch.dist(found.float(), expected.float()) / expected.float().norm()


def _busy_clock(device: Device) -> Callable[[Step, int], float]:
    evict = Evictor(device)

    def once(step: Step) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for _ in range(_HEAD_START):
            evict()
        start.record()
        step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    return lambda step, repeats: statistics.median(once(step) for _ in range(repeats))


def shown_sides(result: dict) -> str:
    parts = []
    for name, seconds in result["seconds"].items():
        busy = result.get("device_seconds", {}).get(name)
        on_card = f" ({1e3 * busy:.3f} on the card)" if busy else ""
        parts.append(f"{name} {1e3 * seconds:.3f} ms{on_card}, {shown_bytes(result['peak_bytes'][name])}")
    if result.get("winner", "burnish") != "burnish":
        parts.append(f"Burnish's side is PyTorch: {' '.join(result['notes'])}")
    return "; ".join([*parts, *(f"{name} failed: {reason}" for name, reason in result["failures"].items())])


def installed(*packages: str) -> list[str]:
    """A missing rival costs only its own side."""
    return [package for package in packages if any(metadata.distributions(name=package))]


def run_cases(names: Iterable[str], measure: Callable[[str], dict], results: Results, shown: Callable) -> None:
    """In another process, which is replaced after an error: it may have died, or broken its CUDA context.

    Cases that the file holds are not run again, unless something failed in them.
    """
    worker = None
    for name in names:
        if name not in results or _has_failed(results[name]):
            worker = worker or ProcessPoolExecutor(1, get_context("spawn"))
            try:
                result = worker.submit(measure, name).result()
            except Exception as error:
                traceback.print_exc()
                result = {"error": first_line(error)}
            results.add(name, result)
            if "error" in result:
                worker.shutdown()
                worker = None
        print(f"{name}: {results[name].get('error') or shown(results[name])}", flush=True)
    if worker:
        worker.shutdown()


def _has_failed(result: dict) -> bool:
    return bool(result.get("error") or result.get("failures"))
