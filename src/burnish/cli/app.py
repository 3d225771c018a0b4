"""The commands and their flags. Each imports its work when it runs: PyTorch takes seconds, and `--help` should not."""

import io
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from burnish.cli import (
    agent_commands,
    bundle_commands,
    data_commands,
    export_commands,
    flags,
    generate_commands,
    report_commands,
    store_commands,
)
from burnish.cli.failures import reported
from burnish.cli.subject import Subject
from burnish.core.errors import BurnishError
from burnish.core.llm import LLM

app = typer.Typer(
    help="Takes an unmodified PyTorch model and returns a faster one, with evidence that it computes the same thing.",
    epilog="Exit status: 0 done, 1 candidate rejected, 2 bad usage or input, 3 inconclusive.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (
    *(generate_commands, report_commands, export_commands, bundle_commands),
    *(store_commands, agent_commands, data_commands),
):
    app.add_typer(group.app)

Merge = Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Run nothing; join this file. Repeatable.")]


@app.command()
def optimize(
    context: typer.Context,
    target: flags.Target,
    budget: flags.Budget = flags.BUDGET,
    live: flags.Live = False,
    train: flags.Train = False,
    memory: flags.Memory = None,
    force: flags.Force = False,
    max_autotune: flags.MaxAutotune = False,
    precision: flags.Precision = "match",
    dtype: flags.Dtype = None,
    batch: flags.Batch = None,
    sequence: flags.Sequence = None,
    image: flags.Image = None,
    dynamic: flags.Dynamic = None,
    skip_padding: flags.SkipPadding = None,
    weights: flags.Weights = None,
    gptq: flags.Gptq = False,
    rotate: flags.Rotate = False,
    activations: flags.Activations = None,
    text: flags.Text = None,
    calibration: flags.Calibration = None,
    bits: flags.Bits = None,
    max_kl: flags.MaxKl = None,
    llm: flags.Llm = None,
    llm_time: flags.LlmTime = str(LLM.time),
    llm_tokens: flags.LlmTokens = LLM.tokens,
    llm_cost: flags.LlmCost = None,
    llm_prices: flags.LlmPrices = None,
    llm_reply_tokens: flags.LlmReplyTokens = LLM.reply_tokens,
    llm_parallel: Annotated[int, typer.Option(min=1, help="Requests at a time.")] = LLM.parallel,
    policy: Annotated[str | None, typer.Option(help="How the LLM's next starting point is chosen.")] = None,
    interactive: Annotated[bool, typer.Option("--interactive", help="Approve or change each of its plans.")] = False,
    start_from: Annotated[Path | None, typer.Option(metavar="SOLUTION", help="Your own, for the whole model.")] = None,
    no_rewrites: flags.NoRewrites = False,
    no_solutions: Annotated[bool, typer.Option("--no-solutions", help="Ignore what agents have written.")] = False,
    device: flags.Devices = None,
    ray: flags.Ray = None,
    out: flags.BundleOut = None,
    json: flags.Json = False,
) -> None:
    """Make a model faster, check it, and race it against PyTorch."""
    with reported():
        idle = [flag for flag in flags.given(context) if flag.startswith(("--llm-", "--policy", "--interactive"))]
        if llm is None and idle:
            raise BurnishError(f"{idle[0]} is for an LLM's work. Leave it out, or name one with --llm.")
        caps = llm_time, llm_tokens, llm_cost, flags.prices(llm_prices), llm_reply_tokens, llm_parallel
        agent = None if llm is None else LLM(llm, *caps, policy)
        wishes = flags.weights(weights, gptq, rotate, activations, text, calibration, bits, max_kl)
        if wishes and live:
            raise BurnishError("Low-bit weights are made once, so --weights rules out --live.")

        from burnish.cli import commands
        from burnish.report import approval

        subject = Subject(target, budget, live or train, dtype, batch, sequence, image, device, precision)
        options = subject.options(
            force=force,
            max_autotune=max_autotune,
            llm=agent,
            approve=approval.ask if interactive else None,
            uses_solutions=not no_solutions,
            rewrites=not no_rewrites,
            dynamic=flags.dynamic(dynamic),
            skip_padding=skip_padding,
            weights=wishes,
            all_gpus=not flags.names_one(device),
            ray=ray,
            train=train,
            memory=memory,
        )
        sys.exit(commands.optimize(subject.request(), options, start_from, out, json))


@app.command()
def check(
    context: typer.Context,
    problem: Annotated[
        str, typer.Argument(metavar="PROBLEM", help="A problem file, a task folder or a FlashInfer-Bench definition.")
    ],
    solution: Annotated[Path, typer.Argument(metavar="SOLUTION", help="A file that defines ModelNew.")],
    against: Annotated[str, typer.Option(help="best: eager and torch.compile. eager: quicker to start.")] = "best",
    shape: Annotated[list[str] | None, typer.Option(metavar="NAME=N,...", help="Other sizes too. Repeatable.")] = None,
    other_shapes: Annotated[
        bool, typer.Option("--other-shapes", help="Try odd sizes, strides and alignments.")
    ] = False,
    mode: Annotated[str, typer.Option(help="eval, train (as the file builds it) or either.")] = "either",
    backward: Annotated[bool, typer.Option("--backward", help="Judge and time its gradients too.")] = False,
    live: Annotated[bool, typer.Option("--live", help="Change weights in place, not by load_state_dict.")] = False,
    fixed_weights: Annotated[bool, typer.Option("--fixed-weights", help="Never draw new weights.")] = False,
    sanitize: Annotated[bool, typer.Option("--sanitize", help="Run it under compute-sanitizer too.")] = False,
    seed: Annotated[int | None, typer.Option(help="Of the draws. Default: a new one.")] = None,
    time_limit: Annotated[float, typer.Option(min=0.1, help="Seconds for a call, beyond 100 of eager's.")] = 30,
    build_limit: Annotated[float, typer.Option(min=0.1, help="Seconds to load and compile it.")] = 600,
    memory_limit: Annotated[float | None, typer.Option(min=0.1, help="GB of RAM. Default: half of all.")] = None,
    device: flags.Device = None,
    out: flags.JsonOut = None,
    json: flags.Json = False,
) -> None:
    """Judge a solution: is it right, and how fast?"""
    with reported(resumes=False):
        from burnish.checker import Options
        from burnish.cli import check, targets
        from burnish.core.assessment import Limits
        from burnish.exchange.folder import is_task

        if is_task(problem):
            if idle := [flag for flag in flags.given(context) if flag not in ("--out", "--json")]:
                raise BurnishError(f"{idle[0]} is for a problem file. A task says how it is judged: leave it out.")
            agent_commands.run("check", Path(problem), solution, out=out, as_json=json)
        options = Options(
            against=against,  # type: ignore[arg-type]
            frozen=not live,
            fixed_weights=fixed_weights,
            mode=mode,  # type: ignore[arg-type]
            shapes=[check.sizes(text) for text in shape or ()],
            other_shapes=other_shapes,
            sanitize=sanitize,
            backward=backward,
            seed=seed,
            limits=Limits(time_limit, build_limit, int(memory_limit * 1e9) if memory_limit else None),
        )
        sys.exit(check.run(problem, solution, targets.choose_device(device), options, out, json))


@app.command()
def profile(
    target: flags.Target,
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
    """Show where a model's time goes, and how much of it could be won."""
    with reported():
        from burnish.cli import commands, targets

        request = targets.Request(target, targets.choose_device(device), dtype, batch, sequence, image)
        commands.profile(request, not live, out, json, precision)


@app.command()
def bench(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Problem files, or a FlashInfer-Bench data set.")],
    solutions: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Score these; do not optimise.")] = None,
    filter: Annotated[str | None, typer.Option(help="Names, globs, numbers and ranges: 19-40,47,*Norm*")] = None,
    shard: Annotated[str, typer.Option(metavar="I/N", help="Run every Nth problem, from the Ith.")] = "1/1",
    merge: Merge = None,
    budget: Annotated[str | None, typer.Option(metavar="TIME", help="Search for one problem. Default: 10s.")] = None,
    live: flags.Live = False,
    train: Annotated[bool, typer.Option("--train", help="Time forward and backward passes. Implies --live.")] = False,
    live_sample: Annotated[int | None, typer.Option(min=0, metavar="N", help="Also run N live. Default: 3.")] = None,
    force: flags.Force = False,
    max_autotune: flags.MaxAutotune = False,
    max_autotune_every: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Run every Nth again, against it too.")
    ] = None,
    odd_sample: Annotated[int | None, typer.Option(min=0, metavar="N", help="Also run N at odd sizes.")] = None,
    precision: flags.Precision = "match",
    no_rewrites: flags.NoRewrites = False,
    no_ablation: Annotated[bool, typer.Option("--no-ablation", help="Leave out the figure with rewrites off.")] = False,
    against: Annotated[str | None, typer.Option(help="Time solutions against best (the default) or eager.")] = None,
    fixed_weights: Annotated[bool, typer.Option("--fixed-weights", help="Give solutions no new weights.")] = False,
    jobs: Annotated[int | None, typer.Option(min=1, help="Problems that share a GPU. Default: cores / 3.")] = None,
    timeout: Annotated[
        float, typer.Option(min=1, help="Seconds that a problem may take beyond its budget, or a solution to build.")
    ] = 600,
    device: flags.Devices = None,
    ray: flags.Ray = None,
    out: Annotated[Path | None, typer.Option(help="Save the results in this JSON file, or resume from it.")] = None,
    json: flags.Json = False,
) -> None:
    """Measure a folder of problems against best PyTorch, or score someone's solutions to them."""
    with reported():
        from burnish import checker, pipeline
        from burnish.cli.bench import command, optimizing, results, scoring
        from burnish.core.assessment import Limits

        if solutions:
            given = {"budget": budget, "live-sample": live_sample, "force": force, "max-autotune": max_autotune}
            given |= {"max-autotune-every": max_autotune_every, "odd-sample": odd_sample, "train": train}
            given |= {"precision": precision != "match", "no-rewrites": no_rewrites, "no-ablation": no_ablation}
            command.refuse(given, "is for the optimiser, which does not run with --solutions. Leave it out.")
        elif not merge:
            given = {"against": against, "fixed-weights": fixed_weights}
            command.refuse(given, "is for scoring solutions. Leave it out, or add --solutions FOLDER.")
        if merge:
            command.refuse({"ray": ray}, "is for running, and --merge runs nothing. Leave it out.")
            return command.merge(folder, solutions, filter, merge, out, json)
        request = command.requested(folder, filter, shard, jobs, timeout, device, ray)
        if solutions:
            rival: Any = "best" if against is None else against
            asked = checker.Options(rival, not live, fixed_weights, allclose=True, limits=Limits(build_seconds=timeout))
            with request as ready:
                sheet = scoring.run(ready, solutions, asked, out)
            return results.show(sheet, json)
        seconds = "10" if budget is None else budget
        if max_autotune:
            command.refuse({"max-autotune-every": max_autotune_every}, "adds nothing to --max-autotune. Leave one out.")
        options = pipeline.Options(
            seconds,
            frozen=not (live or train),
            force=force,
            max_autotune=max_autotune,
            precision=precision,
            rewrites=not no_rewrites,
            ablates=not (no_rewrites or no_ablation),
            train=train,
        )
        samples = optimizing.Samples(
            3 if live_sample is None else live_sample, odd_sample or 0, max_autotune_every or 0
        )
        with request as ready:
            suite = optimizing.run(ready, options, samples, out)
        results.show(suite, json)


@app.command()
def doctor(device: flags.Device = None, out: flags.JsonOut = None, json: flags.Json = False) -> None:
    """Check that this machine can build, judge and run kernels."""
    with reported():
        from burnish.cli import doctor

        sys.exit(doctor.run(device, out, json))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show must not end a run
    app(prog_name="burnish")
