"""`optimize` with an LLM or a solution, and the commands that write files."""

import json

import pytest
from scripted_llm import ScriptedLLM
from sorting import MODEL, RIGHT
from typer.testing import CliRunner

from burnish import pipeline
from burnish.cli.app import app
from burnish.core.errors import BurnishError
from burnish.core.llm import LLM
from burnish.report import approval


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "right.py").write_text(RIGHT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BURNISH_HOME", str(tmp_path / "home"))


@pytest.fixture
def options_of(refused, monkeypatch):
    """What the flags ask of the pipeline, which does not run."""
    seen = []

    def run(model, args, kwargs, options, listener):
        seen.append(options)
        raise BurnishError("Stopped.")

    monkeypatch.setattr(pipeline, "run", run)
    return lambda *words: refused("optimize", *words, "--device", "cpu") and seen[-1]


def test_the_flags_reach_the_pipeline(options_of):
    caps = "--llm-time 2m --llm-tokens 9000 --llm-cost 1.5 --llm-prices 3,15 --llm-reply-tokens 700 --llm-parallel 2"
    options = options_of("model.py", "--llm", "openai:m", *caps.split(), "--policy", "beam", "--interactive")
    assert (options.llm, options.approve) == (LLM("openai:m", "2m", 9000, 1.5, (3, 15), 700, 2, "beam"), approval.ask)
    assert options_of("model.py", "--llm", "anthropic:m").llm == LLM("anthropic:m")
    options = options_of("model.py", "--start-from", "right.py")
    assert (options.start_from.source, options.problem_source, options.llm) == (RIGHT, MODEL, None)
    assert options.uses_solutions and not options_of("model.py", "--no-solutions").uses_solutions


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("optimize model.py --llm-time 10m", "--llm-time is for an LLM's work"),
        ("optimize model.py --interactive", "--interactive is for an LLM's work"),
        ("optimize model.py --llm gpt", "openai:MODEL"),
        ("optimize model.py --llm openai:m --llm-prices 3", "two numbers"),
        ("optimize model.py --llm openai:m --llm-cost 3", "prices"),
        ("optimize model.py --llm openai:m --policy luck", "The policy is 'luck'"),
        ("optimize model.py --start-from absent.py", "Cannot read absent.py"),
        ("optimize model.py --start-from right.py --no-solutions", "rules out"),
        ("draft softmax --llm openai:m --out model.py", "is left as it is"),
        ("export --out model.py", "is left as it is"),
        ("export --out data.jsonl --kind poem", "poem"),
        ("problems --out new --size vast", "vast"),
    ],
)
def test_bad_usage(refused, tmp_path, words, cause):
    with ScriptedLLM([]) as server:
        assert cause in refused(*words.split())
    assert not server.requests and (tmp_path / "model.py").read_text() == MODEL


def test_the_user_changes_a_plan_and_the_result_is_exported(burnish, tmp_path):
    pytest.importorskip("openai")
    words = "optimize model.py --device cpu --budget 0 --force --llm openai:m --llm-parallel 1 --interactive --json"
    plan = "Diagnosis: It sorts.\nChange: Sort faster."
    with ScriptedLLM([plan, f"```python\n{RIGHT.replace('2 * best', 'best + best')}```", plan]) as server:
        result = CliRunner().invoke(app, [*words.split(), "--start-from", "right.py"], input="Do not sort.\nquit\n")
    assert result.exit_code == 0, result.stderr
    assert "Sort faster." in result.stderr and "Do not sort." in server.requests[1].text
    report = json.loads(result.stdout)
    assert report["agent"]["passed"] == 1 and report["regions"][0]["author"]
    assert burnish("report").exit_code == 0 and "Do not sort." in (tmp_path / "report.html").read_text(encoding="utf-8")

    counts = json.loads(burnish("export", "--out", "data.jsonl", "--kind", "solution", "--json").stdout)
    rows = (tmp_path / "data.jsonl").read_text().splitlines()
    assert counts["conversations"] == {"solution": len(rows)} and any("largest" in row for row in rows)


@pytest.mark.parametrize(("code", "status"), [(MODEL, 0), (MODEL.replace("sort(", "sorted("), 1)], ids=["good", "bad"])
def test_a_draft_is_saved_whether_or_not_it_works(burnish, tmp_path, code, status):
    pytest.importorskip("openai")
    with ScriptedLLM([f"```python\n{code}```"]):
        result = burnish("draft", "twice each row's largest", "--llm", "openai:m", "--out", "new/draft.py")
    assert result.exit_code == status, result.stderr
    assert (tmp_path / "new" / "draft.py").read_text().endswith(code)
    assert ("does not work yet" in result.stdout) == bool(status)


def test_problems_are_written_and_never_mixed_with_others(burnish, refused, tmp_path):
    result = burnish("problems", "--out", "new", "--count", 2, "--size", "small", "--json")
    assert sorted(json.loads(result.stdout)["files"]) == sorted(f"new/{file.name}" for file in tmp_path.glob("new/*"))
    assert "left as it is" in refused("problems", "--out", "new", "--count", 2, "--size", "small", "--seed", 1)
    assert len(list(tmp_path.glob("new/*.py"))) == 2
