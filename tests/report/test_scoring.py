from itertools import combinations
from statistics import fmean

import pytest

from burnish.core.verdict import Speedup
from burnish.report.scoring import MISSING, Fast, Kind, Sample, Scoresheet, Terms, Tries, kind_of, marks, pass_at

TERMS = Terms("suite", "run", "card", {}, "best", True, False, 600)


def passed(problem, solution, eager, best, **more):
    speedups = {"eager": Speedup(eager, eager, eager), "compile": Speedup(best, best, best)}
    return Sample(problem, solution, "d", "passed", speedups=speedups, best_pytorch="compile", **more)


def test_the_figures_of_a_sheet():
    results = (
        passed("a", "0", 3, 1.6, has_own_kernels=True, passes_allclose=True, operators=("relu", "addmm")),
        Sample("a", "1", "d", "rejected", check="values", passes_allclose=True),
        passed("b", "0", 1.2, 1.0, passes_allclose=False, operators=("relu",)),
        Sample("c", "0", "d", "inconclusive", passes_allclose=True, operators=("mm",)),
    )
    entries = {"a": {"0": "d", "1": "d"}, "b": {"0": "d"}, "c": {"0": "d", "1": MISSING}, "d": {}}
    found = marks(Scoresheet(TERMS, ("a", "b", "c", "d", "lost"), (), results, entries))
    assert found.samples == {"passed": 2, "rejected": 1, "inconclusive": 1, "missing": 2, "error": 1}
    assert found.fast_p["0"] == Fast(0.3, 0.1, 0.3, 0.1)
    assert found.fast_p["1"] == Fast(0.1, 0.1, 0.3, 0.1)
    assert found.fast_p["2"] == Fast(0, 0, 0.1, 0.1)
    assert found.pass_at == {"1": Tries(0.3, 0.3, 0.1), "2": Tries(0.4, 0.4, 0.2)}
    assert found.kinds == {
        "matmul": Kind(2, 0.25, 0.75, 0.25),
        "elementwise": Kind(1, 1, 0, 0),
        "unknown": Kind(2, 0, 0, 0),
    }
    assert found.rejections == {"values": 1}
    assert (found.only_allclose_passes, found.only_burnish_passes) == ((("a", "1"),), (("b", "0"),))


@pytest.mark.parametrize(("k", "samples", "successes"), [(1, 7, 2), (3, 7, 2), (6, 7, 2), (2, 5, 0), (5, 5, 1)])
def test_pass_at_k_is_the_mean_over_all_choices(k, samples, successes):
    expected = fmean(min(choice) < successes for choice in combinations(range(samples), k))
    assert pass_at(k, samples, successes) == pytest.approx(expected)


def test_a_changed_or_removed_solution_loses_its_result():
    results = tuple(passed("a", name, 2, 2) for name in ("kept", "changed", "removed"))
    old = Scoresheet(TERMS, ("a",), (), results, {"a": {each.solution: "d" for each in results}})
    new = old.joined(Scoresheet(TERMS, ("a",), entries={"a": {"kept": "d", "changed": "e"}}))
    assert [(each.solution, each.status) for each in new.rows()["a"]] == [("kept", "passed"), ("changed", "error")]


@pytest.mark.parametrize(
    ("operators", "kind"),
    [
        ("addmm _scaled_dot_product_efficient_attention", "attention"),
        ("addmm _cudnn_rnn", "recurrent"),
        ("convolution max_pool2d_with_indices", "convolution"),
        ("aten.bmm.default aten._softmax.default", "matmul"),
        ("_log_softmax nll_loss_forward", "loss"),
        ("native_layer_norm mean", "normalisation"),
        ("cumsum flip", "scan or sort"),
        ("linalg_vector_norm div", "reduction"),
        ("embedding", "indexing"),
        ("maximum clamp_min relu_ normal", "elementwise"),
    ],
)
def test_kinds(operators, kind):
    assert kind_of([Sample("Gemm", "", "", "passed", operators=tuple(operators.split()))]) == kind
