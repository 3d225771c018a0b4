"""The numbers behind the pictures."""

import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reports import CLIMB, OLDER, REPORT, SEARCHES, SHEET, SUITE, VARYING

from burnish.core.report import Contender, Tried
from burnish.report.page import parts, report_page, roofline, scoring_page, suite_page
from burnish.report.page.charts import Axis
from burnish.report.page.searching import Family, progress


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(1e-12, 1e18), min_size=1, max_size=4), st.integers(0, 10**6))
def test_an_axis_holds_its_values_and_a_few_ticks(values, count):
    for axis, held in ((Axis.around("", [*values, 0, math.inf], repr), values), (Axis.counting("", count), [0, count])):
        assert all(0 < axis.at(value) < 100 for value in held)
        places = [place for place, _ in axis.ticks]
        assert 2 <= len(places) <= 7 and places == sorted(set(places))


def test_progress_counts_every_occurrence_and_no_rejected_candidate():
    chart = progress(SEARCHES)
    assert [(dot.y, dot.style) for dot in sorted(chart.dots)] == [
        (pytest.approx(5e-3), "better"),
        (pytest.approx(6e-3), "timed"),  # the other region's, which came second
        (pytest.approx(7e-3), "timed"),
        (pytest.approx(1.2e-3), "rejected"),
        (pytest.approx(2e-3), "better"),
        (math.inf, "rejected"),
    ]
    (steps,) = chart.lines[-1].strokes
    assert (steps[0], steps[-1]) == ((0, pytest.approx(9e-3)), (6, pytest.approx(2e-3)))


def test_a_tree_lists_children_under_their_parent():
    family = Family(SEARCHES[0])
    assert [(row.place, row.depth, row.status) for row in family.rows] == [
        (0, 0, "timed"),
        (2, 1, "rejected"),
        (3, 1, "best"),
        (4, 2, "rejected"),
        (1, 0, "timed"),
    ]
    assert (family.best.gain, family.outrun) == (8, 2)
    assert family.chart.lines[-1].strokes == [[(1, 5e-4), (0, 2e-3)]]


def test_a_tree_of_any_depth_or_with_false_parents_loses_no_candidate():
    chain = tuple(Tried("a", "", 1.0, parent=place - 1) for place in range(3000))
    family = Family(replace(SEARCHES[0], candidates=chain))
    assert family.rows[-1].depth == len(family.chart.clouds[0].strokes) == 2999 and len(family.chart.single_dots) == 1
    circle = tuple(replace(each, parent=(place + 1) % 5) for place, each in enumerate(CLIMB))
    assert len(Family(replace(SEARCHES[0], candidates=circle, winner=99)).chart.dots) == 5


def test_the_bars_are_as_long_as_the_calls():
    found = parts.parts_of(REPORT)
    slices = parts.slices(found, (12e-3, 2e-3))
    assert [each.seconds for each in slices] == [(8e-3, 1e-3), (1e-3, 1e-3), (1e-3, 1e-3), (pytest.approx(2e-3), 0)]
    before, after = parts.bars(slices, (12e-3, 2e-3))
    assert (before.width, after.width) == (100, pytest.approx(100 / 6))
    assert [width for _, width in after.slices] == pytest.approx([100 / 3] * 3 + [0])


def test_small_parts_share_a_slice_and_a_call_meets_one_bucket():
    slices = parts.slices(parts.parts_of(replace(REPORT, left=REPORT.left * 7)), (None, None))
    assert (len(slices), slices[-1].name, slices[-1].seconds) == (7, "3 other parts", pytest.approx((3e-3, 3e-3)))
    met = parts.in_one_call(parts.parts_of(VARYING), VARYING)
    assert [(part.number, part.region and part.region.sizes) for part in met] == [
        (1, "batch=9..64"),
        (2, "batch=9..64"),
        (3, None),
    ]


def test_the_roofline_places_each_part_under_its_roof():
    found = parts.parts_of(REPORT)
    chart = roofline.arithmetic(found, REPORT.ceilings)
    assert [(dot.x, dot.y) for dot in chart.dots] == [(100, 2.5e10), (100, 2e11)]
    assert chart.lines[0].strokes[0][1] == (100, 1e12)
    chart = roofline.traffic(found, REPORT.ceilings)
    assert [(dot.x, dot.y) for dot in chart.dots] == [(1e5, 1e8), (1e6, 1e9)]
    assert chart.lines[0].strokes[0][1] == pytest.approx((1e4, 1e10))


def test_an_older_report_has_a_speed_up_for_each_baseline_and_one_interval():
    older = replace(OLDER, contenders=tuple(replace(each, speedup=None) for each in OLDER.contenders))
    page = report_page(older, "folder")
    lanes = [(lane.ratio, lane.speedup) for lane in page.values["lanes"].values()]
    assert lanes == [(4, None), (3, REPORT.speedup), (None, None), (None, None)]
    assert page.title == "folder" and "Row 3 is wrong." in page.html() and "the kernel" in page.html()


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"speedup": None, "best_pytorch": None}, "with no race"),
        ({"winner": "torch.compile", "kernels": ()}, "which is not used"),
        ({"winner": "eager", "speedup": None, "contenders": (Contender("eager", None),)}, "see the notes"),
        ({"regions": (), "left": (), "searches": (), "left_to_pytorch": {}}, "no operator was captured"),
        ({"searches": (replace(SEARCHES[0], reference_seconds=None, winner=None),)}, "3</b><span>Ran, and did not win"),
        ({"regions": (replace(REPORT.regions[0], reference_seconds=None, seconds=None),)}, ">not timed<"),
    ],
)
def test_a_run_that_went_otherwise_says_so(change, said):
    assert said in report_page(replace(REPORT, **change)).html() and said not in report_page(REPORT).html()


def test_a_suite_is_ranked_as_it_is_scored_even_before_its_first_result():
    assert [dot.y for dot in suite_page(SUITE).values["ranking"].dots] == [4, 1, 1]
    assert "It has not been run." in suite_page(replace(SUITE, results=())).html()
    assert "0 problems" in suite_page(SUITE.of([])).html() and "0 problems" in scoring_page(SHEET.of([])).html()
