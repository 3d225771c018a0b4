"""Puts what every export has into one file: the carried code, the kernels, their operators and the plans."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from importlib import resources

from burnish.core.plan import digest
from burnish.exchange.listing import ATEN
from burnish.exchange.solution_file import quoted
from burnish.export.calls import call_text, results_text
from burnish.export.plans import Body, Operators, function, spec_text
from burnish.export.subject import Subject
from burnish.runtime import cpp

MARK = "# Written by `burnish export`."  # the first line, by which an earlier export is known


def file_text(subject: Subject, carried: Sequence[str], ending: Sequence[str]) -> str:
    """`carried` names what the ending needs, beyond what every export carries."""
    recipe = subject.recipe
    symbols = {each.symbol: f"s{number}" for number, each in enumerate(recipe.contract.ranges)}
    operators = Operators(recipe.device, symbols)
    functions = [*_functions(subject, operators), call_text(subject, symbols)]
    languages = {kernel.language for kernel in recipe.kernels}
    builders = ["cpp_kernels"] * ("cpp" in languages) + ["texts", "triton_kernels"] * ("triton" in languages)
    imports, support = _carried(["checks", "operators", "weights", *builders, *carried])
    imports[:0] = ["import math"] * any("math." in text for text in functions)
    kernels = [f"{variable} = {expression}" for expression, variable in operators.kernels.items()]
    apart = 'check_apart = overlap_operator(f"{NAMESPACE}::check_apart")'
    own = [*_builders(subject), *kernels, *operators.definitions, apart, _weights(subject), *functions, *ending]
    needed = ["torch", *["triton"] * ("triton" in languages)]
    versions = {name: version for name, version in subject.report.versions.items() if name in needed}
    constants = [f'NAMESPACE = "burnish_{digest(support, own)[:12]}"', ATEN, f"warn_of_versions({versions!r})"]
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


def _carried(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """The imports of these modules of `carried`, and the text of each that follows them."""
    imports, texts = set[str](), []
    for name in dict.fromkeys(names):
        text = resources.files("burnish.export.carried").joinpath(f"{name}.py").read_text(encoding="utf-8")
        found = [node for node in ast.parse(text).body if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in found:
            start = f"from {node.module} import" if isinstance(node, ast.ImportFrom) else "import"
            imports |= {f"{start} {alias.name}" for alias in node.names if not start.startswith("from burnish")}
        texts.append("\n".join(text.splitlines()[found[-1].end_lineno :]).strip())
    return sorted(imports, key=lambda line: (line.startswith("from"), line)), texts
