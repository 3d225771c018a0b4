"""Each rule applies where it pays, and what the compiler makes of the result passes the judge."""

from dataclasses import replace
from fnmatch import fnmatch

import pytest
import torch
import torch.nn.functional as F
from compiling import TARGETS, assert_like_eager, device_of, moved, placed, run
from rewriting import CPU, Model, at_each_call, evaluated

from burnish import runtime
from burnish.capture import trace
from burnish.compiler import Compiler
from burnish.compiler.compile import Settings, compile_problem
from burnish.compiler.pieces import pieces_of
from burnish.compiler.rewrite import RULES, rewritten
from burnish.core.plan import Launch, Symbol, op_names
from burnish.core.precision import Precision
from burnish.core.problem import Problem
from burnish.judge import check_callables
from burnish.runtime.hoist import hoist


def norm(y, weight, bias, mean, spread):
    return F.batch_norm(y, mean, spread * spread + 0.1, weight, bias)


def centred(x, w, b):
    y = F.conv_transpose2d(x, w, b, 2, 1)
    return y - y.mean((2, 3), keepdim=True)


def signed_pool(x, s, b):
    return F.max_pool2d(torch.tanh(x) * s + b, 2)


LINEAR, FILTERS, VECTORS = [(64, 48), (64,)], [(16, 4, 3, 3), (16,)], [(16,)] * 4
IMAGES = (4, 4, 24, 24)
# The rule, the input, the weights, the function, and the calls that are left.
CASES = {
    "norm": ("fold", IMAGES, FILTERS + VECTORS, lambda x, w, b, *v: norm(F.conv2d(x, w, b), *v), "convolution"),
    "grouped": (
        "fold",
        IMAGES,
        [(4, 8, 3, 3), (16, 1, 1)],
        lambda x, w, s: F.conv_transpose2d(x, w, None, 2, groups=2) * s,
        "convolution",
    ),
    "scaled": ("fold", (2, 16, 48), [*LINEAR, (64,)], lambda x, w, b, s: (F.linear(x, w, b) - s) / 3, "addmm"),
    "row sums": ("sums", (32, 48), LINEAR, lambda x, w, b: F.linear(x, w, b).sum(1), "addmm"),
    "pooled columns": ("sums", (32, 48), LINEAR, lambda x, w, b: F.avg_pool1d(F.linear(x, w, b)[:, None], 4), "addmm"),
    "pooled filter": ("sums", IMAGES, FILTERS, lambda x, w, b: F.avg_pool2d(F.conv2d(x, w, b), 4), "convolution"),
    "pooled phases": (
        "sums",
        (4, 16, 12, 12),
        [FILTERS[0], (4,)],
        lambda x, w, b: F.avg_pool2d(F.conv_transpose2d(x, w, b, 2, 1), 2),
        "convolution",
    ),
    "global mean": (
        "sums",
        IMAGES,
        FILTERS,
        lambda x, w, b: F.adaptive_avg_pool2d(F.conv2d(x, w, b, 1, 1), 1),
        "sum cat sum cat *mm*",
    ),
    "mean of rows": ("sums", IMAGES, FILTERS, lambda x, w, b: F.conv2d(x, w, b, 2).mean(2), "sum sum cat convolution*"),
    "centred": ("sums", IMAGES, [(4, 16, 3, 3), (16,)], centred, "sum cat sum cat *mm* convolution sub"),
    "mean of a norm": ("sums", (4, 16, 900), VECTORS[:2], lambda x, *w: F.group_norm(x, 4, *w).mean(2), "var_mean *"),
    "pools": ("pools", IMAGES, [], lambda x: F.max_pool2d(F.max_pool2d(x, 2), 3), "max_pool2d_with_indices"),
    "signs": ("extremes", IMAGES, [(4, 1, 1)] * 2, signed_pool, "mul max_pool2d_with_indices mul tanh mul add"),
    "pooled norm": (
        "extremes",
        (4, 16, 40, 40),
        VECTORS[:2],
        lambda x, *w: F.max_pool2d(F.group_norm(x, 4, *w), 4),
        "var_mean * mul max_pool2d_with_indices mul sub *",
    ),
    "least": ("extremes", (32, 300), [], lambda x: torch.sigmoid(1 - x).amax(1), "amin rsub sigmoid"),
    "masked logarithm": (
        "extremes",
        (8, 300, 16),
        [],
        lambda x: (x.relu().log1p() * (x[..., :1] > 0)).amax(1),
        "gt relu mul amax log1p",
    ),
    "chain": ("chains", (32, 48), [*LINEAR, (24, 64)], lambda x, w, b, v: F.linear(F.linear(x, w, b), v), "addmm"),
    "scores": ("chains", (2, 128, 8), [], lambda x: x @ x.mT @ x, "bmm bmm"),
    "siblings": (
        "siblings",
        (64, 256),
        [(4, 256), (6, 256)],
        lambda x, *w: [F.linear(x, v) for v in w],
        "mm clone clone",
    ),
    "one element": ("drop", (32, 48), [], lambda x: x.sum(1, True).logsumexp(1, True).mean(1, True), "sum"),
}


def example(case, frozen=True):
    _, shape, weights, function, _ = CASES[case]
    model, x = Model(function, *weights), torch.randn(shape)
    return model, x, model.problem(x, frozen)


def default(problem, rules):
    return compile_problem(problem, Settings(pieces_of(problem, rules).options[0][0], rewrites=rules)).plan


def verdict_on(plan, model, x):
    executable = runtime.Executable(plan, CPU)

    def candidate(x):
        results = executable(x, *model.weights)
        return list(results) if len(results) > 1 else results[0]

    return check_callables(model, {"it": candidate}, (x,), redraw_weights=True)["it"]


@pytest.mark.parametrize("case", CASES)
def test_a_rule_leaves_less_to_do_and_passes_the_judge(case):
    rule, *_, left = CASES[case]
    model, x, problem = example(case)
    rewriting = rewritten(problem)
    assert rule in rewriting.rules and rewritten(problem, rewriting.rules).plan.key == rewriting.plan.key
    assert fnmatch(" ".join(at_each_call(rewriting.plan)), left)
    verdict = verdict_on(default(problem, rewriting.rules), model, x)
    assert verdict.passed, verdict.reason


def test_every_rule_has_a_case():
    assert {rule for rule, *_ in CASES.values()} == set(RULES)


@pytest.mark.parametrize("case", ["row sums", "pooled phases", "signs"])
def test_a_live_plan_does_the_work_on_weights_in_kernels(case):
    model, x, problem = example(case, frozen=False)
    plan = default(problem, rewritten(problem).rules)
    assert CASES[case][0] in rewritten(problem).rules and not op_names(plan)
    assert verdict_on(plan, model, x).passed


@pytest.mark.parametrize("case", ["row sums", "pooled filter", "global mean", "signs", "chain", "siblings"])
@pytest.mark.parametrize("target", TARGETS[1:])
def test_rewritten_plans_run_on_a_card(target, case):
    model, x, problem = example(case)
    device, tensors = device_of(target), placed([x, *model.weights], target)
    plan = moved(rewritten(problem).plan, str(device))  # at these sizes a card has nothing to gain from a rule
    plan = default(Problem(plan, device), ())
    assert_like_eager(run(plan, tensors, target), model.function, tensors)


def test_signs_are_taken_anew_when_the_weights_change():
    x, scale, bias = torch.randn(IMAGES), torch.ones(4, 1, 1), torch.randn(4, 1, 1)
    problem = Model(signed_pool, scale, bias).problem(x)
    candidate = Compiler().propose(problem)[0]
    assert candidate.settings["rewrites"] == ["extremes"]
    frozen, live = runtime.Executable(candidate.plan, CPU, [scale, bias]), runtime.Executable(candidate.plan, CPU)
    x[0, :, 0, :2] = torch.tensor([-torch.inf, torch.inf])
    for scales in ([1.0, 2.0, 3.0, 4.0], [-1.0, 0.0, 2.0, -0.5], [0.0, -0.0, -2.0, 1.0]):
        scale.copy_(torch.tensor(scales).view(4, 1, 1))
        frozen.refresh()
        for (result,) in (frozen(x), live(x, scale, bias)):
            torch.testing.assert_close(result, signed_pool(x, scale, bias))


def test_a_mean_of_a_convolution_reads_each_place_once():
    problem = Model(lambda x, w: F.conv2d(x, w, None, 2, 2, 3).mean((2, 3)), (64, 4, 5, 5)).problem(torch.rand(IMAGES))
    plan = rewritten(problem).plan
    slices = [step for step in plan.steps if plan.inputs[0] in step.reads]
    rows = [row for step in slices for row in range(*step.args[2:])]
    assert {(step.op, step.args[1]) for step in slices} == {("aten.slice.Tensor", 2)} and len(rows) == len(set(rows))


def test_work_on_frozen_weights_is_in_no_kernel_that_runs_at_each_call():
    _, _, problem = example("row sums")
    prepare, steady = hoist(default(problem, rewritten(problem).rules))
    assert "sum" in op_names(prepare) and all(isinstance(step, Launch) or step.is_view for step in steady.steps)
    assert max(torch.Size(steady.specs[name].shape).numel() for name in steady.weights) == 48


def test_large_live_weights_are_not_folded():
    model = Model(lambda x, w, s: F.linear(x, w) * s, (256, 256), (256,))
    x = torch.randn(8, 256)
    assert rewritten(model.problem(x)).rules == ("fold",) and not rewritten(model.problem(x, frozen=False)).rules


def test_a_divisor_that_may_become_zero_is_not_folded():
    model = Model(lambda x, w, s: (F.linear(x, w) / s).tanh(), (48, 48), (48,))
    assert not rewritten(model.problem(torch.randn(32, 48))).rules


def test_a_product_that_is_needed_anyway_is_not_done_twice():
    model = Model(lambda x, w: ((y := x @ w) * 2, y.relu()), (48, 48))
    assert not rewritten(model.problem(torch.randn(32, 48))).rules


def test_the_place_of_a_maximum_keeps_it_where_it_is():
    assert not rewritten(Model(lambda x: x.tanh().max(1)).problem(torch.randn(32, 300))).rules


def test_a_convolution_becomes_no_matmul_that_may_round_more():
    problem = replace(example("global mean")[2], precision=Precision(tf32_matmul=True))
    calls = at_each_call(rewritten(problem).plan)
    assert calls[0] == "sum" and "convolution" in calls and "mm" not in calls


@pytest.mark.parametrize("case", ["norm", "pooled filter", "pooled phases", "mean of rows"])
@pytest.mark.parametrize("offset", [0, 1000])
def test_tf32_costs_a_rewritten_convolution_about_what_it_cost_before(case, offset):
    model, x, problem = example(case)
    tensors = [tensor.double() for tensor in (x + offset, *model.weights)]
    (truth,) = evaluated(problem.reference, tensors)
    plans = problem.reference, rewritten(problem).plan
    before, after = ((evaluated(plan, tensors, tf32=True)[0] - truth).norm() for plan in plans)
    assert 0 < after < 2.5 * before


def test_sixteen_bits_are_rounded_where_the_model_rounds():
    x, w = torch.randn(32, 48).half(), torch.randn(48, 64).half()
    assert not rewritten(Model(lambda x, w: (x @ w * 3).sum(1), w).problem(x)).rules
    assert rewritten(Model(lambda x: x.tanh().amax(1)).problem(x)).rules == ("extremes",)


@pytest.mark.parametrize("function", [lambda x: x.log1p().amax(1), lambda x: (x.relu().log1p() * x.abs()).amax(1)])
def test_no_maximum_passes_a_logarithm_that_may_hide_a_nan_or_meet_a_scale(function):
    assert not rewritten(Model(function).problem(torch.randn(32, 300))).rules


def test_a_mask_does_not_move_inside_the_logarithm_of_integers_and_give_them_its_type():
    model = Model(lambda x: (x.int().abs().log1p() * (x[:, :1] > 0).half()).amax(1))
    assert not rewritten(model.problem(torch.randn(32, 300))).rules


def test_the_moments_of_a_sixteen_bit_group_norm_stay_in_float32():
    _, shape, weights, function, _ = CASES["pooled norm"]
    model, x = Model(function, *weights).half(), (torch.randn(shape) * 400).half()
    problem, tensors = model.problem(x), [x, *model.weights]
    assert rewritten(problem).rules == ("extremes",)
    for results in (evaluated(rewritten(problem).plan, tensors), run(default(problem, ("extremes",)), tensors, "cpp")):
        torch.testing.assert_close(list(results), [model(x)], rtol=2e-3, atol=2e-3)


def test_sizes_that_vary_are_left_alone():
    batch = Symbol("batch", 2, 64, 32)
    tensors = torch.randn(32, 48), torch.randn(48, 64)
    plan = trace(lambda x, w: (x @ w).sum(1), *tensors, weights=[1], symbols=[(0, 0, batch)])
    assert rewritten(Problem(plan, CPU, frozen=True)).plan.key == plan.key


@pytest.mark.parametrize("case", ["norm", "pooled filter", "mean of rows"])
def test_results_keep_the_strides_of_channels_last(case):
    model, x, _ = example(case)
    x = x.contiguous(memory_format=torch.channels_last)
    problem = model.problem(x)
    results = runtime.Executable(default(problem, rewritten(problem).rules), CPU)(x, *model.weights)
    assert_like_eager(results, model.function, [x, *model.weights])


def test_a_fold_into_pytorchs_channels_last_convolution_needs_no_copy():
    model, x, _ = example("norm")
    x = x.contiguous(memory_format=torch.channels_last)
    plan = compile_problem(model.problem(x), Settings("library", rewrites=("fold",))).plan
    assert not plan.kernels and at_each_call(plan) == ("convolution",)
    assert_like_eager(runtime.Executable(plan, CPU)(x, *model.weights), model.function, [x, *model.weights])


def test_results_that_became_equal_have_memory_of_their_own():
    model, x = Model(lambda x: (x * 1, (y := x.exp()) / 1, y.clone())), torch.randn(8, 8)
    problem = model.problem(x)
    results = runtime.Executable(default(problem, rewritten(problem).rules), CPU)(x)
    assert rewritten(problem).rules == ("drop",) and len({each.data_ptr() for each in (x, *results)}) == 4
    assert_like_eager(results, model.function, [x])
