"""Installs the last commit outside the checkout, from a built wheel and from a git URL, and runs the demo's job.

Each goes into a new virtual environment. That borrows this one's PyTorch, and pip brings all else that Burnish
declares. The demo is optimised, saved, given binaries, and then checked where no compiler can be found.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from _results import Results

from burnish.core.device import Device

ROOT = Path(__file__).resolve().parents[1]


def run(*command, folder: Path, **changes: str) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"BURNISH_HOME": str(folder / "home"), **changes}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} ended with status {done.returncode}:\n{done.stderr}")
    return done.stdout


def installed(folder: Path, source: str) -> Path:
    """The folder of the new environment's programs."""
    run(sys.executable, "-m", "venv", "venv", folder=folder)
    torch, (packages,) = metadata.distribution("torch"), folder.glob("venv/lib/*/site-packages")
    (borrowed := folder / "borrowed").mkdir()
    for name in {file.parts[0] for file in torch.files or ()} - {".."}:
        (borrowed / name).symlink_to(torch.locate_file(name))
    (packages / "torch.pth").write_text(f"{borrowed}\n")
    run(folder / "venv/bin/pip", "install", "--quiet", source, folder=folder)
    return folder / "venv/bin"


def demo(folder: Path, programs: Path, budget: str) -> dict:
    where = run(programs / "python", "-c", "import burnish; print(burnish.__file__)", folder=folder)
    assert Path(where).is_relative_to(folder), where
    shutil.copy(ROOT / "examples/demo.py", folder)
    burnish, job = programs / "burnish", ("demo.py", "--device", "cpu", "--json")
    report = json.loads(run(burnish, "optimize", *job, "--budget", budget, "--out", "bundle", folder=folder))
    run(burnish, "bundle", "build", "bundle", folder=folder)
    bare = {"PATH": "", "CXX": "", "BURNISH_HOME": str(folder / "other home")}
    checked = json.loads(run(burnish, "bundle", "check", "bundle", *job, folder=folder, **bare))
    return {"winner": report["winner"], "kernels": len(report["kernels"]), "check": checked["verdict"]["status"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", default="20")
    parser.add_argument("--out", type=Path)
    asked = parser.parse_args()
    results = Results(asked.out, "install", Device.of("cpu"), {"budget": asked.budget}, [])
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        run("git", "clone", "--quiet", ROOT, "clone", folder=scratch)
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "./clone", folder=scratch)
        sources = {"wheel": str(next(scratch.glob("*.whl"))), "git URL": f"git+{(scratch / 'clone').as_uri()}"}
        for label, source in sources.items():
            (folder := scratch / label.split()[0]).mkdir()
            results.add(label, demo(folder, installed(folder, source), asked.budget))
            print(label, json.dumps(results[label]), flush=True)


if __name__ == "__main__":
    main()
