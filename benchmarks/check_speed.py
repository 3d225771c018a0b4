"""How long a warm check takes, and whether a model that is timed against itself comes out even.

    python benchmarks/check_speed.py warm PROBLEMS SOLUTIONS [--device cuda] [--out results.json]
    python benchmarks/check_speed.py even PROBLEM... [--repeats 10] [--device cuda] [--out results.json]

`warm` checks each solution against the problem of the same name. The checker is warm: a process is waiting for the
solution. The problem is new to it, and compiling is left out: loading the solution, its first call, the baselines.
"""

from __future__ import annotations

import argparse
import json
import shlex
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from burnish.checker import Checker, Options
from burnish.pipeline import versions


def warm(checker: Checker, arguments: argparse.Namespace) -> dict[str, Any]:
    problems, solutions = arguments.paths
    paths, rows = sorted(solutions.glob("[!_]*.py"), key=lambda path: (len(path.name.split("_")[0]), path.name)), []
    options = Options(against=arguments.against)
    checker.check(problems / paths[-1].name, paths[-1], options)  # imports, libraries and the device's ceilings
    for path in paths:
        checker.forget()
        checker.wait_until_ready()
        found = checker.check(problems / path.name, path, options)
        row = {"problem": path.stem, "status": found.status, "reason": found.reason, "notes": found.notes}
        row |= {"seconds": found.seconds - found.compile_seconds, "compile_seconds": found.compile_seconds}
        rows.append(row | {"speedup": found.performance and found.performance.best.speedup.value})
        print(rows[-1], flush=True)
    seconds = [row["seconds"] for row in rows if row["status"] == "passed"]
    return {"passed": len(seconds), "median_seconds": statistics.median(seconds), "most": max(seconds), "rows": rows}


def even(checker: Checker, arguments: argparse.Namespace) -> dict[str, Any]:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for problem in arguments.paths:
            twin = Path(folder, problem.name)
            twin.write_bytes(problem.read_bytes() + b"\n\nModelNew = Model\n")
            for _ in range(arguments.repeats):
                found = checker.check(problem, twin, Options(against="eager"))
                if found.performance is None:
                    sys.exit(f"{problem}: {found.status}. {found.reason}")
                rows.append({"problem": problem.stem, "seconds": found.performance.seconds})
                rows[-1] |= vars(found.performance.best.speedup)
                print(rows[-1], flush=True)
    held = sum(row["low"] <= 1 <= row["high"] for row in rows)
    width = statistics.median(row["high"] / row["low"] - 1 for row in rows)
    return {"intervals": len(rows), "hold_one": held, "median_width": width, "rows": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["warm", "even"])
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--device")
    parser.add_argument("--against", default="best")
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--spares", type=int, default=1)
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    with Checker(arguments.device, arguments.spares) as checker:
        result = {"warm": warm, "even": even}[arguments.measure](checker, arguments)
    print({key: value for key, value in result.items() if key != "rows"})
    if arguments.out:
        words = sys.argv[: sys.argv.index("--out")] if "--out" in sys.argv else sys.argv[:1]
        words = [Path(word).name if word.startswith(("/", ".")) else word for word in words]
        setting = {"command": shlex.join(["python", *words]), "device": checker.device.name, "versions": versions()}
        arguments.out.write_text(json.dumps(setting | result, indent=1) + "\n")


if __name__ == "__main__":
    main()
