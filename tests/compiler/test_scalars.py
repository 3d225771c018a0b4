from dataclasses import replace

import pytest
import torch
from compiling import assert_like_eager, run

from burnish.capture import trace
from burnish.compiler import Compiler, assemble, partition
from burnish.compiler.scalars import with_scalars_on
from burnish.core.device import H100
from burnish.core.precision import Precision
from burnish.core.problem import Problem, Region


def on_gpu(function, x):
    """As traced there: only the scalars stay on the CPU."""
    plan = trace(function, x)
    specs = {name: replace(spec, device=str(H100)) if spec.shape else spec for name, spec in plan.specs.items()}
    return replace(plan, specs=specs)


def test_constant_scalars_do_not_cut_a_chain():
    def function(x):
        return torch.min(x.exp(), torch.tensor(0.5)).relu() / torch.tensor(7).sqrt()

    x = torch.randn(3, 5)
    plan = with_scalars_on(H100, on_gpu(function, x))
    (region,) = parts = partition(plan, H100)
    assert isinstance(region, Region)
    best = Compiler().propose(Problem(region.reference, H100, False, Precision()))[0]
    whole = assemble(plan, parts, {region.reference.key: best.plan})
    assert_like_eager(run(whole, [x], "interpreter"), function, [x])


def test_a_scalar_that_is_returned_stays_on_the_cpu():
    def function(x):
        half = torch.tensor(0.5)
        return x * half, half

    plan = with_scalars_on(H100, on_gpu(function, torch.ones(3)))
    assert [plan.specs[name].device for name in plan.outputs] == [str(H100), "cpu"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_scalar_is_not_moved_to_where_it_would_be_rounded(dtype):
    plan = on_gpu(lambda x: x / torch.tensor(1e5), torch.ones(3, dtype=dtype))
    assert with_scalars_on(H100, plan).steps == plan.steps
