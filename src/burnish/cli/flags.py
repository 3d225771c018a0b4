"""The flags that mean the same in every command."""

from pathlib import Path
from typing import Annotated

import typer

from burnish.core.errors import BurnishError

BUDGET = "60"

Target = Annotated[
    str, typer.Argument(metavar="TARGET", help="A problem file, file.py:callable, hf:NAME, timm:NAME or a .pt2 export.")
]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: the GPU if there is one.")]
Devices = Annotated[str | None, typer.Option(help="cpu, cuda for all GPUs, or cuda:N for one. Default: all GPUs.")]
Ray = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Work on this Ray cluster: HOST:PORT, or auto.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON in place of tables.")]
Budget = Annotated[str, typer.Option(metavar="TIME", help="Time to search for one model, such as 90, 90s or 10m.")]
Live = Annotated[bool, typer.Option("--live", help="Read the weights at each call. Without this, they are frozen.")]
Force = Annotated[bool, typer.Option("--force", help="Use Burnish's kernels wherever they pass, even if slower.")]
MaxAutotune = Annotated[bool, typer.Option("--max-autotune", help="Race that mode of torch.compile too.")]
Precision = Annotated[
    str, typer.Option(help="What float32 matmuls and convolutions may round operands to: match, tf32 or bf16.")
]
NoRewrites = Annotated[bool, typer.Option("--no-rewrites", help="Compute as the model is written, with no algebra.")]
Dtype = Annotated[str | None, typer.Option(help="Cast the model and its inputs to float32, bfloat16 or float16.")]
Batch = Annotated[int | None, typer.Option(min=1, help="For hf: and timm: targets, the batch size. Default: 1.")]
Sequence = Annotated[int | None, typer.Option(min=1, help="For hf: targets, tokens in a row. Default: 128.")]
Image = Annotated[
    int | None, typer.Option(min=1, help="For hf: and timm: targets, an image's side. Default: the model's own.")
]
Dynamic = Annotated[
    list[str] | None,
    typer.Option(
        metavar="RANGES", help='Sizes that vary: "batch=1..64, length=8..512". Or repeat it, as "NAME: RANGES".'
    ),
]
SkipPadding = Annotated[
    str | None,
    typer.Option(metavar="MASK", help="Skip the tokens where this argument is zero. Their results become 0."),
]
JsonOut = Annotated[Path | None, typer.Option(help="Save the result in this new JSON file.")]
BundleOut = Annotated[Path | None, typer.Option(help="Save the result as a bundle in this new folder.")]

Llm = Annotated[str | None, typer.Option(metavar="NAME", help="openai:MODEL or anthropic:MODEL.")]
LlmTime = Annotated[str, typer.Option(metavar="TIME", help="The most time for the LLM's work.")]
LlmTokens = Annotated[int, typer.Option(min=1, help="The most tokens, of prompts and replies together.")]
LlmCost = Annotated[float | None, typer.Option(help="The most to spend. Needs --llm-prices.")]
LlmPrices = Annotated[str | None, typer.Option(metavar="IN,OUT", help="Of a million tokens of prompt, and of reply.")]
LlmReplyTokens = Annotated[int, typer.Option(min=1, help="The most tokens in one reply, with its reasoning.")]


def given(context: typer.Context) -> list[str]:
    """The options that the user typed, as they are spelled."""
    options = [each for each in context.command.params if each.param_type_name == "option" and each.name]
    sources = {each.opts[0]: context.get_parameter_source(str(each.name)) for each in options}
    return [flag for flag, source in sources.items() if source and source.name == "COMMANDLINE"]


def names_one(device: str | None) -> bool:
    return ":" in (device or "")


def dynamic(texts: list[str] | None) -> str | dict[str, str] | None:
    """One text for all arguments, or one for each that is named."""
    if not texts or (len(texts) == 1 and ":" not in texts[0]):
        return texts[0] if texts else None
    named = {name.strip(): ranges for name, colon, ranges in (text.rpartition(":") for text in texts) if colon}
    if len(named) < len(texts):
        raise BurnishError('Each of several --dynamic must name another argument, as in "mask: batch, length".')
    return named


def prices(text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        prompt, reply = map(float, text.split(","))
    except ValueError:
        raise BurnishError(f"--llm-prices is {text!r}. Give two numbers, such as 3,15.") from None
    return prompt, reply
