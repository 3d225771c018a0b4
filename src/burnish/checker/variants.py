"""Other sizes and layouts of a problem, as far as it allows them."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from burnish.checker.instance import Instance, seeded
from burnish.checker.options import Options
from burnish.checker.source import Source
from burnish.core.device import Device
from burnish.core.tree import Flat
from burnish.judge import memory
from burnish.judge.solutions import Conditions

Sizes = Mapping[str, int]
Shapes = list[tuple[int, ...]]


@dataclass(frozen=True)
class Plan:
    name: str
    instance: Callable[[], Instance]
    is_named: bool = False  # by the user, so it must work
    is_timed: bool = True
    conditions: Conditions = field(default_factory=Conditions)


def planned(source: Source | None, main: Instance, options: Options) -> Iterator[Plan]:
    device = main.example.device
    if source and main.construction:
        build = partial(
            Instance.build, source, device=device, is_eval=main.construction.is_eval, backward=main.backward
        )
        chosen = other_sizes(source, device) if options.other_shapes else []
        for sizes in [*options.shapes, *(sizes for sizes in chosen if sizes not in options.shapes)]:
            yield Plan(spelled(sizes), partial(build, sizes), is_named=sizes in options.shapes)
    if options.other_shapes:
        same = Plan("", lambda: main, is_timed=False)
        yield replace(same, name="strided inputs", instance=partial(main.with_arguments, memory.strided))
        yield replace(same, name="misaligned inputs", conditions=Conditions(misaligned=True))
        if device.kind == "cuda":
            yield replace(same, name="another stream", conditions=Conditions(side_stream=True))


def check_names(source: Source, shapes: Sequence[Sizes], device: Device) -> None:
    """Raises for a size that the problem lacks, before any time is spent."""
    for sizes in shapes:
        with seeded(0, device, "cpu"), redirect_stdout(io.StringIO()):
            source.define(sizes)


def spelled(sizes: Sizes) -> str:
    return ",".join(f"{name}={size}" for name, size in sizes.items())


def other_sizes(source: Source, device: Device) -> list[Sizes]:
    """A batch of one, all sizes odd, all sizes small, and a larger batch."""
    with seeded(0, device, "cpu"), redirect_stdout(io.StringIO()):
        own = source.sizes()
    where = "meta" if _shapes(source, device, "meta", {}) else str(device)  # some models need their data
    shapes = partial(_shapes, source, device, where)
    before = shapes({}) or []
    doubled = {name: shapes({name: 2 * size}) for name, size in own.items()}
    free = {name: own[name] for name, after in doubled.items() if after and after != before}
    batch = [name for name in free if (doubled[name] or [])[0][:1] != before[0][:1]][:1]

    def each(change: Callable[[int], int]) -> Sizes:
        sizes: dict[str, int] = {}
        for name, size in free.items():
            if change(size) != size and shapes(sizes | {name: change(size)}):
                sizes[name] = change(size)
        return sizes

    found = [
        {name: 1 for name in batch if own[name] > 1 and shapes({name: 1})},
        each(lambda size: size - 1 if size % 2 == 0 and size > 2 else size),
        each(lambda size: size // 8 if size >= 64 else size),
        {name: 2 * own[name] for name in batch},
    ]
    return [sizes for at, sizes in enumerate(found) if sizes and sizes not in found[:at]]


def _shapes(source: Source, device: Device, where: str, sizes: Sizes) -> Shapes | None:
    """Of the inputs and the results. None if the reference does not run at these sizes."""
    try:
        with seeded(0, device, where), redirect_stdout(io.StringIO()):
            definition = source.define(sizes)
            model, args = definition.model(*definition.get_init_inputs()), definition.get_inputs()
            model = model.eval() if isinstance(model, torch.nn.Module) else model
            return [tuple(tensor.shape) for tensor in Flat((args, model(*args))).tensors]
    except Exception:
        return None
