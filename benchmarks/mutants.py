"""Mutation testing of the judge: small faults are put into the compiler's kernels, and `Trial.check` must find them.

    python benchmarks/mutants.py [--device cuda] [--count 225] [--seed 0] [--seconds S] [--out FILE]

A CPU runs C++ kernels, and Triton kernels in the interpreter; a GPU runs the Triton ones. Whether a mutant changes the
function is decided apart from the judge, in mutating/referee.py. Mutants that do not compile are not counted.
The exit status is 1 if fewer than 99% of those that change the function are rejected.
"""

import argparse
import itertools
import json
import math
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from queue import SimpleQueue

import torch
from mutating.edits import EDITS, Edit, edits
from mutating.referee import RUNS, Referee
from mutating.subjects import Subject, subjects

from burnish import runtime
from burnish.core.device import Device
from burnish.core.errors import BuildError
from burnish.core.plan import Kernel, Launch, Plan
from burnish.judge import Judge, Trial
from burnish.judge.fault import Fault
from burnish.judge.worker import Worker

PATIENCE = 20  # seconds
TARGET = 0.99


@dataclass(frozen=True)
class Mutant:
    subject: Subject
    kernel: Kernel
    edit: Edit

    @property
    def plan(self) -> Plan:
        kernel, plan = replace(self.kernel, source=self.edit.applied(self.kernel.source)), self.subject.plan
        steps = [
            replace(step, kernel=kernel) if isinstance(step, Launch) and step.kernel == self.kernel else step
            for step in plan.steps
        ]
        return replace(plan, steps=tuple(steps))

    def compiles(self) -> bool:
        try:
            runtime.build(self.plan, self.subject.problem.device)
        except BuildError:
            return False
        return True


def shuffled(originals: list[Subject], seed: int) -> Iterator[Mutant]:
    """All mutants. The kinds of fault take turns, so that a rare kind is not crowded out."""
    every = [Mutant(each, one, edit) for each in originals for one in each.plan.kernels for edit in edits(one.source)]
    random.Random(seed).shuffle(every)
    kinds = [[mutant for mutant in every if mutant.edit.kind == kind] for kind in EDITS]
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*kinds)))


def sample(originals: list[Subject], count: int, seed: int) -> list[Mutant]:
    chosen, rest = [], shuffled(originals, seed)
    with ThreadPoolExecutor(runtime.cores()) as threads:
        while batch := list(itertools.islice(rest, count - len(chosen))):
            chosen += itertools.compress(batch, threads.map(Mutant.compiles, batch))
    return chosen


class Court:
    """A judge and a referee, for one mutant at a time."""

    def __init__(self, device: Device) -> None:
        self._judge, self._referee = Judge(device, PATIENCE), Worker(Referee, device)
        self._trials: dict[str, Trial] = {}

    def close(self) -> None:
        self._judge.close()
        self._referee.stop()

    def trial(self, subject: Subject) -> Trial:
        if subject.name not in self._trials:
            self._trials[subject.name] = self._judge.trial(subject.problem, subject.inputs)
        return self._trials[subject.name]

    def hear(self, mutant: Mutant) -> dict:
        subject, edit = mutant.subject, mutant.edit
        verdict = self.trial(subject).check(mutant.plan)
        check = verdict.finding.check if verdict.finding else None
        change = "did not finish" if check == "time limit" else self._change(mutant)
        return {
            "function": subject.name,
            "language": subject.language,
            "kind": edit.kind,
            "diff": [f"@@ {mutant.kernel.name}, line {edit.line}", f"- {edit.old.strip()}", f"+ {edit.new.strip()}"],
            "status": verdict.status,
            "check": check,
            "reason": verdict.reason,
            "change": change,
        }

    def _change(self, mutant: Mutant) -> str | None:
        self._referee.wait_until_ready()
        subject = mutant.subject
        try:
            examples = [tensor.cpu() for tensor in subject.inputs]
            return self._referee.ask(Referee.change, subject.plan, mutant.plan, examples, seconds=RUNS * PATIENCE)
        except Fault as fault:
            return fault.account


def hear_all(device: Device, count: int, seed: int, jobs: int, deadline: float) -> list[dict]:
    courts: SimpleQueue[Court] = SimpleQueue()

    def hear(case: Subject | Mutant) -> dict:
        court = courts.get()
        try:
            if isinstance(case, Mutant):
                return court.hear(case) if time.perf_counter() < deadline else {}
            if not (verdict := court.trial(case).check(case.plan)).passed:
                raise SystemExit(f"The unmutated {case.language} kernel of {case.name} fails. {verdict.reason}")
            return {}
        finally:
            courts.put(court)

    with ExitStack() as stack:
        for _ in range(jobs):
            courts.put(court := Court(device))
            stack.callback(court.close)
        languages = ["cpp", "triton"] if device.kind == "cpu" else ["triton"]
        mutants = [each for language in languages for each in sample(subjects(language, device), count, seed)]
        originals = {(each.subject.name, each.subject.language): each.subject for each in mutants}
        threads = ThreadPoolExecutor(jobs)
        stack.callback(threads.shutdown, cancel_futures=True)
        return list(filter(None, threads.map(hear, [*originals.values(), *mutants])))


def summary(cases: list[dict]) -> dict:
    changed = [case for case in cases if case["change"]]
    caught = [case for case in changed if case["status"] == "rejected"]
    return {"mutants": len(cases), "change the function": len(changed), "of those rejected": len(caught)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--count", type=int, default=225, help="mutants in each language")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=max(1, runtime.cores() // 4), help="judges side by side")
    parser.add_argument("--seconds", type=float, default=math.inf, help="after which the rest are left out")
    parser.add_argument("--out", type=Path)
    flags, start = parser.parse_args(), time.perf_counter()
    torch.set_num_threads(1)
    device = Device.of(flags.device)

    cases = hear_all(device, flags.count, flags.seed, flags.jobs, start + flags.seconds)
    total = summary(cases)
    lists = {
        "survivors that change the function": [one for one in cases if one["change"] and one["status"] != "rejected"],
        "rejected, with no change found": [one for one in cases if not one["change"] and one["status"] == "rejected"],
        "survivors with no change found": [one for one in cases if not one["change"] and one["status"] != "rejected"],
    }
    results = {
        "command": f"python benchmarks/mutants.py --device {flags.device} --count {flags.count} --seed {flags.seed}",
        "device": device.name,
        "torch": torch.__version__,
        "seconds": round(time.perf_counter() - start),
        **total,
        **{
            f"by {key}": {name: summary([one for one in cases if one[key] == name]) for name in names}
            for key in ("language", "kind")
            for names in [sorted({one[key] for one in cases})]
        },
        "rejections by check": Counter(one["check"] for one in cases if one["status"] == "rejected"),
        **{
            title: [{key: value for key, value in one.items() if value} for one in some]
            for title, some in lists.items()
        },
    }
    if flags.out:
        flags.out.write_text(json.dumps(results, indent=1) + "\n")
    for title, some in lists.items():
        print(f"\n{len(some)} {title}")
        for one in some:
            print(f"  {one['function']}: {one['change'] or one['reason'] or one['kind']}", *one["diff"], sep="\n    ")
    print("\n" + ", ".join(f"{number} {what}" for what, number in total.items()), f"({results['seconds']} s)")
    return int(total["of those rejected"] < TARGET * total["change the function"])


if __name__ == "__main__":
    sys.exit(main())
