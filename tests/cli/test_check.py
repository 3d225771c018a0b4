import json
import shlex

import pytest


@pytest.fixture
def solution(problem):
    def write(name, old="", new="", encoding="utf-8"):
        path = problem(name, old, new, encoding)
        path.write_bytes(path.read_bytes().decode(encoding).replace("class Model", "class ModelNew").encode(encoding))
        return path

    return write


def test_a_pass_gives_all_its_evidence_as_json(burnish, problem, solution, tmp_path, device):
    out = tmp_path / "verdict.json"
    result = burnish(
        "check", problem(), solution("s.py", encoding="utf-16"), "--device", device, "--json", "--out", out
    )
    assert result.exit_code == 0, result.output
    found = json.loads(result.stdout)
    assert found == json.loads(out.read_text()) and found["status"] == "passed" and found["frozen"]
    rivals = [rival["name"] for rival in found["performance"]["rivals"]]
    assert rivals[0] == "eager" and len(rivals) == (5 if device == "cuda" else 3), found["notes"]
    assert found["activity"]["kernels"] and found["activity"]["peak_bytes"] >= 30 * 50 * 4
    assert found["isolation"]["kind"] != "none" and found["weights"]["by_name"] == ["scale"]


def test_a_rejection_says_where_and_why_and_its_command_replays_it(burnish, problem, solution):
    wrong = solution("it's [wrong].py", ".softmax(-1)", ".softmax(-1).index_fill(0, torch.tensor(29), 0)")
    first = burnish("check", problem(), wrong, "--device", "cpu")
    assert first.exit_code == 1 and "Rejected." in first.stdout and "50 of 1500" in first.stdout
    assert all(word in first.stdout for word in ("check", "where", "row", "likely", "isolation"))
    (command,) = [line.removeprefix("Replay: ") for line in first.stdout.splitlines() if line.startswith("Replay")]
    assert burnish(*shlex.split(command)[1:]).stdout == first.stdout


def test_bad_input(refused, problem, solution, tmp_path):
    good, answer = problem(), solution("s.py")
    assert "Cannot read" in refused("check", good, tmp_path / "absent.py")
    assert "Cannot read" in refused("check", tmp_path / "absent.py", answer)
    assert "does not define Model" in refused("check", answer, good)
    assert "line 18" in refused("check", problem("broken.py", "randn(30, 50)", "randn(no)"), answer)
    assert "by name" in refused("check", good, answer, "--shape", "3x4")
    assert "no size called n" in refused("check", good, answer, "--shape", "n=4")
    assert "eval, train" in refused("check", good, answer, "--mode", "fast")


def test_backward_rejects_a_solution_whose_values_alone_are_right(burnish, problem, solution):
    wrong = solution("s.py", "x * self.scale", "x * self.scale.detach()")
    arguments = "check", problem(), wrong, "--device", "cpu", "--against", "eager"
    assert burnish(*arguments).exit_code == 0
    result = burnish(*arguments, "--backward")
    assert result.exit_code == 1 and "gradient of scale" in " ".join(result.stdout.split())
