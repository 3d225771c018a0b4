"""Whether the judge passes what is right: each problem's reference against itself, and `torch.compile`'s output.

    python benchmarks/false_alarms.py FOLDER... [--device cuda] [--jobs 14] [--out FILE] [--seconds 480]

Models are in eval mode, and their weights are redrawn. Problems that FILE has already are skipped. Nothing is timed
against anything, so on a GPU only the problems that need much memory wait for the card; do not time others beside it.
"""

import argparse
import gc
import json
import multiprocessing
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch._inductor.codecache import PyCodeCache

from burnish import judge
from burnish.checker import ProblemFile
from burnish.checker.instance import Instance
from burnish.checker.source import Definition
from burnish.core.device import Device
from burnish.core.errors import first_line
from burnish.core.verdict import Verdict
from burnish.judge import memory
from burnish.judge.reference import weights_of
from burnish.pipeline.example import Example

Row = dict[str, Any]

SIDES = ("itself", "inductor")
LITTLE_MEMORY = 600 << 20  # bytes at eager's peak
MOST_CODE = 40_000  # characters kept of what Inductor wrote, when that is rejected


class RunOnce(ProblemFile):
    """Its models are all of one class, so what was compiled for one serves the next."""

    def define(self, sizes: Mapping[str, int]) -> Definition:
        if "definition" not in vars(self):
            self.definition = super().define(sizes)
        return self.definition


class Compiled(Exception):
    """Ends a call whose only purpose was to compile."""


@dataclass(eq=False)
class Inductor:
    """The default backend of `torch.compile`. While `is_dry`, what it has compiled does not run."""

    is_dry: bool

    def __call__(self, graph: Any, examples: Any) -> Callable[..., Any]:
        compiled = torch._dynamo.lookup_backend("inductor")(graph, examples)

        def run(*args: Any) -> Any:
            if self.is_dry:
                raise Compiled
            return compiled(*args)

        return run


@contextmanager
def stage(seconds: dict[str, float], name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[name] = round(seconds.get(name, 0.0) + time.perf_counter() - start, 3)


@torch.no_grad()
def examine(path: Path, device: Device, seed: int) -> Row:
    seconds: dict[str, float] = {}
    build = partial(Instance.build, RunOnce(path), {}, device, is_eval=True)
    torch.compiler.reset()
    earlier = len(PyCodeCache.modules)
    with judge.hold(device), stage(seconds, "build"):
        instance, is_large = parked(build, device)
    with stage(seconds, "compile"):
        compiler = warmed(instance.example, is_dry=is_large)
    with judge.hold(device) if is_large else nullcontext():
        verdicts = check(build() if is_large else instance, compiler, seed, seconds)
        if is_large:  # compiled code and cycles may keep the weights
            torch.compiler.reset()
            gc.collect()
        memory.release()
    if not is_large and any(verdict.reason == judge.TOO_LITTLE_MEMORY for verdict in verdicts.values()):
        with judge.hold(device):
            verdicts = check(instance, compiler, seed, seconds)
    row = {side: asdict(verdict) for side, verdict in verdicts.items()} | {"seconds": seconds, "is_large": is_large}
    if not all(verdict.passed for verdict in verdicts.values()):
        texts = [Path(module.__file__).read_text() for module in PyCodeCache.modules[earlier:]]
        code = "".join(text for text in texts if "def call(" in text)
        row |= {"operators": instance.operators, "code": code[:MOST_CODE]}
    return row


def parked(build: Callable[[], Instance], device: Device) -> tuple[Instance, bool]:
    """A problem, and whether it is large. The tensors of a large one have no memory, which compiling does not need."""
    if device.kind == "cpu":
        return build(), False
    torch.cuda.reset_peak_memory_stats()
    before, instance = torch.cuda.memory_allocated(), build()
    _ = instance.operators  # one eager call
    is_large = torch.cuda.max_memory_allocated() - before > LITTLE_MEMORY
    for tensor in (*instance.example.args, *weights_of(instance.example.model).values()) if is_large else ():
        if isinstance(tensor, torch.Tensor):
            tensor.untyped_storage().resize_(0)
    memory.release()
    return instance, is_large


def warmed(example: Example, is_dry: bool) -> Callable[..., Any]:
    """`torch.compile`, with the code for this model in its cache. A dry call must be one graph, or a part would run."""
    backend = Inductor(is_dry)
    compiler = partial(torch.compile, backend=backend, fullgraph=is_dry)
    try:
        compiler(example.model)(*example.args)
    except Compiled:
        pass
    except Exception:  # a graph break, or an error that the judge will see again
        torch.compiler.reset()
        compiler = partial(torch.compile, backend=backend)
    backend.is_dry = False
    return compiler


def check(instance: Instance, compiler: Callable[..., Any], seed: int, seconds: dict[str, float]) -> dict[str, Verdict]:
    model, args = instance.example.model, instance.example.args
    sides = dict(zip(SIDES, (model, compiler(model)), strict=True))
    with stage(seconds, "first call"), suppress(Exception):  # kernels are autotuned
        sides["inductor"](*args)
    with stage(seconds, "check"):
        return judge.check_callables(model, sides, args, redraw_weights=True, seed=seed)


def serve(connection: Connection, where: str, seed: int) -> None:
    """An error may have ruined the CUDA context, so it ends the process."""
    torch.set_num_threads(1)
    device, layers = Device.of(where), torch.nn.Sequential(torch.nn.Conv1d(4, 4, 1), torch.nn.Linear(4, 4)).to(where)
    judge.check_callables(layers, {"warm": lambda x: layers(x) * 2}, [torch.rand(4, 4, 4, device=where)])
    torch.compile(layers)(torch.rand(4, 4, 4, device=where))
    gc.freeze()  # so that collections, during which the card is held, are short
    with suppress(EOFError):
        while True:
            path = connection.recv()
            try:
                connection.send(examine(path, device, seed))
            except Exception as error:
                connection.send({"error": first_line(error)})
                return


def work(take: Callable[[], Path], keep: Callable[[Path, Row], None], options: argparse.Namespace, end: float) -> None:
    """Feeds one process, and replaces it when it dies."""
    context = multiprocessing.get_context("spawn")
    while True:
        ours, theirs = context.Pipe()
        process = context.Process(target=serve, args=(theirs, options.device, options.seed))
        process.start()
        theirs.close()
        try:
            row: Row = {}
            while "error" not in row:
                path = take()
                try:
                    ours.send(path)
                    if not ours.poll(max(0.0, end - time.monotonic())):
                        return
                    row = ours.recv()
                except (EOFError, OSError):
                    row = {"error": "the process died"}
                keep(path, row)
        except IndexError:
            return
        finally:
            process.kill()
            process.join()


def name_of(path: Path) -> str:
    return f"{path.parent.name}/{path.stem}"


def summary(rows: dict[str, Row]) -> str:
    lines = [f"{name}: {row['error']}" for name, row in rows.items() if "error" in row]
    for side in SIDES:
        verdicts = {name: row[side] for name, row in rows.items() if side in row}
        lines += [f"{name}, {side}: {v['status']}. {v['reason']}" for name, v in verdicts.items() if v["reason"]]
        lines.append(f"{side}: {dict(Counter(verdict['status'] for verdict in verdicts.values()))}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, help="of problem files, or single files")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("false_alarms.json"))
    parser.add_argument("--seconds", type=float, default=7 * 24 * 3600, help="stop after so long")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep-code", action="store_true", help="what Inductor wrote, where that is rejected")
    options = parser.parse_args()
    end = time.monotonic() + options.seconds
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the jobs have the cores
    paths = [path for item in options.folders for path in ([item] if item.is_file() else sorted(item.glob("*.py")))]
    if not paths:
        parser.error("there are no problem files there")
    rows = json.loads(options.out.read_text())["problems"] if options.out.exists() else {}
    waiting = deque(path for path in paths if "error" in rows.get(name_of(path), ["error"]))
    folders = " ".join(item.name for item in options.folders)
    command = f"benchmarks/false_alarms.py {folders} --device {options.device} --seed {options.seed}"
    about = {"device": Device.of(options.device).name, "torch": torch.__version__, "command": command}
    lock, draft = threading.Lock(), options.out.with_suffix(".part")

    def keep(path: Path, row: Row) -> None:
        with lock:
            rows[name_of(path)] = row
            for kept in () if options.keep_code else rows.values():
                kept.pop("code", None)
            draft.write_text(json.dumps(about | {"problems": dict(sorted(rows.items()))}, indent=1) + "\n")
            draft.replace(options.out)

    # The last folders compile longest and the first fill the card, so half of the jobs start from each end.
    takers = [(waiting.pop, waiting.popleft)[job % 2] for job in range(min(options.jobs, len(waiting)))]
    threads = [threading.Thread(target=work, args=(take, keep, options, end)) for take in takers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    print(summary(rows), f"{sum(name_of(path) not in rows for path in paths)} of {len(paths)} not reached", sep="\n")


if __name__ == "__main__":
    main()
