"""Random graphs, with odd sizes, strides and types, under random schedules, against eager PyTorch."""

import os

import pytest
import torch
import torch.nn.functional as F
from compiling import TARGETS, check
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from burnish.compiler import Compiler

EXAMPLES = int(os.environ.get("BURNISH_TEST_EXAMPLES", "20"))
SIZES = st.sampled_from([1, 2, 3, 6, 7, 16, 19, 36, 65])
DTYPES = st.sampled_from([torch.float32] * 4 + [torch.bfloat16, torch.float16, torch.int64, torch.int8, torch.bool])


def real(x):
    return x if x.is_floating_point() else x.float()


def halved(x, dim):
    return x.unflatten(dim, (2, -1)) if x.shape[dim] % 2 == 0 else x


def scrambled(count, device):
    return torch.arange(count, device=device) * 5 % count


# Each takes a value, another of the same shape, and a dimension. All are smooth in floats, so rounding stays small.
STEPS = {
    "add": lambda x, y, dim: x + y,
    "mul": lambda x, y, dim: x * y,
    "maximum": lambda x, y, dim: torch.maximum(x, y),
    "tanh": lambda x, y, dim: real(x).tanh(),
    "gelu": lambda x, y, dim: F.gelu(real(x)),
    "sum": lambda x, y, dim: x.sum(dim, keepdim=True),
    "amax": lambda x, y, dim: x.amax(dim, keepdim=x.dim() == 1),
    "centre": lambda x, y, dim: real(x) - real(y).mean(dim, keepdim=True),
    "softmax": lambda x, y, dim: real(x).tanh().softmax(dim),
    "logsumexp": lambda x, y, dim: real(x).logsumexp(dim, keepdim=True),
    "variance": lambda x, y, dim: real(x).tanh().var(dim, correction=0, keepdim=True),
    "transpose": lambda x, y, dim: x.transpose(dim, -1),
    "flatten": lambda x, y, dim: x.flatten(dim),
    "unflatten": lambda x, y, dim: halved(x, dim),
    "refold": lambda x, y, dim: x.reshape(x.shape[::-1]),
    "slice": lambda x, y, dim: x.transpose(0, dim)[x.shape[dim] // 3 :: 2].transpose(0, dim),
    "flip": lambda x, y, dim: x.flip(dim),
    "cat": lambda x, y, dim: torch.cat([x, y.to(x.dtype) if y.dtype == torch.bool else x], dim),
    "gather": lambda x, y, dim: x.gather(
        dim, scrambled(x.shape[dim], x.device).expand_as(x.movedim(dim, -1)).movedim(-1, dim)
    ),
    "expand": lambda x, y, dim: x.unsqueeze(dim).expand(*x.shape[:dim], 3, *x.shape[dim:]),
    "linear": lambda x, y, dim: (
        real(x).tanh() @ scrambled(x.shape[-1] * 18, x.device).view(-1, 18).to(real(x).dtype).sin()
    ),
    "pad": lambda x, y, dim: F.pad(x, (1, 2)),
    "gram": lambda x, y, dim: torch.atleast_2d(real(x)).cos() @ torch.atleast_2d(real(x)).sigmoid().mT,
}


@st.composite
def tensors(draw, shape):
    """With its dimensions in any order in memory, and perhaps with gaps."""
    order, gap = draw(st.permutations(range(len(shape)))), draw(st.integers(1, 2))
    dtype = draw(DTYPES)
    values = torch.randn([shape[dim] for dim in order] + [gap], generator=torch.manual_seed(draw(st.integers(0, 99))))
    values = values > 0 if dtype == torch.bool else (values * (1 if dtype.is_floating_point else 3)).to(dtype)
    return values[..., 0].permute([order.index(dim) for dim in range(len(shape))])


@st.composite
def graphs(draw):
    shape = draw(st.lists(SIZES, min_size=1, max_size=3).filter(lambda shape: torch.Size(shape).numel() < 5000))
    step = st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 5), st.integers(0, 5))
    return [draw(tensors(shape)) for _ in range(2)], draw(st.lists(step, min_size=2, max_size=7))


def function_of(steps):
    def function(*inputs):
        values = list(inputs)
        for name, other, dim in steps:
            x = values[-1]
            alike = [value for value in values if value.shape == x.shape]
            result = STEPS[name](x, alike[other % len(alike)], dim % x.dim())
            values.append(result if result.numel() < 20_000 else x)
        return values[-1] * 1, values[len(values) // 2 + 1] * 1

    return function


@pytest.mark.parametrize("target", TARGETS)
@settings(
    max_examples=EXAMPLES,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(graph=graphs(), moves=st.lists(st.integers(0, 50), max_size=2))
def test_a_random_graph_agrees_with_eager(target, graph, moves):
    def wander(problem):
        compiler = Compiler()
        starts = compiler.propose(problem)
        candidate = starts[sum(moves) % len(starts)]
        for move in moves:
            nearby = compiler.neighbours(problem, candidate) or [candidate]
            candidate = nearby[move % len(nearby)]
        return candidate

    inputs, steps = graph
    coarsest = max(torch.finfo(x.dtype if x.is_floating_point() else torch.float32).eps for x in inputs)
    plan = check(function_of(steps), inputs, target, choose=wander, rounding=coarsest)
    assert plan.kernels
