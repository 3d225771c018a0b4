import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "mutants.py"


def test_mutants_of_the_compilers_kernels_are_rejected(device, tmp_path):
    flags = ["--device", device, "--count", "5", "--seed", "0", "--jobs", "1", "--out", tmp_path / "found.json"]
    done = subprocess.run([sys.executable, SCRIPT, *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads((tmp_path / "found.json").read_text())
    assert found["of those rejected"] == found["change the function"] >= found["mutants"] / 2 > 0
    assert not found["rejected, with no change found"]
