"""Checks callables against the user's own model, in the user's process."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from burnish.core.errors import first_line, is_out_of_memory
from burnish.core.precision import Precision
from burnish.core.verdict import Verdict
from burnish.judge import memory, outcome
from burnish.judge.examination import Examination
from burnish.judge.lock import make_way
from burnish.judge.reference import Function, Reference, weights_of

_SEED = 1000  # not the search's draws, which a finalist has been selected to pass


def check_callables(
    reference: Function,
    candidates: Mapping[str, Function],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    own_inputs_only: Collection[str] = (),
    any_layout: Collection[str] = (),
    redraw_weights: bool = False,
    seed: int = _SEED,
    precision: Precision | None = None,
    own_floats: bool = False,
) -> dict[str, Verdict]:
    """On the given inputs and on fresh draws. The model, the inputs and the random state stay as they were.

    The results of those in `any_layout` may lie otherwise in memory than eager's.
    `redraw_weights` changes the model's weights in place for a while, which suits candidates that share them.
    `precision` is by default what PyTorch's flags permit.
    With `own_floats`, the floats among the arguments are the model's state. They are drawn like the example's.
    What the reference raises on the given inputs is raised here.
    """
    try:
        redrawn = weights_of(reference) if redraw_weights else ()
        wrapped = Reference(reference, args, kwargs or {}, redrawn, precision=precision)
        return _check(wrapped, candidates, own_inputs_only, any_layout, seed, own_floats)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return dict.fromkeys(candidates, Verdict("inconclusive", memory.TOO_LITTLE_MEMORY))
    finally:
        memory.release()


def depends_on_input(model: Function, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> bool:
    """False when the float64 result is the same for the given inputs and for every fresh draw."""
    try:
        return _varies(Reference(model, args, kwargs or {}))
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return True
    finally:
        memory.release()


def _check(
    reference: Reference,
    candidates: Mapping[str, Function],
    own_inputs_only: Collection[str],
    any_layout: Collection[str],
    seed: int,
    own_floats: bool,
) -> dict[str, Verdict]:
    subject = replace(reference.subject, is_shared=len(candidates) > 1, has_own_floats=own_floats)
    examination = Examination(subject, seed)
    waiting = list(candidates)
    try:
        for _ in examination.draws():
            for name in waiting:
                _try(reference, examination, name, candidates[name], name in any_layout)
            waiting = [name for name in waiting if examination.is_open(name) and name not in own_inputs_only]
            if not waiting:
                break
            make_way()
    finally:
        if reference.redrawn:
            reference.restore()
    return {name: examination.verdict(name, name not in own_inputs_only) for name in candidates}


def _varies(reference: Reference) -> bool:
    examination = Examination(reference.subject, _SEED)
    for _ in examination.draws():
        examination.grade("eager", examination.expectation.form, examination.expectation.results)
        if examination.varied("eager"):
            return True
    return not examination.verdict("eager").passed


def _try(reference: Reference, examination: Examination, name: str, candidate: Function, any_layout: bool) -> None:
    expectation = examination.expectation
    try:
        with torch.no_grad(), reference.subject.isolated():
            returned = reference.call(candidate)
            form, results = outcome.form(returned, reference.subject.inputs), expectation.observe(returned)
    except Exception as error:
        if is_out_of_memory(error):
            examination.give_up(name, memory.TOO_LITTLE_MEMORY)
        else:
            examination.reject(name, f"it raised {first_line(error)}")
    finally:
        expectation.trace.undo()
    if examination.is_open(name):
        examination.grade(name, outcome.laid_out_as(expectation.form, form) if any_layout else form, results)
    if not examination.is_open(name) and expectation.changed_input() is not None:
        if examination.is_own_draw:
            reference.restore()
        examination.redraw()
