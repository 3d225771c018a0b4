"""What the user asks of low-bit weights, and what they turned out to cost."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal

from burnish.core.errors import BurnishError

if TYPE_CHECKING:
    from torch import Tensor

    from burnish.core.formats import Format

    Text = str | Sequence[str] | Tensor


@dataclass(frozen=True, eq=False)
class Weights:
    """How to quantise a model's linear layers.

    Args:
        format: A name such as "int4" or "int4/32", or a `Format`; or a list, from which each layer gets one.
        method: "round" takes the nearest level. "gptq" lets later columns make up for the error of earlier ones.
        rotate: Turn blocks of each row by a Hadamard matrix first, which spreads outliers.
        activations: Where a layer meets 32 rows or more, it rounds them and its weights to this, for tensor cores.
        text: On which a causal language model's loss is measured. A text, a list of texts, or tokens.
        calibration: Other text, from which GPTQ and the choice among formats learn. `optimize` also takes a list of
            tuples of arguments. By default the example is used.
        tokenizer: For those texts. By default the one that came with the model.
        bits: The most bits a weight, on average and with scales, for a choice among formats.
        max_kl: The highest mean KL divergence from the original on `text`, in nats a token.
        max_perplexity_rise: As a share, such as 0.05.
        min_agreement: The least share of places at which both find the same token likeliest.
        keep: Patterns, such as "*lm_head", of layers that stay as they are.
    """

    format: str | Format | Sequence[str | Format] | None
    _: KW_ONLY
    method: Literal["round", "gptq"] = "round"
    rotate: bool = False
    activations: Literal["int8", "fp8"] | None = None
    text: Text | None = None
    calibration: Text | Sequence[tuple[Any, ...]] | None = None
    tokenizer: Any = None
    bits: float | None = None
    max_kl: float | None = None
    max_perplexity_rise: float | None = None
    min_agreement: float | None = None
    keep: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.method not in ("round", "gptq"):
            raise BurnishError(f'The method is {self.method!r}. Use "round" or "gptq".')
        if self.activations not in (None, "int8", "fp8"):
            raise BurnishError(f'activations is {self.activations!r}. Use "int8" or "fp8".')
        if self.format is not None and not self.formats:
            raise BurnishError('The list of formats is empty. Give one, such as "int4".')
        if not isinstance(self.keep, Collection) or not all(isinstance(pattern, str) for pattern in self.keep):
            raise BurnishError(f'keep is {self.keep!r}. Give a pattern such as "*.q_proj", or a list of them.')
        if self.tokenizer is not None and not callable(self.tokenizer):
            raise BurnishError(f"tokenizer is {self.tokenizer!r}. Give one that is loaded, as by `AutoTokenizer`.")
        if self.activations and not self.formats:
            raise BurnishError('Eight-bit activations need low-bit weights. Give a format, such as "int8/row".')
        for name in ("bits", "max_kl", "max_perplexity_rise", "min_agreement"):
            value, most = getattr(self, name), 1 if name == "min_agreement" else math.inf
            if value is not None and not (isinstance(value, int | float) and 0 <= value <= most):
                raise BurnishError(f"{name} is {value!r}. Give a number from 0{' to 1' * (most == 1)}.")
        if self.has_limit and self.text is None:
            raise BurnishError("A limit on the loss in quality needs a text to measure it on. Give `text`.")
        if len(self.formats) > 1 and self.bits is None and not self.has_limit:
            raise BurnishError("To choose among formats, give a size in `bits`, or a limit such as `max_kl`.")

    @staticmethod
    def of(given: str | Format | Weights | None) -> Weights | None:
        return given if given is None or isinstance(given, Weights) else Weights(given)

    @property
    def formats(self) -> list[str | Format]:
        if self.format is None:
            return []
        return list(self.format) if isinstance(self.format, list | tuple) else [self.format]  # type: ignore[list-item]

    @property
    def calls(self) -> list[Any]:
        """The arguments of each, if those are the calibration."""
        given = list(self.calibration) if isinstance(self.calibration, list | tuple) else []
        return given if all(isinstance(each, list | tuple) for each in given) else []

    @property
    def has_limit(self) -> bool:
        return (self.max_kl, self.max_perplexity_rise, self.min_agreement) != (None, None, None)

    def breach(self, loss: Loss) -> str | None:
        """The first limit that it breaks."""
        rise = loss.perplexity / loss.original_perplexity - 1
        if self.max_kl is not None and not loss.kl <= self.max_kl:
            return f"the KL divergence is {loss.kl:.3g}, and the limit {self.max_kl:g}"
        if self.max_perplexity_rise is not None and not rise <= self.max_perplexity_rise:
            return f"the perplexity rises by {rise:.2%}, and the limit is {self.max_perplexity_rise:.2%}"
        if self.min_agreement is not None and not loss.agreement >= self.min_agreement:
            return f"the likeliest tokens agree at {loss.agreement:.2%}, and the limit is {self.min_agreement:.2%}"
        return None


@dataclass(frozen=True)
class Loss:
    """On the user's text."""

    tokens: int
    original_perplexity: float
    perplexity: float
    kl: float  # of the quantised model's prediction from the original's, in nats a token
    agreement: float  # on the likeliest token


@dataclass(frozen=True)
class Quantisation:
    formats: dict[str, str]  # by layer
    method: str
    is_rotated: bool
    activations: str | None
    bits: float  # for each weight of those layers, with scales and tables
    original_bytes: int  # of all the model's weights
    bytes: int
    loss: Loss | None = None
    error: float | None = None  # without a text: the relative RMS change of the example's results
    is_fitted_to_example: bool = False  # so other inputs' results change more
