"""Whatever a rule offers, whether it pays or not, is equal in float64, and a NaN gets to the same outputs."""

import math
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from rewriting import Model, evaluated

from burnish.compiler.rewrite import RULES
from burnish.compiler.rewrite.graph import Graph, Value, in_order


def offers(problem):
    graph = Graph(problem)
    outputs = graph.outputs
    for value in in_order(outputs):
        for name, rule in RULES.items():
            for offer in rule.offers(value) if value.kind else ():
                change = {value: offer.reshaped(value.shape)} if isinstance(offer, Value) else offer
                graph.outputs = graph.with_change(change)
                yield name, graph.to_plan()
                graph.outputs = outputs


def spoiled(x, specials):
    x = x.clone()
    for special in specials:
        x[tuple(torch.randint(size, ()) for size in x.shape)] = special
    return x


def count_exact_offers(model, x, infinities=False):
    problem, counts = model.problem(x), Counter()
    draws = [x, *(spoiled(x, [math.nan]) for _ in range(6))]
    draws += [spoiled(x, [math.inf, -math.inf] * (1 + x.numel() // 30)) for _ in range(6 * infinities)]
    draws = [[tensor.double() for tensor in (draw, *model.weights)] for draw in draws]
    expected = [evaluated(problem.reference, tensors) for tensors in draws]
    for name, plan in offers(problem):
        counts[name] += 1
        assert all(plan.specs[output] == problem.reference.specs[output] for output in problem.reference.outputs)
        for tensors, results in zip(draws, expected, strict=True):
            torch.testing.assert_close(evaluated(plan, tensors), results, equal_nan=True, rtol=1e-9, atol=1e-9)
    return counts


def random_convolution(dice):
    rank, groups, transposed = dice.choice([1, 2, 2, 3]), dice.choice([1, 1, 2]), dice.random() < 0.5

    def sizes(*options):
        return [dice.choice(options) for _ in range(rank)]

    stride = sizes(1, 1, 2, 3)
    extra = [dice.randrange(step) * transposed for step in stride]
    geometry = stride, sizes(0, 0, 1, 2, 3), sizes(1, 1, 2, 3), transposed, extra, groups
    shape = (4, 6 // groups) if transposed else (6, 4 // groups)
    weights = [(*shape, *sizes(1, 2, 3, 4)), *[(6,)] * dice.randrange(2)]
    x, weights[0] = torch.randn(2, 4, *sizes(5, 8, 11)), torch.randn(weights[0])
    if dice.random() < 0.3:  # channels last
        x, weights[0] = (each.movedim(1, -1).contiguous().movedim(-1, 1) for each in (x, weights[0]))
    return (lambda x, w, b=None: torch.convolution(x, w, b, *geometry)), weights, x


def random_pooling(dice, rank, kind):
    if dice.random() < 0.45:
        dims = dice.sample(range(rank + 2), dice.randint(1, rank + 1))
        reduction = dice.choice([torch.sum, torch.mean] if kind == "avg" else [torch.amax, torch.amin])
        return lambda y: reduction(y, dims, keepdim=True)
    size, stride = ([dice.choice(options) for _ in range(rank)] for options in ([1, 2, 2, 3], [1, 2, 2, 3, 6]))
    stride = dice.choice([size, stride])
    padding, ceil = [n // 2 * (dice.random() < 0.15) for n in size], dice.random() < 0.15
    return lambda y: getattr(F, f"{kind}_pool{rank}d")(y, size, stride, padding, ceil_mode=ceil)


def examples(make, count):
    """Those of the seeds at which PyTorch takes the sizes."""
    for seed in range(count):
        model, x = make(random.Random(seed))
        try:
            result = model(x)
        except (RuntimeError, IndexError):
            continue
        if result.numel():
            yield model, x


def test_sums_and_average_pools_of_any_convolution():
    def make(dice):
        convolution, weights, x = random_convolution(dice)
        pooling = random_pooling(dice, x.dim() - 2, "avg")
        return Model(lambda x, *weights: pooling(convolution(x, *weights) * 1.5 - 2), *weights), x

    counts = sum((count_exact_offers(*example) for example in examples(make, 120)), Counter())
    assert counts["sums"] > 60 and counts["fold"] > 60


def test_scales_for_each_channel_around_any_convolution():
    def make(dice):
        convolution, weights, x = random_convolution(dice)
        ones = [1] * (x.dim() - 2)
        model = Model(lambda x, a, b, *weights: b * convolution(x * a, *weights), (4, *ones), (6, *ones), *weights)
        return model, x

    assert {count_exact_offers(*example)["fold"] for example in examples(make, 25)} == {2}


@pytest.mark.parametrize("kind", ["avg", "max"])
def test_any_two_pools(kind):
    def make(dice):
        rank = dice.randint(1, 3)
        first, second = (random_pooling(dice, rank, kind) for _ in range(2))
        return Model(lambda x: second(first(x))), torch.randn(2, 3, *[dice.randint(7, 13) for _ in range(rank)])

    assert sum(count_exact_offers(*example, infinities=True)["pools"] for example in examples(make, 100)) > 25


MONOTONE = [
    *(torch.relu, torch.tanh, torch.sigmoid, torch.exp, torch.neg, torch.erf, F.softplus, F.elu, F.hardtanh),
    *(F.leaky_relu, F.hardsigmoid, lambda y: y.clamp(max=0.3), lambda y: 2 - y, lambda y: y / -3, lambda y: y * 0),
]
NOT_MONOTONE = [F.gelu, F.silu, torch.abs, torch.log, torch.sqrt, lambda y: F.leaky_relu(y, -1), lambda y: y * y]
NOT_MONOTONE += [lambda y: F.leaky_relu(y, 0), lambda y: F.softplus(y, threshold=0.5), torch.reciprocal]


def test_extremes_through_any_functions_and_scales_of_any_sign():
    def make(dice):
        pooling = random_pooling(dice, 2, "max")
        choices = [*MONOTONE, *NOT_MONOTONE[dice.randrange(10) :][:2], *["mul"] * 8, "add", "div", "minimum"]
        steps = dice.choices(choices, k=dice.randint(1, 4))

        def function(x, *scales):
            for step, scale in zip(steps, scales, strict=True):
                x = getattr(x, step)(scale) if isinstance(step, str) else step(x)
            return pooling(x)

        scales = [torch.tensor(dice.sample([-1.5, 0.0, 0.5, 2.0], 4)).view(4, 1, 1) for _ in steps]
        return Model(function, *scales), torch.randn(2, 4, 7, 8)

    assert sum(count_exact_offers(*example, infinities=True)["extremes"] for example in examples(make, 120)) > 80


@pytest.mark.parametrize("function", NOT_MONOTONE)
def test_an_extreme_stays_behind_what_may_fall_or_make_nan(function):
    assert not count_exact_offers(Model(lambda x: function(x).amax(1)), torch.randn(4, 6))["extremes"]


def norm(y, weight, bias, mean, spread):
    return F.batch_norm(y, mean, spread.abs(), weight, bias)


LINEAR, VECTORS = [(12, 5), (12,)], [(12,)] * 4
CASES = {
    "columns": ("sums", (6, 5), LINEAR, lambda x, w, b: F.linear(x, w, b).sum(1)),
    "rows": ("sums", (6, 5), LINEAR, lambda x, w, b: F.linear(x, w, b).mean(0)),
    "everything": ("sums", (6, 5), LINEAR, lambda x, w, b: F.linear(x, w, b).mean()),
    "tokens": ("sums", (2, 3, 5), LINEAR, lambda x, w, b: F.linear(x, w, b).mean(1)),
    "heads": ("sums", (6, 5), LINEAR, lambda x, w, b: F.linear(x, w, b).view(6, 3, 4).sum(1)),
    "overlapping": ("sums", (6, 5), LINEAR, lambda x, w, b: F.avg_pool1d(F.linear(x, w, b)[:, None], 5, 2)),
    "transposed": ("sums", (2, 7, 5), LINEAR, lambda x, w, b: F.avg_pool1d(F.linear(x, w, b).transpose(1, 2), 3)),
    "residual": ("sums", (6, 5), [(5, 5)], lambda x, w: torch.sub(x, x @ w, alpha=3).sum(1)),
    "whole bias": ("sums", (6, 5), [(5, 4), (6, 4)], lambda x, w, b: torch.addmm(b, x, w).sum(0)),
    "batches": ("sums", (2, 6, 5), [(2, 5, 4), (2, 1, 4)], lambda x, w, b: torch.baddbmm(b, x, w).sum((1, 2))),
    "vector": ("sums", (6, 5), [(5,)], lambda x, w: (x @ w).sum()),
    "flattened": ("sums", (2, 3, 6, 6), [(4, 3, 3, 3)], lambda x, w: F.conv2d(x, w).flatten(2).mean(-1)),
    "adaptive": ("sums", (2, 3, 8, 8), [(4, 3, 3, 3)], lambda x, w: F.adaptive_avg_pool2d(F.conv2d(x, w), (3, 2))),
    "groups": ("sums", (2, 12, 5), VECTORS[:2], lambda x, w, b: F.group_norm(x, 3, w, b).sum(2)),
    "pooled groups": ("extremes", (2, 12, 4, 6), VECTORS[:2], lambda x, *w: F.max_pool2d(F.group_norm(x, 3, *w), 2)),
    "pooled norm": ("extremes", (2, 12, 5), VECTORS, lambda x, *v: norm(x, *v).min(2).values),
    "norm": ("fold", (6, 5), LINEAR + VECTORS, lambda x, w, b, *v: norm(F.linear(x, w, b), *v)),
    "scaled tokens": ("fold", (2, 3, 5), [*LINEAR, (12,)], lambda x, w, b, s: s - F.linear(x, w, b)),
    "scaled input": ("fold", (2, 3, 5), [*LINEAR, (5,)], lambda x, w, b, s: F.linear(x * s, w, b)),
    "left": ("chains", (6, 5), [*LINEAR, (3, 12), (3,)], lambda x, w, b, v, c: F.linear(F.linear(x, w, b), v, c)),
    "right": ("chains", (6, 5), [(5, 4), (4,)], lambda x, w, v: x @ (w @ v[:, None])),
    "to a vector": ("chains", (6, 5), [(5, 4), (4,)], lambda x, w, v: x @ w @ v),
    "scores": ("chains", (2, 6, 5), [], lambda x: x @ x.mT @ x),
    "two": ("siblings", (2, 3, 5), [*LINEAR, (4, 5)], lambda x, w, b, v: (F.linear(x, v), F.linear(x, w, b))),
    "filters": ("siblings", (2, 3, 7), [(3, 2, 3), (3, 4, 3)], lambda x, *w: [F.conv_transpose1d(x, v) for v in w]),
    "one element": ("drop", (6, 1), [], lambda x: x.logsumexp(1, True).max(1, True).values.mean(1) * 1),
}


@pytest.mark.parametrize("case", CASES)
def test_each_spelling_is_found_and_exact(case):
    rule, shape, weights, function = CASES[case]
    assert count_exact_offers(Model(function, *weights), torch.randn(shape))[rule]


@pytest.mark.parametrize(
    ("weights", "function"),
    [
        ([(6, 6), (6, 1)], lambda x, w, s: (x @ w) * s),
        ([(6, 6), (4,)], lambda x, w, s: (x @ w).view(9, 4) * s),
        ([(6,), (6,)], lambda x, w, s: (x @ w) * s),
        ([(6, 6), (6,)], lambda x, w, b: (x + b) @ w),
        ([(6, 6)], lambda x, w: (x @ w) * x[0]),
        ([(6, 6)], lambda x, w: (x @ w).div(2, rounding_mode="floor")),
        ([(6, 6), (6,)], lambda x, w, b: torch.addmm(b, x, w, alpha=2).sum(1)),
        ([(6, 6, 1), (6,)], lambda x, w, s: F.conv1d(x[None], w) * s),
        ([(6, 6, 1)], lambda x, w: F.avg_pool1d(F.conv1d(x[None], w), 3, padding=1)),
        ([(6,)], lambda x, s: (x * s).amax(1)),
        ([(6, 1)], lambda x, mean: (x - mean).mean(1)),
        ([], lambda x: x.amax(1).amin(0) + 0),
    ],
)
def test_what_only_looks_like_a_rule_is_left_alone(weights, function):
    assert not count_exact_offers(Model(function, *weights), torch.randn(6, 6))
