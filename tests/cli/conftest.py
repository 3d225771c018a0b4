import pytest
from typer.testing import CliRunner

from burnish.cli.app import app

PROBLEM = """\
import torch

class Model(torch.nn.Module):
    "Größe"

    def __init__(self, width):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.randn(width))

    def forward(self, x):
        return (x * self.scale).softmax(-1)

def get_init_inputs():
    print("a line from the problem")
    return [50]

def get_inputs():
    return [torch.randn(30, 50)]
"""


@pytest.fixture
def problem(tmp_path):
    """Writes a problem file, after replacing a piece of its text."""

    def write(name="problem.py", old="", new="", encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(PROBLEM.replace(old, new).encode(encoding))
        return path

    return write


@pytest.fixture
def burnish():
    return lambda *words: CliRunner().invoke(app, list(map(str, words)))


@pytest.fixture
def refused(burnish):
    """Runs a command that must end with status 2 and one message, and returns that message."""

    def run(*words):
        result = burnish(*words)
        assert (result.exit_code, result.stdout) == (2, ""), result.stderr
        assert "Traceback" not in result.stderr
        (message,) = [line for line in result.stderr.splitlines() if line.startswith("burnish: ")]
        return message

    return run
