import textwrap

import pytest
import torch

PROBLEM = """\
import torch
from torch import nn

batch, width = 6, 32
shape = (width,)


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
{init}

    def forward(self, x):
{forward}


def get_init_inputs():
    return [shape[0]]


def get_inputs():
    return [torch.rand(batch, *shape)]
"""


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def written(tmp_path):
    """Writes a problem, or a solution of the same build, from the bodies of its two methods."""

    def write(name, forward, init="pass", head=""):
        bodies = {"init": _indented(init), "forward": _indented(forward)}
        text = head + PROBLEM.format(**bodies)
        path = tmp_path / f"{name}.py"
        path.write_text(text if name.startswith("problem") else text.replace("class Model", "class ModelNew"))
        return path

    return write


def _indented(body):
    return textwrap.indent(textwrap.dedent(body), " " * 8)
