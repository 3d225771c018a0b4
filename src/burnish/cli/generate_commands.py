"""The flags of `burnish generate`."""

from pathlib import Path
from typing import Annotated

import typer

from burnish.cli import flags
from burnish.cli.failures import reported
from burnish.core.errors import BurnishError

app = typer.Typer()

_FOR_TUNING = ("--max-length", "--budget", "--against", "--force", "--weights", "--kv-cache", "--text", "--max-kl")


@app.command()
def generate(
    context: typer.Context,
    target: Annotated[str, typer.Argument(metavar="hf:NAME", help="A causal model of the hub, or hf:FOLDER.")],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="A model with a chat template answers it.")],
    raw: Annotated[bool, typer.Option("--raw", help="Go on from the prompt, with no chat template.")] = False,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to make.")] = 256,
    temperature: Annotated[float | None, typer.Option(min=0, help="0 is greedy. Default: the model's own.")] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="Sample from so many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, typer.Option(min=0, max=1, help="Sample from this share of the odds.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63, help="Of the sampling. Default: a new one.")] = None,
    max_length: Annotated[int | None, typer.Option(help="Tokens in the cache. Default: 4096 at most.")] = None,
    budget: flags.Budget = flags.BUDGET,
    against: Annotated[str, typer.Option(help="best: eager and torch.compile. eager: quicker to start.")] = "best",
    force: flags.Force = False,
    weights: flags.Weights = None,
    gptq: flags.Gptq = False,
    rotate: flags.Rotate = False,
    activations: flags.Activations = None,
    text: flags.Text = None,
    calibration: flags.Calibration = None,
    bits: flags.Bits = None,
    max_kl: flags.MaxKl = None,
    kv_cache: Annotated[str | None, typer.Option(help="Keep keys and values in int8 or int4.")] = None,
    dtype: flags.Dtype = None,
    device: flags.Device = None,
    bundle: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Load this; do not optimise.")] = None,
    out: flags.BundleOut = None,
    json: flags.Json = False,
) -> None:
    """Stream a language model's text, and say how near that came to the memory floor."""
    with reported():
        if bundle and (idle := [flag for flag in flags.given(context) if flag in _FOR_TUNING]):
            raise BurnishError(f"{idle[0]} is for optimising, which --bundle skips. Leave one out.")
        sampling = {"temperature": temperature or None, "top_k": top_k, "top_p": top_p}
        sampling = {name: value for name, value in sampling.items() if value is not None}
        if temperature == 0 and sampling:
            raise BurnishError("--temperature 0 takes the likeliest token, so --top-k and --top-p would do nothing.")
        if sampling or temperature == 0:
            sampling["do_sample"] = bool(sampling)

        wishes = flags.weights(weights, gptq, rotate, activations, text, calibration, bits, max_kl)

        from burnish import decode, pipeline
        from burnish.cli import targets

        decode.require_transformers()
        from burnish.cli import generate

        options = pipeline.Options(budget, frozen=True, force=force, against=against, weights=wishes)
        order = generate.Order(prompt, raw, max_new_tokens, sampling, seed, max_length, kv_cache, bundle, out)
        generate.run(targets.Request(target, targets.choose_device(device), dtype), order, options, json)
