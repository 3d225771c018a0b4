"""Rewrites as a choice: in the regions, among the candidates, and in settings that others read and change."""

import json

import pytest
import torch
import torch.nn.functional as F
from compiling import problems, traced
from rewriting import CPU, Model

import burnish
from burnish import runtime
from burnish.compiler import Compiler, amend, assemble, partition, proposer
from burnish.compiler.compile import Settings, compile_problem
from burnish.compiler.lower.convolution import WAYS
from burnish.compiler.rewrite import RULES, Rule
from burnish.core.errors import BurnishError
from burnish.core.plan import op_names
from burnish.core.problem import Problem, Region
from burnish.exchange.solution_file import solution_of


def summed():
    return Model(lambda x, w: F.linear(x, w).sum(1), (64, 48)).problem(torch.randn(32, 48))


def chain():
    model = Model(lambda x, w, b, v: F.linear(F.linear(x, w, b) * 2, v).relu(), (96, 48), (96,), (24, 96))
    return model, torch.randn(2, 16, 48)


def siblings():
    return Model(lambda x, *w: [F.linear(x, v).tanh() for v in w], *[(8, 512)] * 3), torch.randn(64, 512)


def regions(plan, **options):
    return [part for part in partition(plan, CPU, **options) if isinstance(part, Region)]


def rules_of(candidates):
    return [bool(candidate.settings["rewrites"]) for candidate in candidates]


def test_a_clear_saving_is_the_default_and_the_users_own_calls_come_next():
    assert rules_of(Compiler().propose(summed()))[:2] == [True, False]
    slight = Model(lambda x, w: (x @ w * 2).relu(), (256, 256)).problem(torch.randn(32, 256))
    assert rules_of(Compiler().propose(slight))[:2] == [False, True]


def test_with_rewrites_off_none_is_proposed():
    compiler, problem = Compiler(rewrites=False), summed()
    starts = compiler.propose(problem)
    assert not any(rules_of([*starts, *compiler.neighbours(problem, starts[0])]))


def test_when_a_rewrite_loses_every_recipe_can_still_be_reached():
    problem = summed()
    plain = Compiler().propose(problem)[1]
    reached = {candidate.plan.key for candidate in [plain, *Compiler().neighbours(problem, plain)]}
    assert reached >= {candidate.plan.key for candidate in Compiler(rewrites=False).propose(problem)}


def test_a_fold_into_pytorchs_own_convolution_is_a_candidate_without_a_kernel():
    problem = Model(lambda x, w, s: F.conv2d(x, w) * s, (16, 4, 1, 1), (16, 1, 1)).problem(torch.randn(4, 4, 24, 24))
    assert [one.settings["recipe"] for one in Compiler().propose(problem) if not one.plan.kernels] == ["library"]


def test_the_first_round_of_neighbours_has_both_schedules_and_fusions():
    problem = Model(lambda x, w: (x @ w).logsumexp(1), (256, 512)).problem(torch.randn(256, 256))
    start = Compiler().propose(problem)[0]
    first = [candidate.settings for candidate in Compiler().neighbours(problem, start)[:8]]
    heaviest = next(
        kernel.name for kernel in compile_problem(problem, Settings("packed")).kernels if kernel.nest.matmuls
    )
    assert list(first[0]["schedules"]) == [heaviest] and any(settings["against"] for settings in first)


def test_neighbours_are_compiled_only_as_they_are_asked_for(monkeypatch):
    problem, compiled = summed(), []
    neighbours = Compiler().neighbours(problem, Compiler().propose(problem)[1])
    monkeypatch.setattr(proposer, "compile_problem", lambda *args: compiled.append(args) or compile_problem(*args))
    assert next(iter(neighbours)) is next(iter(neighbours))
    for_the_first = len(compiled)
    assert for_the_first < len(neighbours) <= len(compiled)
    assert neighbours[:1] + neighbours[1:] == list(neighbours)


def test_a_fault_in_a_rule_costs_only_the_rewrites(monkeypatch):
    monkeypatch.setitem(RULES, "sums", Rule(lambda value: 1 / 0, (torch.float32,)))
    problem = Model(lambda x, w: (x @ w).sum(1), (7, 61)).problem(torch.randn(33, 7))
    with pytest.warns(RuntimeWarning, match="failed to rewrite"):
        assert set(rules_of(Compiler().propose(problem))) == {False}


def test_a_fault_under_one_recipe_costs_only_that_candidate(monkeypatch):
    monkeypatch.setitem(WAYS, "sliding", lambda *_: 1 / 0)
    problem = Model(lambda x, w: F.conv2d(x, w).relu(), (7, 3, 3, 2)).problem(torch.randn(2, 3, 11, 5))
    with pytest.warns(RuntimeWarning, match="failed to compile"):
        assert [one.settings["recipe"] for one in Compiler().propose(problem)] == ["library"]


@pytest.mark.parametrize(("example", "parts"), [(chain, 2), (siblings, 3)])
def test_products_share_a_region_that_is_no_worse_off_than_its_parts(example, parts):
    model, x = example()
    plan = model.problem(x).reference
    apart, (whole,) = regions(plan, rewrites=False, frozen=True, chains=False), regions(plan, frozen=True)
    assert len(apart) == parts
    problem = Problem(whole.reference, CPU, frozen=True)
    joined = Compiler().propose(problem)[0]
    plain = next(one for one in Compiler(rewrites=False).propose(problem) if one.settings["recipe"] != "chained")
    alone = [Compiler(rewrites=False).propose(Problem(part.reference, CPU, frozen=True))[0] for part in apart]

    def schedules(problem, candidate):
        kernels = compile_problem(problem, Settings.from_json(candidate.settings)).kernels
        return [(len(kernel.nest.axes), kernel.program.schedule) for kernel in kernels]

    each = [schedules(Problem(part.reference, CPU, frozen=True), one) for part, one in zip(apart, alone, strict=True)]
    assert schedules(problem, plain) == [kernel for kernels in each for kernel in kernels]
    mixed = [one for one in Compiler().neighbours(problem, plain) if len(op_names(one.plan)) == 1]
    assert len(mixed) == parts  # any one product may go to PyTorch
    for candidate in (joined, plain, mixed[-1]):
        result = assemble(plan, partition(plan, CPU, frozen=True), {whole.reference.key: candidate.plan})
        expected = model(x) if parts == 3 else [model(x)]
        actual = runtime.Executable(result, CPU, list(model.weights))(x)
        torch.testing.assert_close(list(actual), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("function", "weights", "frozen"),
    [
        (lambda x, w, v: (x @ w).relu() @ v, [(256, 512), (512, 8)], True),
        (lambda x, w, v: x @ w @ v, [(256, 4), (4, 256)], True),
        (lambda x, w, v: x @ w @ v, [(256, 256), (256, 256)], False),
        (lambda x, w, v: (x @ w, x @ v), [(256, 256), (256, 256)], True),
        (lambda x, w, v: ((y := x @ w), x @ v + y.sort().values), [(256, 4), (256, 4)], True),
    ],
    ids=["a function between", "low rank", "live weights", "wide siblings", "a call that must run between"],
)
def test_products_stay_apart_where_no_rule_pays_or_may_apply(function, weights, frozen):
    plan = Model(function, *weights).problem(torch.randn(64, 256)).reference
    assert partition(plan, CPU, frozen=frozen) == partition(plan, CPU, rewrites=False)


def test_settings_from_before_there_were_rewrites_mean_none():
    problem, old = summed(), {"recipe": "packed", "against": [], "schedules": {}}
    assert amend.amended(problem, old, {}).plan.key == Compiler(rewrites=False).propose(problem)[0].plan.key


def test_another_may_turn_rules_off_and_on_and_choose_each_recipe():
    model, x = chain()
    problem = Problem(regions(model.problem(x).reference, frozen=True)[0].reference, CPU, frozen=True)
    joined = Compiler().propose(problem)[0]
    plain = amend.amended(problem, joined.settings, {"rewrites": []})
    assert len(plain.plan.kernels) > len(joined.plan.kernels)
    spelled = json.loads(json.dumps(amend.spelled_out(problem, joined.settings)))
    assert "chains" in spelled["choices"]["rewrites"]
    assert amend.amended(problem, joined.settings, spelled).plan.key == joined.plan.key
    assert amend.amended(problem, plain.settings, {"rewrites": spelled["rewrites"]}).plan.key == joined.plan.key
    assert op_names(amend.amended(problem, plain.settings, {"other_recipes": ["library"]}).plan) == ("mm",)
    assert "class ModelNew" in solution_of(joined.plan).source
    for change, words in [
        ({"rewrites": ["magic"]}, "'magic' is no rewrite"),
        ({"other_recipes": ["halves"]}, "'halves' is no recipe"),
        ({"other_recipes": ["library"] * 2}, "2 recipes, for 1 other"),
    ]:
        with pytest.raises(BurnishError, match=words):
            amend.amended(problem, plain.settings, change)


def test_the_knobs_of_a_gpu_change_nothing_on_a_cpu():
    problem, settings = summed(), Settings("packed").to_json()
    kernels = amend.spelled_out(problem, settings)["schedules"]

    def key(**knobs):
        return amend.amended(problem, settings, {"schedules": dict.fromkeys(kernels, {"columns": 16} | knobs)}).plan.key

    assert key(resident=1000, lanewise=True, tma=True, swap=True, meet=True, unroll=4) == key()


def test_another_may_make_a_choice_of_fusion_that_an_earlier_one_opened():
    def function(x, w):
        return F.max_pool2d(F.instance_norm(F.conv2d(x, w)), 2).softmax(1)

    tensors = [torch.empty(shape, device="meta") for shape in [(8, 8, 34, 34), (16, 8, 3, 3)]]
    _, (problem,) = problems(traced(function, tensors, "interpreter"), "interpreter")
    first = compile_problem(problem, Settings()).choices
    settings = Settings(against=tuple(choice for choice in first if choice.startswith("pool"))).to_json()
    (opened,) = set(amend.spelled_out(problem, settings)["choices"]["against"]).difference(first)
    assert opened in amend.amended(problem, settings, {"against": [*settings["against"], opened]}).settings["against"]


def test_an_optimised_model_follows_new_weights_of_any_sign():
    model = Model(lambda x, w, s: F.max_pool2d(F.conv2d(x, w).tanh() * s, 4), (8, 2, 3, 3), torch.ones(8, 1, 1))
    x = torch.randn(4, 2, 34, 34)
    fast = burnish.optimize(model.eval(), (x,), budget=0, frozen=True, force=True)
    assert fast.report.kernels
    scales = torch.tensor([-2.0, 0.0, 1.0, -0.5] * 2).view(8, 1, 1)
    model.load_state_dict({"weights.0": torch.randn(8, 2, 3, 3), "weights.1": scales})
    torch.testing.assert_close(fast(x), model(x))
    model.weights[1].neg_()
    fast.refresh()
    torch.testing.assert_close(fast(x), model(x))
    assert not fast.fallbacks
