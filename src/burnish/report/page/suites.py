"""The pages of `burnish bench`: the optimiser's results, and the scores of someone's solutions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict

from burnish.report import bench, scoring_tables
from burnish.report.page.charts import Axis, Chart, Dot, Line, level
from burnish.report.page.rendering import Page, multiple, times
from burnish.report.scoring import Scoresheet, Terms, marks
from burnish.report.suite import Settings, Suite, score


def suite_page(suite: Suite) -> Page:
    rows, scores = suite.rows(), score(suite)
    ends = [end for row in rows if row.speedup for end in (row.speedup.low, row.speedup.high)]
    reruns = [each for each in suite.results if each.variant or each.frozen != suite.settings.frozen]
    values = {
        "suite": suite,
        "scores": scores,
        "figures": list(bench.figures(scores)),
        "ranking": _ranking({row.problem: row.figure for row in rows if row.depends_on_input}, scores.mean),
        "ratios": Axis.around("", [1.0, *ends], multiple),
        "tables": [
            [(row.problem, row) for row in rows if row.depends_on_input],
            [(row.problem, row) for row in rows if not row.depends_on_input],
            [(bench.label(each, suite.settings.frozen), each) for each in reruns],
        ],
        "flags": _flags(suite.settings),
    }
    return Page("suite", suite.settings.suite, values)


def scoring_page(sheet: Scoresheet) -> Page:
    rows, figures = sheet.rows(), marks(sheet)
    rival = scoring_tables.rival_of(sheet)
    samples = [sample for row in rows.values() for sample in row]
    timed = [each for each in samples if each.passed and each.best_pytorch in each.speedups]
    values = {
        "sheet": sheet,
        "marks": figures,
        "rival": rival,
        "figures": list(scoring_tables.figure_tables(figures, rival)),
        "ranking": _ranking({scoring_tables.label(each): each.speedups[each.best_pytorch].value for each in timed}),
        "problems": scoring_tables.problems_table(sheet),
        "samples": [each for each in samples if each.status != "missing"],
        "flags": _flags(sheet.settings),
    }
    return Page("scoring", f"{sheet.settings.solutions} for {sheet.settings.suite}", values)


def _ranking(speedups: Mapping[str, float], mean: float | None = None) -> Chart | None:
    if not speedups:
        return None
    x, y = Axis.counting("Rank", len(speedups) + 1), Axis.around("", [1.0, *speedups.values()], multiple)
    dots = [
        Dot(rank, speedups[name], "better" if speedups[name] > 1 else "timed", f"{name}: {times(speedups[name])}")
        for rank, name in enumerate(sorted(speedups, key=speedups.__getitem__, reverse=True), 1)
    ]
    lines = [Line([[(dot.x, 1.0), (dot.x, dot.y)] for dot in dots], "stem"), level(x, 1.0, "roof", "")]
    return Chart(x, y, lines + ([level(x, mean, "reference", f"mean, {times(mean)}")] if mean else []), dots)


def _flags(settings: Settings | Terms) -> dict[str, object]:
    rest = {name: value for name, value in asdict(settings).items() if name not in ("device", "versions")}
    return {
        name.replace("_", " "): ("off", "on")[value] if isinstance(value, bool) else value
        for name, value in rest.items()
    }
