"""How near each part of a model comes to what the device can do."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from burnish.core.roofline import Ceilings, Work
from burnish.report import text
from burnish.report.page.charts import Axis, Chart, Dot, Line
from burnish.report.page.parts import Part
from burnish.report.page.rendering import duration, flops

_LABELLED = 6
_PAST_THE_RIDGE = 4  # how far the plot reaches, at least, on each side of where the roof bends


class _Placed(NamedTuple):
    part: Part
    x: float
    amount: float  # which over its time is its height


def arithmetic(parts: Sequence[Part], ceilings: Ceilings) -> Chart | None:
    """The usual roofline, for the parts that multiply matrices."""
    chosen = [(part, work) for part, work in _works(parts) if work.flops]
    rates = {ceilings.rate(work.dtype): str(work.dtype).removeprefix("torch.") for _, work in chosen}
    roofs = {rate: f"{name}, {_flops_a_second(rate)}" for rate, name in rates.items()}
    placed = [_Placed(part, work.flops / work.bytes, work.flops) for part, work in chosen]
    return _chart(placed, ("FLOPs a byte", "{:,.10g}".format), _flops_a_second, ceilings.bandwidth, roofs)


def traffic(parts: Sequence[Part], ceilings: Ceilings) -> Chart | None:
    """For the others. A small one is bound by its launch, and a large one by memory."""
    placed = [_Placed(part, work.bytes, work.bytes) for part, work in _works(parts) if not work.flops]
    roofs = {ceilings.bandwidth: f"a copy, {_bytes_a_second(ceilings.bandwidth)}"}
    return _chart(placed, ("Bytes read and written", text.size), _bytes_a_second, 1 / ceilings.launch_seconds, roofs)


def _works(parts: Sequence[Part]) -> list[tuple[Part, Work]]:
    return [(part, part.anatomy.work) for part in parts if part.anatomy and part.anatomy.work.bytes]


def _chart(
    placed: Sequence[_Placed],
    across: tuple[str, Callable[[float], str]],
    label: Callable[[float], str],
    slope: float,
    roofs: dict[float, str],
) -> Chart | None:
    if not placed:
        return None
    pairs = [list(_dots(each, label, rank < _LABELLED)) for rank, each in enumerate(placed)]
    dots = [dot for pair in reversed(pairs) for dot in pair]
    reach = [roof / slope * factor for roof in roofs for factor in (1 / _PAST_THE_RIDGE, _PAST_THE_RIDGE)]
    x = Axis.around(across[0], [*reach, *(dot.x for dot in dots)], across[1])
    y = Axis.around("", [slope * x.low, 1.5 * max(roofs), *(dot.y for dot in dots)], label)
    lines = [
        Line([[(x.low, slope * x.low), (roof / slope, roof), (x.high, roof)]], "roof", name)
        for roof, name in roofs.items()
    ]
    return Chart(x, y, [*lines, Line([[(dot.x, dot.y) for dot in pair] for pair in pairs], "link")], dots)


def _dots(placed: _Placed, label: Callable[[float], str], is_labelled: bool) -> Iterator[Dot]:
    part = placed.part
    sides = {"PyTorch": part.before} | ({"Burnish": part.after} if part.gain else {})
    for at, (side, seconds) in enumerate(sides.items(), 1):
        if seconds:
            title = f"{part.number}. {part.name}, in {side}: {duration(seconds)}, {label(placed.amount / seconds)}"
            style = f"large {part.style} {'hollow' * (side == 'PyTorch')}"
            yield Dot(
                placed.x, placed.amount / seconds, style, title, str(part.number) * is_labelled * (at == len(sides))
            )


def _flops_a_second(rate: float) -> str:
    return f"{flops(rate)}/s"


def _bytes_a_second(rate: float) -> str:
    return f"{text.size(rate)}/s"
