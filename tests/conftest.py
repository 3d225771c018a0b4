import os

import pytest
import torch

from burnish.judge import bubblewrap


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    os.environ["BURNISH_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["bubblewrap", "process"])
def isolation(request, monkeypatch):
    if request.param == "process":
        monkeypatch.setenv("BURNISH_BWRAP", "0")
    elif obstacle := bubblewrap.obstacle():
        pytest.skip(obstacle)
    return request.param
