import flashinfer_sets
import pytest

from burnish.cli.bench import selection
from burnish.core.errors import BurnishError

NAMES = ["2_Gemm_ReLU", "19_ReLU", "20_LeakyReLU", "40_LayerNorm", "100_Loss", "more/plain[1]"]


def test_problems_are_in_the_order_of_their_numbers(tmp_path):
    for name in [*NAMES, "__init__", ".hidden/3_x"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.py").touch()
    assert list(selection.problems(tmp_path)) == NAMES


@pytest.mark.parametrize(
    ("terms", "chosen"),
    [
        ("19-40, 100", [1, 2, 3, 4]),
        ("2", [0]),
        ("relu", [1]),
        ("*ReLU,40_LayerNorm.py", [0, 1, 2, 3]),
        ("plain[1]", [5]),
    ],
)
def test_filters(terms, chosen):
    assert selection.filtered(NAMES, terms) == [NAMES[i] for i in chosen]


@pytest.mark.parametrize("terms", ["19,21", "40-19", "", "Conv*"])
def test_a_term_that_matches_nothing_is_refused(terms):
    with pytest.raises(BurnishError, match="No problem matches"):
        selection.filtered(NAMES, terms)


def test_each_workload_of_a_data_set_is_a_problem(tmp_path, capsys):
    definition, workloads = flashinfer_sets.write(tmp_path)
    (tmp_path / "test_reference.py").touch()
    definition.with_name("broken.json").write_text("{")
    definition.with_name("idle.json").write_text(definition.read_text().replace("gather_w8", "idle"))
    found = selection.problems(tmp_path)
    assert list(found) == ["gather/broken", "gather/gather_w8:1", "gather/gather_w8:2"]
    assert "1 definition" in capsys.readouterr().err
    assert list(selection.problems(definition.parent).values()) == list(found.values())
    assert selection.filtered(list(found), "gather_w8") == list(found)[1:]
    assert selection.filtered(list(found), "*:2,gather_w8.json:2") == list(found)[2:]

    before = list(map(selection.digest_of, found.values()))
    workloads.write_text(workloads.read_text().replace("40", "41"))
    assert [selection.digest_of(path) in before for path in found.values()] == [True, True, False]


def test_shards_cover_each_problem_once():
    assert sorted(name for i in range(1, 5) for name in selection.shard(NAMES, f"{i}/4")) == sorted(NAMES)


def test_samples():
    assert selection.sample(NAMES, 2) == {NAMES[1], NAMES[4]}
    assert selection.sample(NAMES, 9) == set(NAMES)
    assert selection.sample(NAMES, 0) == set()


def test_any_start_of_a_run_is_spread_over_the_suite():
    order = selection.scattered(range(100))
    assert sorted(order) == list(range(100))
    for count in (10, 20, 40, 60):
        assert all(abs(sum(at // 25 == part for at in order[:count]) - count / 4) <= 2 for part in range(4))
