"""An export in the form that each consumer takes."""

from __future__ import annotations

import json
import keyword
import textwrap

from burnish.core import source
from burnish.core.errors import BurnishError
from burnish.core.plan import digest
from burnish.exchange.solution_file import quoted
from burnish.export.assembly import file_text
from burnish.export.calls import foreign_class
from burnish.export.original import Original
from burnish.export.subject import Subject

_MODEL = '''\
class Model(Prepared):
    """Takes its weights from modules or state dicts. They are frozen: for new values, make a new one."""

    def __init__(self, *sources):
        super().__init__(frozen(prepare, WEIGHTS, sources))

    def forward({parameters}):
        return call(self.held(), {args}, {{{kwargs}}})'''

_LAYER = """\
class layers:
    class Model(torch.nn.Module):
        can_torch_compile = True
        has_backward = False

{forward}"""


def module(subject: Subject) -> str:
    return file_text(subject, [], [_model(subject)])


def kernelbench_solution(subject: Subject, original: Original, problem: str) -> str:
    """It is built by the problem's own code, so the same seed gives it the same weights.

    KernelBench times it with gradients switched on, so its weights may ask for those.
    """
    solution = f"class ModelNew(problem.Model):\n{textwrap.indent(original.forward(), '    ')}"
    ending = [original.follower(may_need_gradients=True), f"problem = module_of({quoted(problem)})", solution]
    return file_text(subject, ["texts", "follower"], ending)


def kernels_package(subject: Subject, original: Original | None) -> dict[str, str]:
    """The files, by their paths. With the original it has a layer for `kernelize` too."""
    if original is None:
        text = module(subject)
    elif kind := foreign_class(subject.runs[0].results):
        raise BurnishError(f"The model returns a {kind}, which a layer in its place would not. Leave out --model.")
    else:
        layer = _LAYER.format(forward=textwrap.indent(original.forward(), " " * 8))
        text = file_text(subject, ["follower"], [_model(subject), original.follower(may_need_gradients=False), layer])
    device = subject.recipe.device
    backend = "rocm" if device.is_amd else device.kind
    metadata = {
        "name": "burnish-export",
        "id": f"_burnish_export_{backend}_{digest(text)[:12]}",
        "version": 1,
        "license": "other",
        "python-depends": [],
        "backend": {"type": backend},
    }
    files = {"__init__.py": text, "metadata.json": json.dumps(metadata, indent=1) + "\n"}
    return {f"build/torch-{backend}/{name}": text for name, text in files.items()}


def notes(subject: Subject, original: Original | None) -> list[str]:
    """Where the export differs from what `burnish.load` gives."""
    recipe, found = subject.recipe, []
    if kind := foreign_class(subject.runs[0].results):
        found.append(f"A plain tuple or dict stands for the {kind} that the model returns.")
    if subject.libraries:
        found.append(f"It calls custom operators. Import what defines {' and '.join(subject.libraries)} first.")
    if any(graph.cuda_graph for graph in recipe.graphs.values()):
        found.append('The bundle replays a CUDA graph. For that, use torch.compile with mode="reduce-overhead".')
    if recipe.granted.tf32_matmul:
        found.append("Its kernels round as was asked for. The calls left to PyTorch use TF32 only if its flags permit.")
    if original and original.modes == [False]:
        found.append("The model computes something else in training mode, so that is refused. Call eval() first.")
    return found


def _model(subject: Subject) -> str:
    positional, keywords = subject.recipe.contract.arguments.items
    args = [f"arg{position}" for position in range(len(positional.items))]
    for key in keywords.keys:
        if not (key.isascii() and key.isidentifier()) or keyword.iskeyword(key) or key in ("self", "call", *args):
            raise BurnishError(f"The bundle cannot be exported: an argument is called {key!r}. Rename it.")
    parameters = ", ".join(["self", *args, *["*"] * bool(keywords.keys), *keywords.keys])
    kwargs = ", ".join(f"{key!r}: {key}" for key in keywords.keys)
    return _MODEL.format(parameters=parameters, args=source.group(args), kwargs=kwargs)
