"""The command line on a real Ray cluster. `test_cluster.py` runs this, in a network that has only loopback."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from unittest.mock import patch

import psutil
import pytest

from burnish.core.errors import BurnishError
from burnish.search import cluster

if [name for name, link in psutil.net_if_stats().items() if link.isup] != ["lo"] or os.getpid() > 100:
    pytest.skip("Ray may start only inside the namespace of test_cluster.py", allow_module_level=True)

PROBLEM = """
import torch
from _sizes import WIDTH

class {name}(torch.nn.Module):
    def forward(self, x):
        return {result}

get_init_inputs = list

def get_inputs():
    return [torch.randn(8, WIDTH)]
"""


class Site:
    """Each node has a store of its own. To all but the command that is run, the user's folder looks empty."""

    def __init__(self, root):
        from ray.cluster_utils import Cluster

        self.root, self.user, self.cluster = root, root / "user", Cluster()
        self.user.mkdir()
        watchful = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
        self.add_node("head", include_dashboard=False, _system_config=watchful)
        self.address = self.cluster.address

    def add_node(self, name, environment=(), **terms):
        with patch.dict(os.environ, environment, BURNISH_HOME=str(self.root / name)):
            return self.cluster.add_node(node_ip_address="127.0.0.1", **terms)

    def kill(self, node):
        """All of its processes at once."""
        tops = [psutil.Process(each.process.pid) for kind in node.all_processes.values() for each in kind]
        for process in [each for top in tops for each in (top, *top.children(recursive=True))]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.cluster.remove_node(node, allow_graceful=False)

    def run_and_kill(self, name, *words):
        """With a second node, which dies as soon as it has built a kernel."""
        node, run = self.add_node(name), self.start(*words, "--ray", self.address)
        while not self.built(name):
            assert run.poll() is None, run.communicate()
            time.sleep(0.02)
        self.kill(node)
        return ended(run)

    def built(self, home):
        return {path.name for path in (self.root / home).glob("kernels/*.so")}

    def write(self, name, result, model="Model"):
        (path := self.root / "files" / name).parent.mkdir(parents=True, exist_ok=True)
        path.with_name("_sizes.py").write_text("WIDTH = 40")
        path.write_text(PROBLEM.format(name=model, result=result))
        return self.user / name

    def start(self, *words, home="home", device="cpu"):
        (self.root / "files").mkdir(exist_ok=True)
        seeing = ["unshare", "-m", "sh", "-c", 'mount --bind "$0/files" "$0/user" && exec "$@"', self.root]
        return subprocess.Popen(
            [*seeing, sys.executable, "-m", "burnish", *words, "--device", device, "--json"],
            env=os.environ | {"BURNISH_HOME": str(self.user / home)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("cluster"))
    yield site
    site.cluster.shutdown()


def ended(run, status=0):
    result, said = run.communicate()
    assert run.returncode == status and "Traceback" not in said, said
    return json.loads(result or "null"), said


def test_optimize_outlives_a_node(site):
    model = site.write("model.py", "(x * 2).exp().sort().values.tanh().sort().values.softmax(-1)")
    words = ["optimize", model, "--budget", "0", "--force"]
    spread, said = site.run_and_kill("second", *words)
    alone, _ = ended(site.start(*words, home="alone"))
    assert said.count("is lost") == 1
    assert spread["kernels"] == alone["kernels"] and len(spread["kernels"]) == 3
    assert site.built("head") == site.built("files/alone"), "the node that was left did it all"


def test_bench_outlives_a_node(site):
    for name in ("exp", "tanh"):
        site.write(f"suite/{name}.py", f"(x * 2).{name}()")
    folder = site.write("suite/broken.py", "1 / 0").parent
    found, said = site.run_and_kill("third", "bench", folder, "--budget", "0", "--force", "--live-sample", "0")
    assert "on each of 2 devices" in said and said.count("is lost") == 1
    results = {each["problem"]: each for each in found["suite"]["results"]}
    assert "ZeroDivisionError" in results.pop("broken")["failure"]
    assert [(each["failure"], each["kernels"]) for each in results.values()] == [("", 1)] * 2
    assert all({"eager", "burnish"} <= each["times"].keys() for each in results.values())
    assert site.address not in json.dumps(found) and "/tmp" not in json.dumps(found)


def test_solutions_are_scored_on_one_kind_of_device(site):
    site.add_node("odd", {"ATEN_CPU_CAPABILITY": "default"})
    folder = site.write("problems/twice.py", "x * 2").parent
    site.write("solutions/twice/right.py", "x + x", "ModelNew")
    site.write("solutions/twice/wrong.py", "x * x", "ModelNew")
    words = ["--solutions", site.user / "solutions", "--against", "eager", "--ray", site.address]
    found, said = ended(site.start("bench", folder, *words))
    assert "is left out: its device is of another kind (arch" in said
    statuses = {each["solution"]: each["status"] for each in found["suite"]["results"]}
    assert statuses == {"twice/right.py": "passed", "twice/wrong.py": "rejected"}


def test_a_node_whose_card_is_absent_is_named(site):
    site.add_node("no card", {"CUDA_VISIBLE_DEVICES": "99"}, num_gpus=1, num_cpus=0)
    said = ended(site.start("bench", site.user, "--ray", "auto", device="cuda"), status=2)[1]
    assert "is left out: cuda is absent" in said and "no cuda device that can be used" in said


@pytest.mark.parametrize(("address", "cause"), [("local", "Give HOST:PORT"), ("127.0.0.1:1", "No Ray cluster answers")])
def test_a_bad_address_is_refused(address, cause):
    with pytest.raises(BurnishError, match=cause), cluster.places(address):
        pass
