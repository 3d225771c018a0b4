import threading
from dataclasses import replace

import pytest
from reports import KERNEL, OLDER, REPORT, RUNNING, SEARCHES, SHEET, SUITE, VARYING, with_text

from burnish.core.errors import BurnishError
from burnish.report.page import report_page, running_page, scoring_page, suite_page, waiting_page
from burnish.report.watching import Edition, Server

HOSTILE = (
    """"'></title></style></script></pre></svg><img src=x onerror=alert(1)><script>alert(1)</script>{{7*7}}&amp;<!--"""
)
UNFOLD = "document.querySelectorAll('details').forEach(each => each.open = true)"
PAGES = {
    "report": (report_page, REPORT),
    "varying": (report_page, VARYING),
    "older": (report_page, OLDER),
    "running": (lambda entry: running_page(entry, True), RUNNING),
    "waiting": (waiting_page, "There is no bundle."),
    "suite": (suite_page, SUITE),
    "scoring": (scoring_page, SHEET),
}


def words(tab, selector):
    return [" ".join(each.split()) for each in tab.locator(selector).all_inner_texts()]


def test_a_report_has_all_its_parts(visit):
    tab = visit(report_page(REPORT))
    tab.evaluate(UNFOLD)
    x, dash = "\N{MULTIPLICATION SIGN}", "\N{EN DASH}"
    assert words(tab, "#race tbody tr") == [
        f"eager 12 ms 4.00{x} 3.80 to 4.10 1 MB 1.0e-07",
        f"torch.compile best PyTorch 9 ms 3.00{x} 2.90 to 3.20 1 MB 1.0e-07",
        f"torch.compile freezing rejected It is too coarse. {dash} {dash} {dash} {dash} {dash}",
        "Burnish you get this 3 ms 100 kB 1.0e-07",
    ]
    assert words(tab, "#time tbody tr")[0] == f"1 mm gelu net.py:3 2 8 ms 1 ms 8.00{x}"
    before, after = (bar.bounding_box()["width"] for bar in tab.locator(".bar").all())
    assert before / after == pytest.approx(4, rel=0.01)
    assert [tab.locator(f"{part} circle").count() for part in ("#roofline", "#search", "#part-1")] == [4, 6, 5]

    (region,) = words(tab, "#part-1")
    for said in ("net.py:4 y = F.gelu(y) aten.gelu float32[8, 16]", "2.5e-07", "1 Row 3 is wrong.", "rows 64 → 32"):
        assert said in region
    assert tab.locator("#part-1 pre").text_content() == KERNEL.source
    assert "Keep a heap." in words(tab, "#search-c-1")[0] and "Its time is used up." in words(tab, "#llm")[0]
    assert words(tab, "#left .alone") == [
        "2 add PyTorch is faster. net.py:5 y = y + 1 1 ms",
        "3 sort The compiler has no lowering for it. net.py:6 return y.sort() 1 ms",
        "topk It reads only frozen weights, and so runs once, before the first call. 2 calls",
    ]
    assert all(said in words(tab, "#setup")[0] for said in ("Some card", "torch 2.11.0", "budget 12 s"))


@pytest.mark.parametrize("name", PAGES)
def test_text_stays_text_and_fits_a_phone(visit, name):
    make, data = PAGES[name]
    plain, hostile = (
        visit(make(with_text(data, text)), width=360) for text in ("x", HOSTILE + "\ud800\u202e" + "W" * 200)
    )
    # Only the colours of source may differ.
    elements = (
        "[...document.querySelectorAll(':not(pre *, code *)')].map(each => each.tagName + each.getAttributeNames())"
    )
    assert hostile.evaluate(elements) == plain.evaluate(elements)
    assert HOSTILE + "??W" in hostile.locator("main").text_content() and not hostile.locator("img").count()
    for tab in (plain, hostile):
        tab.evaluate(UNFOLD)
        assert tab.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize("scripts", [True, False])
def test_a_small_region_of_a_large_model_is_there_when_it_is_opened(visit, scripts):
    tab = visit(
        report_page(with_text(replace(REPORT, regions=REPORT.regions[1:] * 14), HOSTILE)), java_script_enabled=scripts
    )
    assert tab.locator("#part-14 pre").count() == (not scripts)
    tab.click("#part-14 > summary")
    assert tab.locator("#part-14 pre").text_content() == KERNEL.source + HOSTILE and not tab.locator("img").count()


def test_no_script_but_its_own_may_run(browser):
    with browser.new_page() as tab:
        tab.set_content(waiting_page("").html().replace("<main>", "<main><script>document.title = 'ran'</script>"))
        assert "Burnish" in tab.title()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_its_text_can_be_read_in_either_scheme(visit, scheme):
    tab = visit(report_page(REPORT), color_scheme=scheme)

    def brightness(name):
        tab.evaluate(f"document.body.style.outlineColor = 'var(--{name})'")
        channels = tab.evaluate(r"getComputedStyle(document.body).outlineColor.match(/\d+/g).map(Number)")
        return 0.05 + sum(w * (c / 255) ** 2.2 for w, c in zip((0.2126, 0.7152, 0.0722), channels, strict=True))

    grounds = list(map(brightness, ("page", "card", "well", "tint")))
    inks = list(map(brightness, ("ink", "soft", "accent", "good", "bad", "keyword", "literal")))
    dim, bright = (inks, grounds) if scheme == "light" else (grounds, inks)
    assert min(bright) / max(dim) > 4.5


def test_a_link_opens_its_region_and_a_heading_sorts(visit):
    tab = visit(report_page(REPORT))
    assert not tab.locator("#part-2 .strip").is_visible()
    tab.click("a[href='#part-2']")
    assert tab.locator("#part-2 .strip").is_visible()

    tab = visit(suite_page(SUITE))
    for order in (["won", "lost", "failed"], ["lost", "failed", "won"]):
        tab.click("#counted th:text('Speed-up')")
        assert [name.split()[0] for name in words(tab, "#counted tbody th")] == order


def test_a_live_page_follows_a_run_to_its_end_and_keeps_what_was_opened(visit):
    entries = []

    def latest():
        if not entries:
            raise BurnishError("No search has run.")
        return Edition(len(entries), lambda: running_page(entries[-1], True))

    with Server(latest) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        tab = visit(server.url)
        assert "No search has run." in words(tab, "main")[0]
        entries.append(replace(RUNNING, searches=SEARCHES[:2]))
        tab.click("#search-b-0 > summary")
        entries.append(RUNNING)
        tab.wait_for_selector("#search-c-1")
        assert tab.locator("#search-b-0 .plot").is_visible() and not tab.locator("#search-c-1 .plot").is_visible()
        entries.append(replace(RUNNING, report=REPORT))
        tab.wait_for_selector("nav a[href='#race']")
        server.shutdown()
    tab.wait_for_selector("#connection:text('disconnected')")
    assert tab.locator("#race").is_visible()
