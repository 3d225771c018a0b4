"""Random chains of layers, with shared values and views, through all the rules at once."""

import random
import warnings
from collections import Counter
from dataclasses import replace
from functools import reduce

import torch
import torch.nn.functional as F
from compiling import run
from rewriting import CPU, Model, evaluated

from burnish.compiler import Compiler, assemble, partition
from burnish.compiler.rewrite import rewritten
from burnish.core.device import H100
from burnish.core.problem import Problem, Region

FUNCTIONS = [torch.relu, torch.tanh, torch.sigmoid, torch.neg, torch.abs, F.gelu, F.leaky_relu, F.hardswish, F.elu]
FUNCTIONS += [torch.clone, lambda y: y * 1, lambda y: y / -3, lambda y: 2 - y, lambda y: y.clamp(-0.5, 1)]


def product(dice, y, weight):
    if y.dim() < 3 or y.dim() > 5 or dice.random() < 0.2:
        width = dice.choice([1, 4, 6])
        return F.linear(y, weight(width, y.shape[-1]), weight(width) if dice.random() < 0.7 else None)
    rank, transposed = y.dim() - 2, dice.random() < 0.4
    groups = dice.choice([1, 1, 2 - y.shape[1] % 2])
    sides = (y.shape[1], 4 // groups) if transposed else (4, y.shape[1] // groups)
    filters = weight(*sides, *[dice.randint(1, 3)] * rank)
    stride, padding, dilation = ([dice.choice(options)] * rank for options in ([1, 1, 2], [0, 1], [1, 1, 2]))
    bias = weight(4) if dice.random() < 0.7 else None
    return torch.convolution(y, filters, bias, stride, padding, dilation, transposed, [0] * rank, groups)


def affine(dice, y, weight):
    along = dice.choice([[1], [1], [y.dim() - 1], [], [0], range(y.dim())])
    term = weight(*(size if dim in along else 1 for dim, size in enumerate(y.shape)))
    return dice.choice([torch.mul, torch.mul, torch.add, torch.sub, torch.minimum, lambda a, b: a / (b - 5)])(y, term)


def norm(dice, y, weight):
    scale, shift, mean, spread = (weight(y.shape[1]) for _ in range(4))
    if dice.random() < 0.6:
        return F.batch_norm(y, mean, spread * spread + 0.1, scale, shift)
    return F.group_norm(y, dice.choice([1, 2, y.shape[1]]), *dice.choice([(scale, shift), (None, None)]), eps=0.1)


def function(dice, y, _):
    return dice.choice(FUNCTIONS)(y)


def pool(dice, y, _):
    size = dice.choice([2, 2, 3])
    pooling = getattr(F, f"{dice.choice(['max', 'avg'])}_pool{min(max(y.dim() - 2, 1), 3)}d")
    return pooling(y, size, dice.choice([size, size, 1, 2]), int(dice.random() < 0.15), ceil_mode=dice.random() < 0.15)


def reduction(dice, y, _):
    dims = dice.choice([[1], [-1], [0], list(range(2, y.dim())), dice.sample(range(y.dim()), y.dim() // 2)])
    return dice.choice([torch.sum, torch.mean, torch.amax, torch.amin])(y, dims, dice.random() < 0.6)


def view(dice, y, _):
    views = [y.flatten(1), y.flatten(-2), y.transpose(1, -1), y.transpose(0, 1), y.unsqueeze(1), y[..., 1:], y[:, ::2]]
    return dice.choice([*views, y[:1].expand_as(y), y.reshape(y.shape[::-1])])


def chain(dice):
    """A layer whose sizes PyTorch refuses is left out."""
    x = torch.randn(dice.choice([(4, 6), (6, 6), (2, 4, 9), (2, 4, 8, 8), (4, 4, 4, 4), (2, 2, 6, 7, 8)]))
    kinds = dice.choices([product, affine, norm, function, pool, reduction, view], [4, 4, 2, 3, 2, 2, 2], k=5)
    layers, weights, values = [], [], [x]

    def drawn(*shape):
        weights.append(torch.randn(shape) / 2 * (torch.rand(shape) > 0.15))
        return weights[-1]

    for kind in [*kinds[: dice.randint(1, 5)], dice.choice([pool, reduction, product])]:
        seed, known = dice.random(), len(weights)
        source = dice.randrange(len(values)) if dice.random() < 0.12 else len(values) - 1
        try:
            value = kind(random.Random(seed), values[source], drawn)
            value.max()
        except (RuntimeError, IndexError, ValueError):
            del weights[known:]
            continue
        alike = [at for at, other in enumerate(values) if other.shape == value.shape and dice.random() < 0.12]
        layers.append((kind, seed, source, alike[:1]))
        values.append(value + values[alike[0]] if alike else value)
    returned = [at for at in range(1, len(values)) if at == len(values) - 1 or dice.random() < 0.15]

    def forward(x, *weights):
        values, waiting = [x], iter(weights)
        for kind, seed, source, added in layers:
            value = kind(random.Random(seed), values[source], lambda *_: next(waiting))
            values.append(value + values[added[0]] if added else value)
        return [values[at] + 1 if values[at]._base is x else values[at] for at in returned] or [x + 1]

    return Model(forward, *weights), x


def check_rules(seed):
    dice = random.Random(seed)
    model, x = chain(dice)
    problem = model.problem(x, frozen=dice.random() < 0.7)
    with warnings.catch_warnings(action="error"):
        rewriting = rewritten(replace(problem, device=dice.choice([CPU, H100])))
    spoiled = x.flatten().index_fill(0, torch.randint(x.numel(), (1,)), torch.nan).view_as(x)
    for draw, weights in [(x, model.weights), (spoiled, [-weight for weight in model.weights])]:
        tensors = [tensor.double() for tensor in (draw, *weights)]
        actual, expected = (evaluated(plan, tensors) for plan in (rewriting.plan, problem.reference))
        torch.testing.assert_close(actual, expected, equal_nan=True, rtol=1e-8, atol=1e-8)
    return rewriting.rules


def check_compiled(seed, target="cpp"):
    dice = random.Random(seed)
    model, x = chain(dice)
    frozen, chosen = dice.random() < 0.7, {}
    plan, tensors = model.problem(x).reference, [x, *model.weights]
    with warnings.catch_warnings(action="error"):
        parts = partition(plan, CPU, frozen=frozen)
        for region in (part for part in parts if isinstance(part, Region)):
            offers = Compiler().propose(Problem(region.reference, CPU, frozen))
            if offers := [offer for offer in offers if offer.settings["rewrites"]]:
                chosen[region.reference.key] = dice.choice(offers).plan
    if chosen:
        actual = run(assemble(plan, parts, chosen), tensors, target)
        expected = evaluated(plan, [tensor.double() for tensor in tensors])
        for result, truth in zip(actual, expected, strict=True):
            torch.testing.assert_close(result.double(), truth, rtol=0, atol=1e-4 * float(1 + truth.abs().max()))
    return bool(chosen)


def test_the_rewritten_calls_are_equal_for_weights_of_any_sign():
    counts = Counter(rule for seed in range(120) for rule in check_rules(seed))
    assert counts.keys() >= {"drop", "fold", "sums", "extremes", "chains"}


def test_a_group_norm_keeps_the_copy_that_it_needs():
    model, x = Model(lambda x: F.group_norm(x.transpose(0, 1) * 1, 2)), torch.randn(4, 6, 5)
    rewriting = rewritten(model.problem(x))
    assert rewriting.rules == ("drop",)
    torch.testing.assert_close(evaluated(rewriting.plan, [x]), [model(x)])


def test_a_long_recurrence_is_reordered_a_few_links_at_a_time():
    model = Model(lambda x, w: reduce(torch.mm, [w] * 20, x), (16, 16))
    parts = partition(model.problem(torch.randn(256, 16)).reference, CPU, frozen=True)
    assert [len(part.reference.steps) for part in parts] == [8, 8, 4]


def test_many_siblings_make_a_few_equal_regions():
    model = Model(lambda x, *heads: [x @ head for head in heads], *[(256, 2)] * 17)
    parts = partition(model.problem(torch.randn(256, 256)).reference, CPU, frozen=True)
    assert sorted(Counter((len(part.writes), part.reference.key) for part in parts).values()) == [1, 2]


def test_the_compiled_chains_are_right():
    assert sum(map(check_compiled, range(12))) >= 2
