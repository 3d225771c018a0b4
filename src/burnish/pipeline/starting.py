"""Takes in a solution that the user wrote for the whole model, and not for one of its pieces."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from burnish.agents.case import Case
from burnish.capture import State
from burnish.core.errors import BurnishError
from burnish.core.solution import Solution
from burnish.core.source import literal
from burnish.core.tree import CONSTANTS, Flat
from burnish.exchange.recording import Original
from burnish.pipeline.example import Example
from burnish.pipeline.survey import Piece, Survey
from burnish.search import Lineage


def whole(survey: Survey) -> Piece:
    for piece in survey.pieces:
        cut, span = piece.places[0]
        if span.region.writes == cut.plan.outputs and len(span.parts) == len(cut.parts) and survey.is_one_graph:
            return piece
    raise BurnishError(
        "A solution to start from replaces the whole model, so that must be one graph which changes nothing, draws no "
        "random numbers, calls no custom operator and returns fresh tensors that are not broadcast. "
        "For a part of this model, use `burnish task` and `burnish submit`."
    )


def enter(case: Case, solution: Solution, original: Original) -> str:
    """As a second root of the case's tree. Returns what the user should hear of it."""
    judgement = case.submit(solution, Lineage("user", kind="start"), original=original).judgement
    if not judgement.verdict.passed:
        return f"The solution to start from is {judgement.verdict.status}. {judgement.verdict.reason}"
    return f"The solution to start from passed, at {judgement.speedup:.2f}x the speed of PyTorch's operators."


def original(piece: Piece, example: Example, source: str) -> Original:
    """The piece's inputs are known among the model's tensors and its arguments by their memory."""
    cut, span = piece.places[0]
    given = dict(zip(cut.plan.inputs, cut.site.inputs, strict=True))
    held, arguments = State(example.model).tensors, Flat(example.args).tensors
    weights, positions = [], []
    for name in span.region.reads:
        if name in cut.plan.weights:
            weights.append(tuple(path for path, tensor in held.items() if _is_same(tensor, given[name])))
        elif places := [index for index, tensor in enumerate(arguments) if _is_same(tensor, given[name])]:
            positions.append(next((place for place in places if place not in positions), places[0]))
        else:
            raise BurnishError("A solution to start from takes positional arguments. Give the example in `args`.")
    return Original(source or _problem_like(example.args), tuple(weights), tuple(positions))


def _is_same(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.shape, a.stride(), a.dtype) == (b.data_ptr(), b.shape, b.stride(), b.dtype)


def _problem_like(args: Sequence[object]) -> str:
    """For a model that came from no problem file. As in `burnish.check`, ModelNew is built with no arguments."""

    def spelled(value: object) -> str:
        if isinstance(value, Tensor):
            return f"torch.empty({list(value.shape)}, dtype={value.dtype})"
        if type(value) is dict:
            return f"{{{', '.join(f'{spelled(key)}: {spelled(item)}' for key, item in value.items())}}}"
        if type(value) in (tuple, list):
            return f"[{', '.join(map(spelled, value))}]"  # type: ignore[call-overload]
        if type(value) not in CONSTANTS:
            raise BurnishError(
                f"A solution to start from cannot be given a {type(value).__name__}. "
                "Pass the model tensors, numbers, strings, and lists or dicts of them."
            )
        return literal(value, str)

    return f"import torch\nModel = torch.nn.Module\nget_init_inputs = list\nget_inputs = lambda: {spelled(args)}\n"
