"""The table of where a model's time goes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.console import Group, RenderableType
from rich.text import Text

from burnish.report import text

if TYPE_CHECKING:
    from burnish.pipeline import Entry, Profile
    from burnish.pipeline.padding import Padding

_HEADERS = ("region", ">count", ">time", ">share", ">bytes", ">FLOPs", ">roofline", "bound", ">at most")
_LEGEND = (
    "time, bytes, FLOPs: of one occurrence in PyTorch. roofline: the device's floor over that time. "
    "at most: the whole model's speed-up if the region ran at its floor. *: stays with PyTorch."
)


def profile_table(profile: Profile) -> RenderableType:
    bound = "launch-bound: starting operators takes longer than their work" if profile.launch_bound else None
    whole = (
        f"One call takes {text.duration(profile.seconds)} in eager PyTorch, and the floors of its regions add up to "
        f"{text.duration(profile.floor_seconds)}. It is {bound or 'not launch-bound'}."
    )
    return Group(
        Text(f"{profile.device}, {text.mode(profile.frozen, profile.precision)}", style="bold"),
        text.table(_HEADERS, map(_row, profile.entries)),
        Text(_LEGEND, style="dim"),
        Text(whole, style="bold"),
        *([Text(_padding(profile.padding))] if profile.padding else []),
        *map(Text, profile.notes),
    )


def _padding(padding: Padding) -> str:
    count = f"{padding.padded:,} of {padding.positions:,} positions ({padding.padded / padding.positions:.0%})"
    work = "" if padding.flops_share is None else f", and they take {padding.flops_share:.0%} of the FLOPs"
    skip = f", or optimise with --skip-padding '{padding.skip_padding}'" if padding.skip_padding else ""
    return f"By {padding.argument}, {count} are padding{work}. To spare that, batch inputs of like length{skip}."


def _row(entry: Entry) -> tuple[str, ...]:
    name = text.operators(entry.ops) + ("" if entry.lowered else " *")
    return (
        f"{name}\n{entry.origin}".rstrip(),
        str(entry.count),
        text.duration(entry.seconds),
        f"{entry.share:.0%}",
        text.size(entry.bytes),
        text.flops(entry.flops),
        f"{entry.roofline_share:.0%}",
        entry.bound,
        text.times(entry.best_speedup),
    )
