import json
import shutil
from dataclasses import replace

from burnish.runtime import bundle


def test_a_bundle_from_elsewhere_is_checked_tuned_built_and_merged(burnish, refused, problem, tmp_path):
    def done(*words):
        result = burnish("bundle", *words, "--json")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    target, folder, quick = problem(), tmp_path / "bundle", ("--budget", 0, "--device", "cpu")
    assert burnish("optimize", target, "--force", *quick, "--out", folder).exit_code == 0
    recipe, report = bundle.read(folder)
    bundle.write(folder, replace(recipe, device=replace(recipe.device, name="[red]Z80")), report)
    theirs = shutil.copytree(folder, tmp_path / "theirs")

    checked = done("check", folder, target, "--device", "cpu")
    assert checked["verdict"]["status"] == "passed" and "Z80" in checked["differences"][0]
    assert "another model" in refused("bundle", "check", folder, problem("other.py", "50", "40"), "--device", "cpu")

    assert done("tune", folder, target, *quick)["kernels"]
    assert not done("check", folder, target, "--device", "cpu")["differences"]
    assert [bool(each["binaries"]) for each in done("build", folder)["entries"]] == [True, True]
    merged = done("merge", folder, theirs, "--out", folder)["entries"]
    assert [(each["device"], bool(each["binaries"])) for each in merged] == [("[red]Z80", False), (report.device, True)]
    assert "[red]Z80" in burnish("bundle", "list", folder).stdout


def test_a_folder_that_is_no_bundle_is_refused_and_left_alone(refused, problem, tmp_path):
    target = problem()
    for words in (["list"], ["build"], ["check", target], ["tune", target], ["merge", "--out", tmp_path / "out"]):
        assert "not a Burnish bundle" in refused("bundle", words[0], tmp_path, *words[1:])
    assert list(tmp_path.iterdir()) == [target]
