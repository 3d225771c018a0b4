"""Problem files and solution files."""

import pytest
import torch

from burnish import BurnishError
from burnish.checker import Checker, Options, ProblemFile, variants
from burnish.core.device import Device

NORM = "self.norm = nn.BatchNorm1d(width)"


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def checker(request):
    with Checker(request.param) as checker:
        yield checker


@pytest.fixture
def check(checker):
    return lambda problem, solution, **options: checker.check(
        problem, solution, Options(**{"against": "eager", "seed": 1} | options)
    )


def test_a_size_changes_all_that_follows_from_it(written):
    problem = ProblemFile(written("problem", "return x", head='"""Text."""\nfrom __future__ import annotations\n'))
    assert problem.sizes() == {"batch": 6, "width": 32, "shape.0": 32}
    assert problem.define({"width": 5, "batch": 2}).get_inputs()[0].shape == (2, 5)
    assert problem.define({"shape.0": 7}).get_init_inputs() == (7,)
    with pytest.raises(BurnishError, match=r"no size called depth. Its sizes are batch, width, shape.0"):
        problem.define({"depth": 3})


def test_other_sizes_are_those_that_the_problem_allows(written):
    problem = ProblemFile(written("problem", "return x.view(batch, 4, -1).sum(1)"))
    assert variants.other_sizes(problem, Device.of("cpu")) == [{"batch": 1}, {"batch": 5}, {"batch": 12}]


def test_a_solution_for_one_size_is_seen_to_fail_at_another(check, written):
    problem = written("problem", "return x.sum(1)")
    found = check(problem, written("solution", "return x[:, :32].sum(1)"), shapes=[{"batch": 3}, {"width": 33}])
    fewer, wider = found.variants
    assert found.status == "rejected" and found.reason.startswith("With width=33") and found.finding.check == "values"
    assert fewer.verdict.passed and fewer.performance.best.name == "eager" and not wider.verdict.passed
    assert "--shape batch=3 --shape width=33" in found.replay


def test_a_solution_may_return_its_own_weight(check, written):
    bodies = "return self.norm(x), self.norm.bias", NORM
    found = check(written("problem", *bodies), written("solution", *bodies))
    assert found.passed, found.reason


def test_a_crash_at_one_size_does_not_stop_the_others(check, written):
    solution = written("solution", "len(x) == 3 and __import__('os').abort(); return x.exp()")
    found = check(written("problem", "return x.exp()"), solution, shapes=[{"batch": 3}, {"batch": 4}])
    assert found.finding.check == "crash" and [each.verdict.passed for each in found.variants] == [False, True]


def test_a_solution_for_training_mode_is_checked_in_that_mode(check, written):
    problem = written("problem", "return self.norm(x)", NORM)
    solution = written("solution", "return self.norm.train()(x)", NORM)
    found = check(problem, solution, allclose=True)
    assert (found.status, found.mode, found.passes_allclose) == ("passed", "train", True)
    assert "In eval mode it is wrong" in found.notes[0]
    assert check(problem, solution, mode="eval").status == "rejected"


def test_weights_that_match_nothing_come_from_the_seed(check, written):
    problem = written("problem", "return self.linear(x)", "self.linear = nn.Linear(width, 8, bias=False)")
    init = "self.w = nn.Parameter(nn.Linear(width, 8, bias=False).weight.t().contiguous())"
    found = check(problem, written("solution", "return x @ self.w", init))
    assert found.passed and found.weights.unmatched == ("linear.weight",)


def test_kernelbenchs_rule_is_given_beside_ours(check, written):
    problem = written("problem", "return x.relu()")
    lax, strict = (check(problem, written("s", f"return x + {shift}"), allclose=True) for shift in (0, 0.01))
    assert (lax.status, lax.passes_allclose, strict.passes_allclose) == ("rejected", True, False)


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        ("class ModelNew(:", "rejected", "SyntaxError"),
        ("x = 1", "rejected", "neither the class ModelNew"),
        ("import absent_language", "inconclusive", "'absent_language', which is neither installed"),
    ],
)
def test_a_solution_that_does_not_load(check, written, tmp_path, text, status, words):
    (tmp_path / "solution.py").write_text(text)
    found = check(written("problem", "return x.exp()"), tmp_path / "solution.py")
    assert found.status == status and words in found.reason and found.operators == ("exp",)


def test_a_problems_flags_hold_for_the_solution_and_no_longer(check, written):
    problem = written("problem", "return x.exp()", head="import torch\ntorch.backends.cudnn.benchmark = True\n")
    found = check(problem, written("solution", "assert torch.backends.cudnn.benchmark; return x.exp()"))
    assert found.passed and not torch.backends.cudnn.benchmark


def test_a_solution_for_a_gpu_is_not_condemned_on_a_cpu(written):
    with Checker("cpu", spares=0) as checker:
        solution = written("solution", "assert x.is_cuda, 'must be on CUDA'")
        found = checker.check(written("problem", "return x.exp()"), solution)
    assert found.status == "inconclusive" and "--device cuda" in found.reason


def test_triton_runs_with_libdevice_and_an_autotuner(check, written):
    head = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice

@triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 128)], key=["n"])
@triton.jit
def kernel(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, libdevice.tanh(tl.load(x + i, i < n)), i < n)

"""
    forward = "y = torch.empty_like(x); kernel[lambda c: (triton.cdiv(192, c['BLOCK']),)](x, y, 192); return y"
    found = check(written("problem", "return x.tanh()"), written("solution", forward, head=head))
    assert found.passed, found.reason
    (kernel,) = [kernel for kernel in found.activity.kernels if kernel.is_own]
    assert kernel.name == "kernel"


def test_a_slip_is_no_want_of_a_gpu(written):
    with Checker("cpu", spares=0) as checker:
        found = checker.check(written("problem", "return x.exp()"), written("exp_cuda", "return exp_cuda(x)"))
    assert found.status == "rejected" and "NameError" in found.reason


def test_a_solution_may_use_the_problems_globals(check, written, tmp_path):
    text = "class ModelNew(Model):\n    def forward(self, x):\n        return self.norm(x.view(batch, width))\n"
    (tmp_path / "solution.py").write_text(text)
    found = check(written("problem", "return self.norm(x)", NORM), tmp_path / "solution.py")
    assert found.passed, found.reason


def test_lazy_weights_are_matched_by_name(check, written):
    problem = written("problem", "return self.linear(x)", "self.linear = nn.Linear(width, 8)")
    found = check(problem, written("solution", "return self.linear(x)", "self.linear = nn.LazyLinear(8)"))
    assert found.passed and len(found.weights.by_name) == 2


def test_weights_of_its_own_are_named_as_the_likely_fault(check, written):
    problem = written("problem", "return self.linear(x)", "self.linear = nn.Linear(width, 8, bias=False)")
    found = check(problem, written("solution", "return x @ self.w", "self.w = nn.Parameter(torch.randn(width, 8))"))
    assert found.status == "rejected" and "linear.weight under those names" in found.finding.likely
