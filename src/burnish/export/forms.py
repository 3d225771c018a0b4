"""Puts the pieces of an export together, in the form that each consumer takes."""

from __future__ import annotations

import ast
import json
import keyword
import textwrap
from collections.abc import Iterator, Sequence
from importlib import resources

from burnish.core import source
from burnish.core.errors import BurnishError
from burnish.core.plan import digest
from burnish.exchange.listing import ATEN
from burnish.exchange.solution_file import quoted
from burnish.export.calls import call_text, foreign_class, results_text
from burnish.export.original import Original
from burnish.export.plans import Body, Operators, function, spec_text
from burnish.export.subject import Subject
from burnish.runtime import cpp

MARK = "# Written by `burnish export`."  # the first line, by which an earlier export is known

_MODEL = '''\
class Model(Prepared):
    """Takes its weights from modules or state dicts. They are frozen: for new values, make a new one."""

    def __init__(self, *sources):
        super().__init__(prepare(*[find_weight(weight, sources) for weight in WEIGHTS]))

    def forward({parameters}):
        return call(self.held(), {args}, {{{kwargs}}})'''

_LAYER = """\
class layers:
    class Model(torch.nn.Module):
        can_torch_compile = True
        has_backward = False

{forward}"""


def module(subject: Subject) -> str:
    return _file(subject, [], [_model(subject)])


def kernelbench_solution(subject: Subject, original: Original, problem: str) -> str:
    """It is built by the problem's own code, so the same seed gives it the same weights.

    KernelBench times it with gradients switched on, so its weights may ask for those.
    """
    solution = f"class ModelNew(problem.Model):\n{textwrap.indent(original.forward(), '    ')}"
    ending = [original.follower(may_need_gradients=True), f"problem = module_of({quoted(problem)})", solution]
    return _file(subject, ["texts", "follower"], ending)


def kernels_package(subject: Subject, original: Original | None) -> dict[str, str]:
    """The files, by their paths. With the original it has a layer for `kernelize` too."""
    if original is None:
        text = module(subject)
    elif kind := foreign_class(subject.runs[0].results):
        raise BurnishError(f"The model returns a {kind}, which a layer in its place would not. Leave out --model.")
    else:
        layer = _LAYER.format(forward=textwrap.indent(original.forward(), " " * 8))
        text = _file(subject, ["follower"], [_model(subject), original.follower(may_need_gradients=False), layer])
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


def _file(subject: Subject, carried: Sequence[str], ending: Sequence[str]) -> str:
    """`carried` names what the ending needs, beyond what every export carries."""
    recipe = subject.recipe
    symbols = {each.symbol: f"s{number}" for number, each in enumerate(recipe.contract.ranges)}
    operators = Operators(recipe.device, symbols)
    functions = [*_functions(subject, operators), call_text(subject, symbols)]
    languages = {kernel.language for kernel in recipe.kernels}
    builders = ["cpp_kernels"] * ("cpp" in languages) + ["texts", "triton_kernels"] * ("triton" in languages)
    imports, support = _carried(dict.fromkeys(["checks", "operators", "weights", *builders, *carried]))
    imports[:0] = ["import math"] * bool(symbols)  # for formulas over the sizes
    kernels = [f"{variable} = {expression}" for expression, variable in operators.kernels.items()]
    apart = 'check_apart = overlap_operator(f"{NAMESPACE}::check_apart")'
    own = [*_builders(subject), *kernels, *operators.definitions, apart, _weights(subject), *functions, *ending]
    versions = {
        name: str(subject.report.versions.get(name, "")) for name in {"torch", "triton"} & {"torch", *languages}
    }
    constants = [
        f'NAMESPACE = "burnish_{digest(support, own)[:12]}"',
        ATEN,
        f"warn_of_versions({ {name: version for name, version in sorted(versions.items()) if version}!r})",
    ]
    head = "\n".join([MARK, "# It needs no Burnish. Its model is at the end, below the kernels.", "", *imports])
    return "\n\n\n".join([head, *support, "\n".join(constants), *own]) + "\n"


def _functions(subject: Subject, operators: Operators) -> Iterator[str]:
    def outside_autocast(lines: list[str], always: bool) -> list[str]:
        """A plan spells out the casts that autocast made."""
        kinds = [kind for kind, dtype in subject.recipe.contract.autocast.items() if dtype or always]
        scopes = ", ".join(f"torch.autocast({kind!r}, enabled=False)" for kind in kinds)
        return [f"with {scopes}:", *(f"    {line}" for line in lines)] if kinds else lines

    body = Body(subject.prepare, operators)
    lines = outside_autocast([*body.lines()], always=True)
    yield function(f"prepare({', '.join(body.arguments)})", [*lines, "return results"])
    for number, run in enumerate(subject.runs):
        body = Body(run.plan, operators, run.held)
        parameters = ", ".join(["held", *body.arguments, *operators.symbols.values()])
        lines = outside_autocast([*body.lines()], always=False)
        yield function(f"run_{number}({parameters})", [*lines, f"return {results_text(run.results)}"])


def _builders(subject: Subject) -> Iterator[str]:
    device, languages = subject.recipe.device, {kernel.language for kernel in subject.recipe.kernels}
    if "cpp" in languages:
        headers = "".join(f"\n    {name!r}: {quoted(text)}," for name, text in cpp.headers().items())
        arch = device.arch if device.kind == "cpu" else ""
        yield f"cpp_kernels = CppKernels({arch!r}, {cpp.FLAGS!r}, {{{headers}\n}})"
    if "triton" in languages:
        yield f"triton_kernels = TritonKernels({device.arch!r}, {device.index:d})"


def _weights(subject: Subject) -> str:
    lines = [
        f"    Weight({paths!r}, {spec_text(spec, {})}{', is_written=True' * (paths in subject.written)}),"
        for paths, spec in subject.weights.items()
    ]
    return "\n".join(["WEIGHTS = [", *lines, "]"])


def _carried(names: Sequence[str] | dict[str, None]) -> tuple[list[str], list[str]]:
    """The imports of these modules of `carried`, and the text of each that follows them."""
    imports, texts = set[str](), []
    for name in names:
        text = resources.files("burnish.export.carried").joinpath(f"{name}.py").read_text(encoding="utf-8")
        found = [node for node in ast.parse(text).body if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in found:
            start = f"from {node.module} import" if isinstance(node, ast.ImportFrom) else "import"
            imports |= {f"{start} {alias.name}" for alias in node.names if not start.startswith("from burnish")}
        texts.append("\n".join(text.splitlines()[found[-1].end_lineno :]).strip())
    return sorted(imports, key=lambda line: (line.startswith("from"), line)), texts
