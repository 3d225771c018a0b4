from dataclasses import replace

import pytest
import torch
from handmade import CPU, Target, call
from torch.testing import assert_close

from burnish.core.plan import Symbol
from burnish.runtime import Executable, hoist

CPP = Target("cpp", "cpu")


def written(plan):
    return "".join(name for step in plan.steps for name in step.writes)


def test_work_on_weights_alone_is_done_once():
    steps = [
        call("alias.default", "w", to="v"),
        CPP.add("v", "w", "p"),
        call("ones.default", (4, 8), to="c"),
        CPP.add("x", "p", "a"),
        CPP.add("a", "c", "b"),
        CPP.add("b", "u", "y"),
    ]
    prepare, run = hoist(CPP.plan("uxw", steps, "y", "uw"))
    assert (prepare.inputs, written(prepare), prepare.outputs) == (("u", "w"), "vpc", ("u", "p", "c"))
    assert (run.inputs, written(run), run.weights) == (("x", "u", "p", "c"), "aby", prepare.outputs)


def test_an_output_of_weights_alone_is_made_anew_at_each_call():
    steps = [CPP.add("w", "w", "a"), CPP.add("a", "w", "b"), call("alias.default", "b", to="y")]
    plan, w = CPP.plan("w", steps, "y", "w"), CPP.randn()
    assert written(hoist(plan)[0]) == "a"
    run = Executable(plan, CPU, [w])
    run()[0].zero_()
    assert_close(run(), (3 * w,))


def test_an_output_that_views_a_weight_still_does():
    w = CPP.randn()
    (view,) = Executable(CPP.plan("w", [call("alias.default", "w", to="y")], "y", "w"), CPU, [w])()
    assert view.data_ptr() == w.data_ptr()


@pytest.mark.parametrize(
    "steps",
    [
        [call("rand_like.default", "w", to="a")],
        [call("neg.default", "w", to="a"), call("alias.default", "a", to="v"), call("add_.Tensor", "v", "x", to="m")],
        [replace(CPP.add("w", "w", "a"), sizes=("n",))],
        [call("mul.Tensor", "w", "n", to="a")],
    ],
    ids=["random", "mutated", "sized", "symbol"],
)
def test_what_differs_between_calls_stays(steps):
    plan = replace(CPP.plan("xw", [*steps, CPP.add("x", "a", "y")], "y", "w"), symbols=(Symbol("n", 1, 9, 4),))
    prepare, run = hoist(plan)
    assert (prepare.steps, run.steps) == ((), plan.steps)


def test_what_was_prepared_in_inference_mode_serves_outside_it():
    steps = [CPP.add("w", "w", "a"), call("mul.Tensor", "x", "a", to="y")]
    x, w = CPP.randn().requires_grad_(), CPP.randn()
    with torch.inference_mode():
        run = Executable(CPP.plan("xw", steps, "y", "w"), CPU, [w])
    assert_close(run(x), (2 * w * x,))
