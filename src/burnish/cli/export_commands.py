"""The command that writes a result for use without Burnish."""

import os
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from burnish.cli import flags, output
from burnish.cli.failures import reported
from burnish.core.errors import BurnishError

app = typer.Typer()


class Form(StrEnum):
    MODULE = "module"
    KERNELBENCH = "kernelbench"
    KERNELS = "kernels"


@app.command()
def export(
    out: Annotated[Path, typer.Option(help="The Python file, the package's folder, or the JSONL file.")],
    bundle: Annotated[Path | None, typer.Argument(metavar="[BUNDLE]", help="A frozen model's bundle.")] = None,
    form: Annotated[
        Form | None,
        typer.Option("--as", help="A module (default), a KernelBench solution, or a package for `kernels`."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="TARGET", help="What was optimised: a solution's problem file, or a package's layer."),
    ] = None,
    dtype: flags.Dtype = None,
    device: Annotated[str | None, typer.Option(help="Which of the bundle's devices. Default: its first.")] = None,
    kind: Annotated[
        list[str] | None, typer.Option(help="With no bundle: solution, repair or faster. Repeatable. Default: all.")
    ] = None,
    least_speedup: Annotated[
        float, typer.Option(min=0, help="With no bundle: over PyTorch. 1 leaves out slower solutions.")
    ] = 0,
    json: flags.Json = False,
) -> None:
    """Write a bundle as code that needs no Burnish; or with no bundle, the store as conversations to train on."""
    with reported(resumes=False):
        output.check_writable(out)
        if bundle is None:
            _refuse({"--as": form, "--model": model, "--dtype": dtype, "--device": device}, "needs a BUNDLE")
            answer = _conversations(out, kind, least_speedup)
        else:
            _refuse({"--kind": kind, "--least-speedup": least_speedup}, "is for the store, and takes no BUNDLE")
            _refuse({"--dtype": dtype and not model}, "needs --model")
            _refuse({"--model": model and form in (None, Form.MODULE)}, "needs --as kernelbench or --as kernels")
            with output.prints_aside():
                answer = _code(bundle, device, form or Form.MODULE, model, dtype, out)
        output.show(answer.data, answer.shown, json)


def _refuse(given: dict[str, object], fault: str) -> None:
    if flag := next((flag for flag, value in given.items() if value), None):
        raise BurnishError(f"{flag} {fault}.")


def _conversations(out: Path, kinds: Sequence[str] | None, least_speedup: float) -> output.Answer:
    from burnish.learning import export
    from burnish.search import Store

    with Store() as store:
        counts = export.write(export.conversations(store, kinds or export.KINDS, least_speedup), out)
    listed = ", ".join(f"{name} {count}" for name, count in counts.items()) or "the store has nothing to export"
    return output.Answer({"file": str(out), "conversations": counts}, f"Wrote {out}: {listed}.\n")


def _code(
    path: Path, device: str | None, form: Form, target: str | None, dtype: str | None, out: Path
) -> output.Answer:
    from burnish import export
    from burnish.cli import targets
    from burnish.report import text
    from burnish.runtime import bundle

    subject, original, problem = export.Subject(*bundle.read(path, device)), None, ""
    if target:
        request = targets.Request(target, targets.choose_device(str(subject.recipe.device)), dtype)
        problem = targets.problem_text(request)
        original = export.Original(targets.load(request).model, subject)
    if form == Form.KERNELS:
        files = {out / name: source for name, source in export.kernels_package(subject, original).items()}
    elif form == Form.MODULE:
        files = {out: export.module(subject)}
    elif original and problem:
        files = {out: export.kernelbench_solution(subject, original, problem)}
    else:
        raise BurnishError("A KernelBench solution is built on its problem. Give that file as --model.")
    _check_replaceable(next(iter(files)), export.MARK)
    for file, source in files.items():
        output.write_text(file, source)
    count, notes = len(subject.recipe.kernels), export.notes(subject, original)
    shown = [f"Wrote {out}, with {text.counted(count, 'kernel')} for {subject.recipe.device.arch}.", *notes, ""]
    return output.Answer({"files": list(map(str, files)), "kernels": count, "notes": notes}, "\n".join(shown))


def _check_replaceable(file: Path, mark: str) -> None:
    if os.path.lexists(file) and not (file.is_file() and file.read_bytes().startswith(mark.encode())):
        raise BurnishError(f"{file} is no earlier export, and is left as it is. Give --out a new name, or remove it.")
