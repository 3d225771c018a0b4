"""The commands and their flags. Each imports its work when it runs: PyTorch takes seconds, and `--help` should not."""

import io
import sys
from pathlib import Path
from typing import Annotated, Any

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
def check(
    problem: Annotated[
        str, typer.Argument(metavar="PROBLEM", help="A problem file, or a FlashInfer-Bench definition.")
    ],
    solution: Annotated[Path, typer.Argument(metavar="SOLUTION", help="A file that defines ModelNew.")],
    against: Annotated[str, typer.Option(help="best: eager and torch.compile. eager: quicker to start.")] = "best",
    shape: Annotated[list[str] | None, typer.Option(metavar="NAME=N,...", help="Other sizes too. Repeatable.")] = None,
    other_shapes: Annotated[
        bool, typer.Option("--other-shapes", help="Try odd sizes, strides and alignments.")
    ] = False,
    mode: Annotated[str, typer.Option(help="eval, train (as the file builds it) or either.")] = "either",
    live: Annotated[bool, typer.Option("--live", help="Change weights in place, not by load_state_dict.")] = False,
    fixed_weights: Annotated[bool, typer.Option("--fixed-weights", help="Never draw new weights.")] = False,
    sanitize: Annotated[bool, typer.Option("--sanitize", help="Run it under compute-sanitizer too.")] = False,
    seed: Annotated[int | None, typer.Option(help="Of the draws. Default: a new one.")] = None,
    time_limit: Annotated[float, typer.Option(min=0.1, help="Seconds for a call, beyond 100 of eager's.")] = 30,
    build_limit: Annotated[float, typer.Option(min=0.1, help="Seconds to load and compile it.")] = 600,
    memory_limit: Annotated[float | None, typer.Option(min=0.1, help="GB of RAM. Default: half of all.")] = None,
    device: Device = None,
    out: JsonOut = None,
    json: Json = False,
) -> None:
    """Judge a solution: is it right, and how fast?"""
    with reported(resumes=False):
        from burnish.checker import Options
        from burnish.cli import check, targets
        from burnish.core.assessment import Limits

        options = Options(
            against=against,  # type: ignore[arg-type]
            frozen=not live,
            fixed_weights=fixed_weights,
            mode=mode,  # type: ignore[arg-type]
            shapes=[check.sizes(text) for text in shape or ()],
            other_shapes=other_shapes,
            sanitize=sanitize,
            seed=seed,
            limits=Limits(time_limit, build_limit, int(memory_limit * 1e9) if memory_limit else None),
        )
        sys.exit(check.run(problem, solution, targets.choose_device(device), options, out, json))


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
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Problem files, or a FlashInfer-Bench data set.")],
    solutions: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Score these; do not optimise.")] = None,
    filter: Annotated[str | None, typer.Option(help="Names, globs, numbers and ranges: 19-40,47,*Norm*")] = None,
    shard: Annotated[str, typer.Option(metavar="I/N", help="Run every Nth problem, from the Ith.")] = "1/1",
    merge: Merge = None,
    budget: Annotated[str | None, typer.Option(metavar="TIME", help="Search for one problem. Default: 10s.")] = None,
    live: Live = False,
    live_sample: Annotated[int | None, typer.Option(min=0, metavar="N", help="Also run N live. Default: 3.")] = None,
    force: Force = False,
    max_autotune: MaxAutotune = False,
    against: Annotated[str | None, typer.Option(help="Time solutions against best (the default) or eager.")] = None,
    fixed_weights: Annotated[bool, typer.Option("--fixed-weights", help="Give solutions no new weights.")] = False,
    jobs: Annotated[int | None, typer.Option(min=1, help="Problems that share a GPU. Default: cores / 3.")] = None,
    timeout: Annotated[
        float, typer.Option(min=1, help="Seconds that a problem may take beyond its budget, or a solution to build.")
    ] = 600,
    device: Device = None,
    out: Annotated[Path | None, typer.Option(help="Save the results in this JSON file, or resume from it.")] = None,
    json: Json = False,
) -> None:
    """Measure a folder of problems against best PyTorch, or score someone's solutions to them."""
    with reported():
        from burnish import checker, pipeline
        from burnish.cli import targets
        from burnish.cli.bench import command, optimizing, scoring
        from burnish.core.assessment import Limits

        if solutions:
            given = {"budget": budget, "live-sample": live_sample, "force": force, "max-autotune": max_autotune}
            command.refuse(given, "is for the optimiser, which does not run with --solutions. Leave it out.")
        elif not merge:
            given = {"against": against, "fixed-weights": fixed_weights}
            command.refuse(given, "is for scoring solutions. Leave it out, or add --solutions FOLDER.")
        if merge:
            return command.merge(folder, solutions, filter, merge, out, json)
        request = command.Request(folder, filter, shard, jobs, timeout, targets.choose_device(device))
        if solutions:
            rival: Any = "best" if against is None else against
            asked = checker.Options(rival, not live, fixed_weights, allclose=True, limits=Limits(build_seconds=timeout))
            return scoring.run(request, solutions, asked, out, json)
        seconds = "10" if budget is None else budget
        options = pipeline.Options(seconds, frozen=not live, force=force, max_autotune=max_autotune)
        optimizing.run(request, options, 3 if live_sample is None else live_sample, out, json)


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
