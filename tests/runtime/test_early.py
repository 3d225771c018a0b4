from dataclasses import replace

import pytest
import torch

from burnish import runtime
from burnish.core.device import H100
from burnish.core.plan import Kernel, Launch, Plan, Spec
from burnish.runtime import early, gpu, triton_worker

HEAD = "import triton\nimport triton.language as tl\n\n\n@triton.jit\ndef kernel(x, w, out):\n"
PLAIN = """\
    at = tl.arange(0, 16)
    weights = tl.load(w + at)
    tl.store(out + at, tl.load(x + at) * weights)
"""
BRANCHING = """\
    at = tl.arange(0, 16)
    if tl.program_id(0) == 0:
        weights = tl.load(w + at)
        tl.store(out + at, tl.load(x + at) * weights)
"""
LEAVING = """\
    if tl.program_id(0) > 0:
        return
    tl.store(out, tl.load(w) * tl.load(x))
"""


def plan_of(body):
    spec = Spec((16,), (1,), torch.float32, str(H100))
    launch = Launch(Kernel("kernel", "triton", HEAD + body), ("x", "w"), ("out",))
    return Plan(("x", "w"), (launch,), ("out",), dict.fromkeys(("x", "w", "out"), spec), ("w",))


def after_waits(plan):
    lines = [*early.started_early(plan).kernels[0].source.splitlines()]
    return [lines[at + 1].split("(")[0].strip() for at, line in enumerate(lines) if "gdc_wait" in line]


def test_it_waits_before_it_touches_anything_but_a_weight():
    assert after_waits(plan_of(PLAIN)) == ["tl.store"]
    assert after_waits(replace(plan_of(PLAIN), weights=())) == ["weights = tl.load"]


def test_it_waits_before_it_describes_even_a_weight():
    assert after_waits(plan_of("    d = tl.make_tensor_descriptor(w)\n" + PLAIN)) == ["d = tl.make_tensor_descriptor"]


def test_every_way_through_a_kernel_waits():
    assert after_waits(plan_of(BRANCHING)) == ["tl.store", triton_worker.STARTS_EARLY]
    assert after_waits(plan_of(LEAVING)) == ["return", "tl.store"]


def test_work_on_weights_alone_and_matmuls_on_request_keep_their_turn():
    once = replace(plan_of(PLAIN), weights=("x", "w"))
    once = replace(once, steps=(*once.steps, once.steps[0].renamed({"x": "y", "w": "out", "out": "z"}.get)))
    once = replace(
        once, inputs=("x", "w", "y"), outputs=("z",), specs=dict.fromkeys(["x", "w", "y", "z", "out"], once.specs["x"])
    )
    assert ["gdc_wait" in step.kernel.source for step in early.started_early(once).steps] == [False, True]
    matmul = plan_of(PLAIN + "    # tl.dot(\n")
    assert early.started_early(matmul, with_matmuls=False) == matmul != early.started_early(matmul)


@pytest.mark.parametrize("body", [PLAIN, BRANCHING, LEAVING], ids=["plain", "branching", "leaving"])
def test_it_is_launched_early_only_on_a_card_that_can(body):
    plan = early.started_early(plan_of(body))
    assert early.in_turn(plan.kernels[0].source) == HEAD + body
    for card, is_early in ((H100, True), (replace(H100, arch="sm_80"), False)):
        runtime.build(plan, card)
        assert ("launch_pdl" in triton_worker.options(gpu.job_for(plan.steps[0], plan, card))) == is_early
