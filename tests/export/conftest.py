import importlib.util
import os
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from functools import cache
from itertools import count

import pytest
import torch

from burnish import export, pipeline
from burnish.core.device import Device
from burnish.judge import Judge


@pytest.fixture(scope="session", autouse=True)
def private_extensions(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path_factory.mktemp("extensions")))
        yield


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield
    torch.compiler.reset()


@pytest.fixture(scope="package")
def optimized():
    """With each region's default kernel, and one pair of warm workers for each device."""
    with ExitStack() as workers:
        judges = cache(lambda device: workers.enter_context(Judge(Device.of(device))))

        def optimize(model, *args, kwargs=None, frozen=True, device="cpu", **options):
            with torch.no_grad():
                asked = pipeline.Options(0, frozen, "raise", force=True, **options)
                return pipeline.run(model, args, kwargs, asked, judge=judges(device))

        yield optimize


@pytest.fixture
def imported(tmp_path):
    numbers = count()

    def load(text):
        path = tmp_path / f"exported{next(numbers)}.py"
        path.write_text(text)
        module = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location(path.stem, path))
        spec.loader.exec_module(module)
        return module

    return load


@pytest.fixture
def exported(imported):
    """The module of an optimised model, or of another recipe in its place."""
    return lambda fast, recipe=None: imported(export.module(export.Subject(recipe or fast._recipe, fast.report)))


@pytest.fixture
def without_burnish(tmp_path):
    """Runs a script in `tmp_path`, in a process that cannot import Burnish."""

    def run(script, **environment):
        (tmp_path / "script.py").write_text("import sys\nsys.modules['burnish'] = None\n" + textwrap.dedent(script))
        options = {"cwd": tmp_path, "env": os.environ | environment, "capture_output": True, "text": True}
        done = subprocess.run([sys.executable, "script.py"], **options)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    return run
