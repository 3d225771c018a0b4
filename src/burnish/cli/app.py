"""The commands and their flags. Each imports its work when it runs: PyTorch takes seconds, and `--help` should not."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer

from burnish.cli.failures import reported

app = typer.Typer(
    help="Takes an unmodified PyTorch model and returns a faster one, with evidence that it computes the same thing.",
    epilog="Exit status: 0 done, 1 candidate rejected, 2 bad usage or input, 3 inconclusive.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Target = Annotated[str, typer.Argument(metavar="TARGET", help="A problem file, file.py:callable or hf:NAME.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: the GPU if there is one.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON in place of tables.")]
Budget = Annotated[str, typer.Option(metavar="TIME", help="Time to search for one model, such as 90, 90s or 10m.")]
Live = Annotated[bool, typer.Option("--live", help="Read the weights at each call. Without this, they are frozen.")]
Force = Annotated[bool, typer.Option("--force", help="Use Burnish's kernels wherever they pass, even if slower.")]
MaxAutotune = Annotated[bool, typer.Option("--max-autotune", help="Race that mode of torch.compile too.")]
Dtype = Annotated[str | None, typer.Option(help="Cast the model and its inputs to float32, bfloat16 or float16.")]
Batch = Annotated[int | None, typer.Option(min=1, help="For hf: targets, the batch size. Default: 1.")]
Sequence = Annotated[int | None, typer.Option(min=1, help="For hf: targets, tokens in a row. Default: 128.")]
Image = Annotated[int | None, typer.Option(min=1, help="For hf: targets, an image's side. Default: the model's own.")]
Merge = Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Run nothing; join this file. Repeatable.")]
JsonOut = Annotated[Path | None, typer.Option(help="Save the result in this new JSON file.")]


@app.command()
def optimize(
    target: Target,
    budget: Budget = "60",
    live: Live = False,
    force: Force = False,
    max_autotune: MaxAutotune = False,
    dtype: Dtype = None,
    batch: Batch = None,
    sequence: Sequence = None,
    image: Image = None,
    device: Device = None,
    out: Annotated[Path | None, typer.Option(help="Save the result as a bundle in this new folder.")] = None,
    json: Json = False,
) -> None:
    """Make a model faster, check it, and race it against PyTorch."""
    with reported():
        from burnish.cli import commands, targets
        from burnish.pipeline import Options

        options = Options(budget, frozen=not live, force=force, max_autotune=max_autotune)
        request = targets.Request(target, targets.choose_device(device), dtype, batch, sequence, image)
        sys.exit(commands.optimize(request, options, out, json))


@app.command()
def profile(
    target: Target,
    live: Live = False,
    dtype: Dtype = None,
    batch: Batch = None,
    sequence: Sequence = None,
    image: Image = None,
    device: Device = None,
    out: JsonOut = None,
    json: Json = False,
) -> None:
    """Show where a model's time goes, and how much of it could be won."""
    with reported():
        from burnish.cli import commands, targets

        request = targets.Request(target, targets.choose_device(device), dtype, batch, sequence, image)
        commands.profile(request, not live, out, json)


@app.command()
def bench(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A folder of problem files.")],
    filter: Annotated[str | None, typer.Option(help="Names, globs, numbers and ranges: 19-40,47,*Norm*")] = None,
    shard: Annotated[str, typer.Option(metavar="I/N", help="Run every Nth problem, from the Ith.")] = "1/1",
    merge: Merge = None,
    budget: Budget = "10",
    live: Live = False,
    live_sample: Annotated[int, typer.Option(min=0, metavar="N", help="Problems to run live as well.")] = 3,
    force: Force = False,
    max_autotune: MaxAutotune = False,
    jobs: Annotated[int | None, typer.Option(min=1, help="Problems that share a GPU. Default: cores / 3.")] = None,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds that a problem may take beyond its budget.")] = 600,
    device: Device = None,
    out: Annotated[Path | None, typer.Option(help="Save the results in this JSON file, or resume from it.")] = None,
    json: Json = False,
) -> None:
    """Measure a folder of problems against best PyTorch."""
    with reported():
        from burnish.cli import targets
        from burnish.cli.bench import command
        from burnish.pipeline import Options

        if merge:
            return command.merge(folder, filter, merge, out, json)
        options = Options(budget, frozen=not live, force=force, max_autotune=max_autotune)
        where = targets.choose_device(device)
        command.run(command.Request(folder, filter, shard, live_sample, jobs, timeout, where, options), out, json)


@app.command()
def doctor(device: Device = None, out: JsonOut = None, json: Json = False) -> None:
    """Check that this machine can build, judge and run kernels."""
    with reported():
        from burnish.cli import doctor

        sys.exit(doctor.run(device, out, json))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show must not end a run
    app(prog_name="burnish")
