"""The commands that work on saved bundles."""

import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from burnish.cli import flags, output
from burnish.cli.failures import STATUSES, reported
from burnish.cli.subject import Subject
from burnish.core.errors import BurnishError

app = typer.Typer()
commands = typer.Typer(no_args_is_help=True)
app.add_typer(commands, name="bundle", help="Check, tune, build and merge bundles, to ship them to other machines.")

Bundle = Annotated[Path, typer.Argument(metavar="BUNDLE", help="The folder that `save` or `--out` wrote.")]
Out = Annotated[Path | None, typer.Option(help="Save the result in this folder, and leave the bundle as it is.")]


@commands.command("list")
def list_(path: Bundle, json: flags.Json = False) -> None:
    """Show the devices that a bundle has plans and binaries for."""
    with reported(resumes=False):
        _list(path, json)


@commands.command()
def check(
    path: Bundle,
    target: flags.Target,
    dtype: flags.Dtype = None,
    batch: flags.Batch = None,
    sequence: flags.Sequence = None,
    image: flags.Image = None,
    device: flags.Device = None,
    json: flags.Json = False,
) -> None:
    """Judge a bundle against its model, on this machine."""
    with reported(resumes=False):
        from burnish.cli import targets
        from burnish.core.codec import encode
        from burnish.core.verdict import Verdict
        from burnish.engines.loading import joined
        from burnish.report import text
        from burnish.runtime import bundle

        bundle.entries(path)  # a bad one is refused before the model is loaded
        request = Subject(target, dtype=dtype, batch=batch, sequence=sequence, image=image, device=device).request()
        with output.prints_aside():
            loaded = joined(path, *targets.load(request), device=None, check=True)
        verdict = loaded.verdict or Verdict("passed")
        lines = [f"The plan for {loaded.entry.label}."]
        lines += loaded.fast.report.notes[-1:] if loaded.verdict else ["It is eager PyTorch, which needs no check."]
        if verdict.passed and verdict.error is not None:
            errors = text.error(verdict.error), text.error(verdict.reference_error)
            lines.append("Its error against float64 is {}, and eager's is {}.".format(*errors))
        data = {"plan": loaded.entry.label, "differences": loaded.differences, "verdict": encode(verdict)}
        output.show(data, text.printable("\n".join(lines)) + "\n", json)
        sys.exit(STATUSES[verdict.status])


@commands.command()
def tune(
    path: Bundle,
    target: flags.Target,
    budget: flags.Budget = flags.BUDGET,
    dtype: flags.Dtype = None,
    batch: flags.Batch = None,
    sequence: flags.Sequence = None,
    image: flags.Image = None,
    device: flags.Device = None,
    out: Out = None,
    json: flags.Json = False,
) -> None:
    """Optimise the model again with the bundle's options, and add the plan for this machine."""
    with reported():
        from burnish import pipeline
        from burnish.cli import targets
        from burnish.cli.commands import check_bundle, concluded
        from burnish.pipeline.retuning import options_of
        from burnish.report import progress_display
        from burnish.runtime import bundle

        earlier = bundle.entries(path)
        check_bundle(out or path)
        request = Subject(target, dtype=dtype, batch=batch, sequence=sequence, image=image, device=device).request()
        with output.prints_aside():
            example = targets.load(request)
            options = options_of(path, *example, budget)
            output.say(f"Optimising {target} on {request.device}, with the options of {path}.")
            with progress_display() as listener:
                fast = pipeline.run(*example, options, listener)
        if out:
            bundle.update(out, lambda: bundle.entries(path))
        fast.save(out or path, add=True)
        has_binaries = any(entry.binaries for entry in earlier)
        output.say(f"Added to {out or path}." + " `burnish bundle build` gives it binaries too." * has_binaries)
        answer = concluded(fast, None)
        output.show(answer.data, answer.shown, json)
        sys.exit(answer.status)


@commands.command()
def build(path: Bundle, out: Out = None, json: flags.Json = False) -> None:
    """Put built kernels into a bundle, so that loading it needs no compiler."""
    with reported(resumes=False), tempfile.TemporaryDirectory() as scratch:
        from burnish.runtime import binaries, bundle

        def built() -> list[bundle.Entry]:
            entries, obstacles = list(bundle.entries(path)), []
            for number, entry in enumerate(entries):
                try:
                    entries[number] = binaries.with_binaries(entry, Path(scratch, str(number)))
                except BurnishError as obstacle:
                    obstacles.append(f"Nothing was built for {entry.label}: {obstacle}")
            if len(obstacles) == len(entries):
                raise BurnishError("\n".join(obstacles))
            for line in obstacles:
                output.say(line)
            return entries

        bundle.entries(path)  # a wrong path is refused before any folder is made
        bundle.update(out or path, built)
        _list(out or path, json)


@commands.command()
def merge(
    paths: Annotated[list[Path], typer.Argument(metavar="BUNDLE...", help="Of one model. Later ones take precedence.")],
    out: Annotated[Path, typer.Option(help="The folder of the merged bundle. It may be one of them.")],
    json: flags.Json = False,
) -> None:
    """Join bundles from several devices into one."""
    with reported(resumes=False):
        from burnish.runtime import bundle

        bundle.update(out, lambda: bundle.merged(entry for path in paths for entry in bundle.entries(path)))
        _list(out, json)


def _list(path: Path, as_json: bool) -> None:
    from burnish.report import text
    from burnish.runtime import bundle

    data, rows = [], []
    for number, entry in enumerate(bundle.entries(path), 1):
        report, targets = entry.report, [each.target for each in entry.binaries]
        speedup, kernels = report.speedup.value if report.speedup else None, len(entry.recipe.kernels)
        facts = {"device": entry.recipe.device.name, "arch": entry.recipe.device.arch, "versions": report.versions}
        facts |= {"dtypes": entry.dtypes}
        data.append(facts | {"winner": report.winner, "speedup": speedup, "kernels": kernels, "binaries": targets})
        dtypes, built = (", ".join(names) or text.ABSENT for names in (entry.dtypes, targets))
        cells = number, entry.label, dtypes, report.winner, text.times(speedup), kernels, built
        rows.append([text.printable(str(cell)) for cell in cells])
    headers = ("", "tuned on", "weights", "winner", ">speed-up", ">kernels", "binaries")
    output.show({"entries": data}, text.table(headers, rows), as_json)
