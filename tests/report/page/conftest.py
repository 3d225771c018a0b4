import runpy
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("playwright")
    helper = runpy.run_path(Path(__file__).parents[3] / "benchmarks" / "_browser.py")
    if not helper["PROGRAM"]:
        pytest.skip("needs Chromium")
    with helper["chromium"]() as browser:
        yield browser


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page, or an address. The test fails if that complains, or asks for anything else."""
    tabs, faults = [], []

    def visit(page, width=1200, **settings):
        if not isinstance(url := page, str):
            (file := tmp_path / f"{len(tabs)}.html").write_text(page.html(), encoding="utf-8")
            url = file.as_uri()
        tabs.append(tab := browser.new_page(viewport={"width": width, "height": 800}, **settings))
        tab.on("request", lambda request: request.url == url or faults.append(request.url))
        tab.on("pageerror", lambda error: faults.append(error))
        tab.on("console", lambda message: "ERR_CONNECTION" in message.text or faults.append(message.text))
        tab.goto(url)
        return tab

    yield visit
    for tab in tabs:
        tab.close()
    assert not faults
