"""The flags that mean the same in every command."""

from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from pathlib import Path
from typing import Annotated, Any

import typer

from burnish.core.errors import BurnishError
from burnish.core.weights import Weights as Wishes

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
Train = Annotated[bool, typer.Option("--train", help="Optimise the backward pass too. It implies --live.")]
Memory = Annotated[
    str | None, typer.Option(metavar="AMOUNT", help="The most that a call or a step may hold, such as 12GB, or eager.")
]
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

Weights = Annotated[
    str | None, typer.Option(metavar="FORMAT,...", help="Low-bit weights, such as int4; or formats to choose among.")
]
Rotate = Annotated[bool, typer.Option("--rotate", help="Turn weights by a Hadamard matrix before quantising them.")]
Gptq = Annotated[bool, typer.Option("--gptq", help="Quantise by GPTQ, and not by rounding.")]
Activations = Annotated[str | None, typer.Option(help="With --weights, multiply many rows in int8 or fp8.")]
Text = Annotated[Path | None, typer.Option(metavar="FILE", help="Measure on this what low-bit weights cost.")]
Calibration = Annotated[Path | None, typer.Option(metavar="FILE", help="Text for GPTQ and the choice of formats.")]
Bits = Annotated[float | None, typer.Option(help="The most bits a weight, for the choice of formats.")]
MaxKl = Annotated[float | None, typer.Option(help="Refuse a greater KL divergence on --text.")]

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


def weights(
    formats: str | None,
    gptq: bool,
    rotate: bool,
    activations: Any,
    text: Path | None,
    calibration: Path | None,
    bits: float | None,
    max_kl: float | None,
) -> Wishes | None:
    if formats is None and (gptq or rotate or (activations, calibration, bits) != (None,) * 3):
        raise BurnishError("--gptq, --rotate, --activations, --calibration and --bits need --weights.")
    if (formats, text, max_kl) == (None,) * 3:
        return None
    return Wishes(
        None if formats is None else [name.strip() for name in formats.split(",")],
        method="gptq" if gptq else "round",
        rotate=rotate,
        activations=activations,
        text=_text_of(text) if text else None,
        calibration=_text_of(calibration) if calibration else None,
        bits=bits,
        max_kl=max_kl,
    )


def _text_of(file: Path) -> str:
    try:
        data = file.read_bytes()
        return data.decode("utf-16" if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise BurnishError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise BurnishError(f"{file} is not text in UTF-8. Save it as that.") from None


def prices(text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        prompt, reply = map(float, text.split(","))
    except ValueError:
        raise BurnishError(f"--llm-prices is {text!r}. Give two numbers, such as 3,15.") from None
    return prompt, reply
