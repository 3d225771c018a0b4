"""Ray reaches for addresses beyond loopback, so its tests run in a network of their own."""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from burnish.cli.app import app

# Every process in it ends with the first.
ENCLOSED = ["unshare", "-rn", "--pid", "--kill-child", "--mount-proc", "sh", "-c", 'ip link set lo up && "$@"', "sh"]


def test_on_two_nodes():
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs the ray extra")
    if not shutil.which("unshare") or subprocess.run([*ENCLOSED, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare, ip, and leave to make a network namespace")
    with tempfile.TemporaryDirectory() as home:  # short, for the sake of Ray's sockets
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        environment = os.environ | {
            "HOME": home,
            "TMPDIR": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PYTEST_ADDOPTS": "",  # with `-n` each worker would start a cluster, and `--ray auto` may join any
        }
        inside = [
            *ENCLOSED,
            sys.executable,
            "-m",
            "pytest",
            "-x",
            "--tb=short",
            "--durations=0",
            f"--basetemp={home}/t",
        ]
        status = subprocess.call([*inside, Path(__file__).with_name("two_nodes.py")], env=environment, timeout=1800)
    assert status == 0


@pytest.mark.parametrize("command", ["optimize", "bench"])
def test_without_the_extra_the_remedy_is_named(monkeypatch, command):
    monkeypatch.setitem(sys.modules, "ray", None)
    demo = Path(__file__).parents[2] / "examples/demo.py"
    target = demo if command == "optimize" else demo.parent
    refused = CliRunner().invoke(app, [command, str(target), "--device", "cpu", "--ray", "auto"])
    assert refused.exit_code == 2 and "pip install 'burnish[ray]'" in refused.stderr
