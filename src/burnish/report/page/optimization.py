"""The page of one optimisation, finished or still running."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from burnish.core.report import Contender, Report, SearchReport
from burnish.core.verdict import Speedup
from burnish.pipeline.journal import Entry
from burnish.report import closing
from burnish.report.page import parts, roofline
from burnish.report.page.charts import Axis
from burnish.report.page.rendering import Page, multiple
from burnish.report.page.searching import Family, progress

_STAGES = ("capture", "search", "agent", "check", "race")


class Lane(NamedTuple):
    """One side of the race."""

    contender: Contender
    error: float | None
    ratio: float | None  # of its time to Burnish's
    speedup: Speedup | None  # the same with its interval, which an older report has only for best PyTorch


def report_page(report: Report, name: str = "") -> Page:
    """`name` stands in for the model's, which an older report lacks."""
    lanes = {each.name: _lane(each, report) for each in report.contenders}
    everything = parts.parts_of(report)
    timed = parts.in_one_call(everything, report)
    seconds = {each.name: each.seconds for each in report.contenders if not report.ranges}
    wholes = seconds.get("eager"), seconds.get("burnish")
    slices = parts.slices(timed, wholes)
    families = _families(report.searches)
    keys = {part.anatomy.key for part in everything if part.anatomy and part.region}
    listed = {op for part in everything if not part.region for op in part.ops}
    ratios = [end for lane in lanes.values() if lane.speedup for end in (lane.speedup.low, lane.speedup.high)]
    values = {
        "report": report,
        "lanes": lanes,
        "ratios": Axis.around("", [1.0, *ratios, *(lane.ratio or 1.0 for lane in lanes.values())], multiple),
        "batches": closing.batches_table(report) if report.batches else None,
        "parts": everything,
        "timed": timed,
        "slices": slices,
        "bars": parts.bars(slices, wholes),
        "arithmetic": report.ceilings and roofline.arithmetic(timed, report.ceilings),
        "traffic": report.ceilings and roofline.traffic(timed, report.ceilings),
        "progress": progress(report.searches),
        "tried": sum(len(each.candidates) for each in report.searches) or sum(each.tried for each in report.regions),
        "families": families,
        "elsewhere": [family for key in families if key not in keys for family in families[key]],
        "unlisted": {op: count for op, count in report.left_to_pytorch.items() if op not in listed},
        "training": list(closing.training_remarks(report.training)) if report.training else [],
        "weights": list(closing.quantisation_remarks(report.quantisation)) if report.quantisation else [],
        "agent": list(closing.agent_remarks(report.agent)) if report.agent else [],
    }
    return Page("report", report.model or name or "A model", values)


def running_page(entry: Entry, is_running: bool) -> Page:
    if entry.report:
        return report_page(entry.report)
    searches = sorted(entry.searches, key=lambda search: -search.count * (search.reference_seconds or 0.0))
    values = {
        "entry": entry,
        "is_running": is_running,
        "stages": [stage for stage in _STAGES if stage != "agent" or entry.stage == stage],
        "progress": progress(entry.searches),
        "tried": sum(len(search.candidates) for search in searches),
        "families": [Family(search) for search in searches if search.candidates],
    }
    return Page("running", entry.model, values)


def waiting_page(reason: str) -> Page:
    return Page("waiting", "Nothing to show yet", {"reason": reason})


def _lane(contender: Contender, report: Report) -> Lane:
    ours = next((each.seconds for each in report.contenders if each.name == "burnish"), None)
    ratio = contender.seconds / ours if contender.seconds and ours and contender.name != "burnish" else None
    speedup = contender.speedup or (report.speedup if contender.name == report.best_pytorch else None)
    return Lane(contender, closing.error_of(contender, report), speedup.value if speedup else ratio, speedup)


def _families(searches: Sequence[SearchReport]) -> dict[str, list[Family]]:
    """By the key of their reference."""
    found: dict[str, list[Family]] = defaultdict(list)
    for search in searches:
        found[search.key] += [Family(search)] if search.candidates else []
    return dict(found)
