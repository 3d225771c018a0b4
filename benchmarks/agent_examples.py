"""Takes the solutions in examples/agents through the verbs, as a coding agent would, and records what they gain.

    python benchmarks/agent_examples.py FOLDER [--budget 20] [--out results.json]

It needs a GPU. FOLDER gets each example's task, bundle, store and log. The examples run side by side, and the card's
lock gives each timing the card alone.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

EXAMPLES = Path(__file__).parents[1] / "examples" / "agents"
# The operators of the region that each solution is for.
REGIONS = {
    "router": ["topk", "_softmax"],
    "messages": ["index", "mul", "zeros_like", "index_add", "relu"],
    "gru": ["gru"],
}


def burnish(folder: Path, *words: object) -> Any:
    command = [sys.executable, "-m", "burnish", *map(str, words), "--json"]
    with (folder / "log.txt").open("a") as log:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=log, env=os.environ | {"BURNISH_HOME": folder})
        log.write(done.stdout.decode())
    if done.returncode:
        raise RuntimeError(f"`burnish {words[0]}` ended with status {done.returncode}. See {log.name}.")
    return json.loads(done.stdout)


def route(name: str, folder: Path, budget: str) -> dict[str, Any]:
    folder.mkdir(parents=True)
    run, task = partial(burnish, folder), folder / "task"
    target, solution = (EXAMPLES / name / "model.py", "--budget", budget), EXAMPLES / name / "solution.py"
    (region,) = [each for each in run("regions", *target)["regions"] if list(each["ops"]) == REGIONS[name]]
    run("task", *target, region["name"], "--out", task)
    judged = run("submit", task, solution, "--author", "model-written")
    report = run("assemble", *target, "--out", folder / "bundle")
    seconds = {each["name"]: each["seconds"] for each in report["contenders"] if each["seconds"]}
    before = min(time for contender, time in seconds.items() if contender != "burnish")
    print(f"{name}: the region gains {judged['gain']:.2f}x, the model {before / seconds['burnish']:.2f}x", flush=True)
    del report["kernels"]  # their whole source
    return {"region": region, "submitted": judged, "model_gain": before / seconds["burnish"], "report": report}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--budget", default="20", help="of the compiler's search")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    with ThreadPoolExecutor(len(REGIONS)) as threads:
        results = threads.map(lambda name: route(name, arguments.folder.absolute() / name, arguments.budget), REGIONS)
        examples = dict(zip(REGIONS, results, strict=True))
    if arguments.out:
        command = f"python benchmarks/agent_examples.py FOLDER --budget {arguments.budget}"
        arguments.out.write_text(json.dumps({"command": command, "examples": examples}, indent=1) + "\n")


if __name__ == "__main__":
    main()
