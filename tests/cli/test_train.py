import json

from burnish.runtime import bundle


def test_a_step_is_optimised_within_a_limit_and_its_page_says_so(burnish, problem, tmp_path):
    words = ["--train", "--memory", "1MiB", "--budget", 0, "--force", "--device", "cpu", "--out", tmp_path / "bundle"]
    run = burnish("optimize", problem(), *words, "--json")
    assert run.exit_code == 0, run.stderr
    assert "backward" in json.dumps(json.loads(run.stdout))
    (entry,) = bundle.entries(tmp_path / "bundle")
    assert entry.recipe.contract.trains and not entry.recipe.frozen and entry.report.training.most_bytes == 1 << 20
    assert burnish("report", tmp_path / "bundle", "--out", tmp_path / "page.html").exit_code == 0
    assert "a forward and a backward pass, within 1.0 MiB" in (tmp_path / "page.html").read_text()


def test_a_limit_must_be_an_amount(refused, problem):
    assert "not an amount of memory" in refused("optimize", problem(), "--memory", "much")
