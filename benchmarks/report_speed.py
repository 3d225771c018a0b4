"""How long a report of many candidates takes to make, and to open in headless Chromium.

    python benchmarks/report_speed.py [--candidates 5000] [--out results.json]

The report is made up, from a seed: all candidates in one region, which is open on the page, and then spread over 100.
A tenth are rejected, and each region has 200 lines of kernel. Opening lasts from the request for the file until a
frame has been drawn, in a new tab of a browser that is running. Each figure is the median of five.
"""

from __future__ import annotations

import argparse
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from _browser import PROGRAM, chromium
from _results import Results
from playwright.sync_api import Browser

from burnish.core.device import Device
from burnish.core.plan import Kernel
from burnish.core.report import Anatomy, Contender, Operation, RegionReport, Report, SearchReport, Tried
from burnish.core.roofline import Ceilings, Work
from burnish.core.verdict import Speedup, Verdict
from burnish.report.page import report_page

REPEATS = 5
DRAWN = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"
PASSED = Verdict("passed", error=1e-7, reference_error=2e-7)


def made_up_search(key: str, count: int, dice: random.Random) -> SearchReport:
    """A climb: each candidate varies the best before it."""
    tried, best, least = [Tried("compiler", "recipe direct", 1e-3, moment=0.0)], 0, 1e-3
    for place in range(1, count):
        seconds, change = least * dice.lognormvariate(0.25, 0.11), f"t{place % 7}: rows 64 → {2 ** dice.randrange(9)}"
        verdict = Verdict("rejected", f"{place} of 65536 elements are wrong, in the last 5 columns.")
        tried.append(Tried("compiler", change, seconds, verdict if dice.random() < 0.1 else None, best, float(place)))
        if seconds < least and not tried[-1].verdict:
            best, least = place, seconds
    return SearchReport(key, ("addmm", "gelu"), "model.py:7", 1, 2e-3, tuple(tried), best)


def made_up_report(candidates: int, regions: int) -> Report:
    dice = random.Random(0)
    searches = [made_up_search(f"key{number}", candidates // regions, dice) for number in range(regions)]
    operations = (Operation("aten.addmm.default", "float32[64, 1024]", "model.py:7", "x = F.gelu(self.up(x))"),) * 4
    kernel = Kernel(
        "kernel", "triton", "    x1 = tl.load(pointer + rows * 1024 + columns, mask=rows < 64)  # x\n" * 200
    )

    def region(search: SearchReport) -> RegionReport:
        anatomy = Anatomy(search.key, operations, Work(dice.randrange(10**6, 10**8), 10**9), (kernel,), PASSED)
        times = search.reference_seconds, search.candidates[search.winner or 0].seconds
        return RegionReport(
            search.ops, search.origin, 1, ("kernel",), "", *times, len(search.candidates), anatomy=anatomy
        )

    speedup = Speedup(2.0, 1.9, 2.1)
    contenders = Contender("eager", regions * 2e-3, speedup=speedup), Contender("burnish", regions * 1e-3, PASSED)
    outcome = "burnish", contenders, "eager", speedup, (kernel,), 1.0, tuple(map(region, searches)), {}, 600.0
    ceilings = Ceilings(1e11, {torch.float32: 1e13}, 1e-6)
    return Report("Made up", {}, True, *outcome, model="Made up", ceilings=ceilings, searches=tuple(searches))


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_a_tab(browser: Browser, file: Path) -> tuple[float, float]:
    """To open it, and then to unfold everything on it."""
    with browser.new_page() as tab:
        opening = seconds_of(lambda: (tab.goto(file.as_uri()), tab.evaluate(DRAWN)))
        unfold = f"document.querySelectorAll('details').forEach(each => each.open = true); {DRAWN}"
        return opening, seconds_of(lambda: [tab.evaluate(unfold) for _ in ("the regions", "what they hold")])


def measure(report: Report, browser: Browser, file: Path) -> dict[str, float]:
    making = [seconds_of(lambda: file.write_text(report_page(report).html(), "utf-8")) for _ in range(REPEATS)]
    opening, unfolding = zip(*(in_a_tab(browser, file) for _ in range(REPEATS)), strict=True)
    seconds = {"make_seconds": making, "open_seconds": opening, "unfold_seconds": unfolding}
    return {"bytes": file.stat().st_size} | {name: round(statistics.median(each), 3) for name, each in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--candidates", type=int, default=5000)
    parser.add_argument("--out", type=Path)
    asked = parser.parse_args()
    if not PROGRAM:
        sys.exit("There is no Chromium on the PATH. Install it.")
    with chromium() as browser, tempfile.TemporaryDirectory() as folder:
        settings = {"candidates": asked.candidates, "chromium": browser.version}
        results = Results(asked.out, "report-speed", Device.of("cpu"), settings, ["playwright"])
        for name, regions in {"1 region": 1, "100 regions": 100}.items():
            results.add(name, measure(made_up_report(asked.candidates, regions), browser, Path(folder, "report.html")))
            print(name, results[name])


if __name__ == "__main__":
    main()
