"""The commands for a coding agent, or a person, who writes the kernels."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from burnish.cli import flags, output, skill
from burnish.cli.failures import reported
from burnish.cli.subject import Subject
from burnish.core.errors import BurnishError

app = typer.Typer()

Task = Annotated[Path, typer.Argument(metavar="TASK", help="A folder that `burnish task` wrote.")]


@app.command()
def regions(
    target: flags.Target,
    budget: flags.Budget = flags.BUDGET,
    live: flags.Live = False,
    precision: flags.Precision = "match",
    dtype: flags.Dtype = None,
    batch: flags.Batch = None,
    sequence: flags.Sequence = None,
    image: flags.Image = None,
    device: flags.Device = None,
    out: flags.JsonOut = None,
    json: flags.Json = False,
) -> None:
    """List the parts of a model that a kernel could replace, by possible gain."""
    run(
        "regions",
        Subject(target, budget, live, dtype, batch, sequence, image, device, precision),
        out=out,
        as_json=json,
    )


@app.command()
def task(
    target: flags.Target,
    names: Annotated[
        list[str],
        typer.Argument(metavar="REGION...", help="A name from `burnish regions`, or a rank. Ranks vary between runs."),
    ],
    out: Annotated[Path, typer.Option(help="The task's folder. Several tasks each get a folder in it.")],
    no_inputs: Annotated[bool, typer.Option("--no-inputs", help="Leave the real inputs and weights out.")] = False,
    budget: flags.Budget = flags.BUDGET,
    live: flags.Live = False,
    precision: flags.Precision = "match",
    dtype: flags.Dtype = None,
    batch: flags.Batch = None,
    sequence: flags.Sequence = None,
    image: flags.Image = None,
    device: flags.Device = None,
    json: flags.Json = False,
) -> None:
    """Write a region as a folder: a brief, a problem file and the best solution."""
    subject = Subject(target, budget, live, dtype, batch, sequence, image, device, precision)
    run("task", subject, names, out, not no_inputs, as_json=json)


@app.command()
def submit(
    task: Task,
    solution: Annotated[Path, typer.Argument(metavar="SOLUTION", help="A file, or a folder with solution.py.")],
    idea: Annotated[str, typer.Option(help="What it changes, in a sentence.")] = "",
    tactic: Annotated[str, typer.Option(help="A label for the idea: one of the brief's tactics, or your own.")] = "",
    parent: Annotated[int | None, typer.Option(help="The candidate that it builds on. Default: the best.")] = None,
    author: Annotated[str, typer.Option(help="Who wrote it.")] = "agent",
    out: flags.JsonOut = None,
    json: flags.Json = False,
) -> None:
    """Judge and tune a solution to a task, and keep it for the model."""
    run("submit", task, solution, idea, tactic, parent, author, out=out, as_json=json)


@app.command()
def history(
    task: Task,
    show: Annotated[str | None, typer.Option(metavar="N|best", help="Print this candidate's source.")] = None,
    out: flags.JsonOut = None,
    json: flags.Json = False,
) -> None:
    """Show what was tried for a task, and what came of it."""
    run("history", task, show, out=out, as_json=json)


@app.command()
def assemble(
    target: flags.Target,
    budget: flags.Budget = flags.BUDGET,
    live: flags.Live = False,
    force: flags.Force = False,
    max_autotune: flags.MaxAutotune = False,
    precision: flags.Precision = "match",
    dtype: flags.Dtype = None,
    batch: flags.Batch = None,
    sequence: flags.Sequence = None,
    image: flags.Image = None,
    device: flags.Device = None,
    out: flags.BundleOut = None,
    json: flags.Json = False,
) -> None:
    """Put the winning solutions into the model, check it, and race it."""
    subject = Subject(target, budget, live, dtype, batch, sequence, image, device, precision)
    run("assemble", subject, out, force, max_autotune, as_json=json)


@app.command()
def mcp() -> None:
    """Serve these verbs to a coding agent, on standard input and output."""
    with reported():
        if not find_spec("mcp") or not find_spec("mcp.server.mcpserver"):
            raise BurnishError("The server needs version 2 of the MCP SDK. Run `pip install 'mcp>=2'`.")
        from burnish.cli import server

        server.serve()


@app.command("skill")
def write_skill(
    out: Annotated[Path | None, typer.Option(help="Write SKILL.md in this folder. Default: print it.")] = None,
) -> None:
    """Give the skill file that teaches a coding agent this loop."""
    with reported(resumes=False):
        if out is None:
            print(skill.text(), end="")
        else:
            output.say(f"Wrote {skill.install(out)}.")


def run(verb: str, *arguments: Any, out: Path | None = None, as_json: bool) -> NoReturn:
    """`out` is for the answer, as JSON."""
    with reported(resumes=isinstance(arguments[0], Subject)):
        from burnish.cli import verbs

        kind = {"format": verbs.FORMATS[verb]} if verb in verbs.FORMATS else {}
        if out:
            output.check_replaceable(out, kind["format"])
        with verbs.on_the_terminal() as workshop:
            answer = getattr(verbs, verb)(workshop, *arguments)
        output.show(kind | answer.data, answer.shown, as_json)
        if out:
            output.write_json(out, kind | answer.data)
        sys.exit(answer.status)
