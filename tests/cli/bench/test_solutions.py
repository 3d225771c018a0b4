import flashinfer_sets
import pytest

from burnish.cli.bench import selection, solutions
from burnish.core.errors import BurnishError

PROBLEMS = ["kb/level1/1_Gemm", "kb/level1/23_Softmax", "kb/level2/23_Conv", "kb/level2/1_Gemm"]


@pytest.fixture
def matched(tmp_path):
    def match(folder, *files, problems=PROBLEMS):
        for name in [*problems, *(f"run/{file}" for file in files)]:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / f"{name}.py").touch()
        found = solutions.match(tmp_path / "run", selection.problems(tmp_path / folder))
        return {problem: list(samples) for problem, samples in found.solutions.items() if samples}, found.strays

    return match


def test_by_the_name_of_the_file_or_of_its_folder(matched):
    files = ["23_softmax", "1_Gemm/10", "1_Gemm/2", "1_Gemm/_shared", "other/23_Softmax", "23", ".old/1_Gemm"]
    assert matched("kb/level1", *files) == (
        {"1_Gemm": ["1_Gemm/2.py", "1_Gemm/10.py"], "23_Softmax": ["23_softmax.py", "other/23_Softmax.py"]},
        ["23.py"],
    )


def test_folders_decide_between_problems_of_one_name(matched):
    assert matched("kb", "level2/1_Gemm", "level1/1_Gemm/a", "1_Gemm", "23_Conv") == (
        {
            "level1/1_Gemm": ["level1/1_Gemm/a.py"],
            "level2/1_Gemm": ["level2/1_Gemm.py"],
            "level2/23_Conv": ["23_Conv.py"],
        },
        ["1_Gemm.py"],
    )


def test_a_run_of_kernelbench_with_a_sample_that_was_never_written(matched):
    first, second, other, lost = (
        f"level_{level}_problem_{number}_sample_{sample}_kernel"
        for level, number, sample in [(1, 23, 0), (1, 23, 1), (2, 23, 1), (1, 2, 0)]
    )
    found, strays = matched("kb", first, second, other, lost)
    assert found["level1/23_Softmax"] == [f"{first}.py", f"{second}.py"]
    assert found["level2/23_Conv"] == [f"{other}.py", "sample 0"]
    assert strays == [f"{lost}.py"]
    assert matched("kb/level2")[1] == [f"{name}.py" for name in (lost, first, second)]


def test_a_folder_of_no_level_takes_a_run_of_one(matched):
    one, two = (f"level_{level}_problem_7_sample_0_kernel" for level in (1, 2))
    assert matched("mine", one, problems=["mine/07_x"]) == ({"07_x": [f"{one}.py"]}, [])
    with pytest.raises(BurnishError, match="matches a problem"):
        matched("mine", two)


def test_a_solution_to_a_definition_is_one_to_each_workload(matched, tmp_path):
    flashinfer_sets.write(tmp_path / "set")
    assert matched("set", "gather_w8")[0] == {f"gather/gather_w8:{number}": ["gather_w8.py"] for number in (1, 2)}


def test_one_folder_may_lie_inside_the_other(matched, tmp_path):
    assert matched("run/problems", "a", problems=["run/problems/a"]) == ({"a": ["a.py"]}, [])
    assert list(selection.problems(tmp_path / "run", without=tmp_path / "run/problems")) == ["a"]
