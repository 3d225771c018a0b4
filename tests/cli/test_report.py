import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from reports import REPORT, SEARCHES, SHEET

from burnish.cli import output
from burnish.cli.bench import results
from burnish.core.device import H100
from burnish.core.report import Progress
from burnish.pipeline.journal import Journal
from burnish.runtime import bundle

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    """With a bundle as Burnish 0.1 wrote it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BURNISH_HOME", str(tmp_path / "home"))
    for name, text in json.loads((ROOT / "tests/runtime/bundle_format_1.json").read_text()).items():
        output.write_text(tmp_path / "old.bundle" / name, text)


@pytest.fixture
def page(burnish):
    def run(*words):
        result = burnish("report", *words, "--json")
        assert result.exit_code == 0, result.stderr
        return Path(json.loads(result.stdout)["file"]).read_text(encoding="utf-8")

    return run


def test_a_bundle_of_format_1_gives_a_page_which_the_next_replaces(page):
    assert page("old.bundle") == page("old.bundle") == Path("old.html").read_text(encoding="utf-8")
    assert "<h1>old.bundle</h1>" in page("old.bundle")


def test_each_of_a_bundles_devices_has_a_page(page):
    (first,) = bundle.entries("old.bundle")
    bundle.update("two", lambda: [first, bundle.Entry(replace(first.recipe, device=H100), REPORT)])
    assert "Net in net.py" not in page("two") and "--device 2" in page("two")
    assert "Net in net.py" in page("two", "--device", "H100")


def test_result_files_give_pages(page):
    for name in ("h100-level2", "cpu-recurrent"):
        file = ROOT / "benchmarks" / "results" / f"{name}.json"
        data, html = json.loads(file.read_text()), page(file).replace("<wbr>", "")
        assert f"{data['scores']['mean']:.2f}" in html and all(each in html for each in data["suite"]["problems"])
    output.write_json(Path("scores.json"), results.document(SHEET))
    assert "Row 3 is wrong." in page("scores.json")


def test_without_a_name_it_shows_the_latest_run(page):
    with Journal("Net", "card", None) as tell:
        tell(Progress("search", "tried 5", 0.5, lambda: SEARCHES))
        assert "tried 5" in page() and "stopped" not in page()
    assert "stopped" in page()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "No search has run"),
        ("absent", "There is no bundle"),
        pytest.param("x" * 300, "no bundle", id="a long name"),
        (".", "not a Burnish bundle"),
        ("old.bundle/manifest.json", "not a result file"),
        ("old.bundle/manifest.json --watch", "not a result file"),
        ("old.bundle --out mine.html", "left as it is"),
        ("old.bundle --out old.bundle/page.html", "would lie in the bundle"),
        ("old.bundle --out mine.html/page.html", "Cannot write"),
        ("old.bundle --device H100", "no plan for 'H100'"),
        ("--device cpu", "name a bundle"),
        ("old.bundle --watch --out page.html", "saves none"),
        ("old.bundle --port 8000", "is for --watch"),
    ],
)
def test_what_is_refused(refused, words, cause):
    Path("mine.html").write_text("<html>")
    assert cause in refused("report", *words.split())
    assert Path("mine.html").read_text() == "<html>" and bundle.entries("old.bundle")


def test_watch_follows_a_search_and_then_its_bundle_on_loopback_alone(refused):
    with Journal("An earlier run", "card", None) as tell:
        tell.conclude(REPORT)
    command = [sys.executable, "-m", "burnish", "report", "new", "--watch"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as watcher:
        try:
            port = urlsplit(watcher.stdout.readline().split()[2]).port

            def get(path="/", **headers):
                (connection := HTTPConnection("127.0.0.1", port, timeout=60)).request("GET", path, headers=headers)
                answer = connection.getresponse()
                return answer.status, answer.read().decode(), answer.headers["ETag"]

            assert [each.laddr.ip for each in psutil.Process(watcher.pid).net_connections()] == ["127.0.0.1"]
            assert "Cannot listen" in refused("report", "--watch", "--port", port)
            assert "There is no new yet" in get()[1]
            with Journal("Net", "card", None) as tell:
                tell(Progress("search", "tried 5", 0.5, lambda: SEARCHES))
                status, html, tag = get()
                assert status == 200 and "rows 64 → 32" in html and get(**{"If-None-Match": tag})[:2] == (304, "")
                tell(Progress("check", "assembling"))
                assert "assembling" in get(**{"If-None-Match": tag})[1]
            assert "stopped" in get()[1]
            shutil.copytree("old.bundle", "new")
            Path("new").touch()
            assert "<h1>new</h1>" in get()[1]
            assert get("/old.bundle/report.json")[0] == 404 and get(Host=f"elsewhere.invalid:{port}")[0] == 403
        finally:
            watcher.send_signal(signal.SIGINT)
        assert (watcher.wait(60), watcher.stderr.read()) == (0, "")
