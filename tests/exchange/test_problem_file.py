from dataclasses import replace
from functools import reduce

import pytest
import torch
from torch.nn import functional as F

from burnish.capture import trace
from burnish.core.device import H100, Device
from burnish.core.errors import BurnishError
from burnish.core.loops import Loop
from burnish.core.plan import Spec, Symbol
from burnish.core.problem import Problem
from burnish.exchange import rolling
from burnish.exchange.problem_file import problem_source

CPU = Device.of("cpu")


def executed(text):
    exec(text, names := {})
    return names


def retraced(text, plan):
    """The plan of the file's model, with its inputs in the order of `plan`."""
    names = executed(text)
    arguments = [name for name in plan.inputs if name not in plan.weights]
    given = dict(zip([*plan.weights, *arguments], names["get_init_inputs"]() + names["get_inputs"](), strict=True))
    model = names["Model"](*names["get_init_inputs"]())

    def function(*tensors):
        values = dict(zip(plan.inputs, tensors, strict=True))
        weights = {name: values[name] for name in plan.weights}
        return torch.func.functional_call(model, weights, tuple(values[name] for name in arguments))

    weights = [plan.inputs.index(name) for name in plan.weights]
    return trace(function, *(given[name] for name in plan.inputs), weights=weights)


def recurrent(x, h, *weights):
    return torch.gru(x, h, weights, True, 1, 0.0, False, False, True)


CASES = {
    "weights": (lambda x, w, b: F.linear(x, w, b).softmax(-1).topk(2), [(4, 8), (6, 8), (6,)], [1, 2]),
    "an unused result": (lambda x: x.sort().values, [(4, 8)], []),
    "lists": (lambda x: torch.cat([*x.split(3, 1), *x.split(8, 1)], 1), [(4, 8)], []),
    "keywords": (lambda x: x.masked_fill(x > 0, -torch.inf).half() + torch.ones(8, device=x.device), [(4, 8)], []),
    "a literal": (lambda x: x * torch.tensor([1.0, 2.5]), [(4, 2)], []),
    "a recurrent layer": (recurrent, [(2, 5, 3), (1, 2, 4), (12, 3), (12, 4), (12,), (12,)], [2, 3, 4, 5]),
}


@pytest.mark.parametrize(("function", "shapes", "weights"), CASES.values(), ids=CASES)
def test_the_file_traces_to_the_plan_that_it_was_made_of(function, shapes, weights):
    inputs = [torch.randn(shape) for shape in shapes]
    plan = trace(function, *inputs, weights=weights)
    text = problem_source(Problem(plan, CPU), inputs)
    assert retraced(text, plan).key == plan.key
    assert "burnish" not in text


def test_inputs_have_their_strides_and_are_drawn_like_the_recorded_ones():
    inputs = [
        (torch.randn(64, 32) * 5 + 20).t(),
        torch.rand(1, 300).half().add(0.01).expand(7, 300),
        torch.randint(3, 9, (500,), dtype=torch.int32),
        torch.rand(40, 50)[:, ::2] < 0.9,
        torch.arange(0, 100, 5),
        torch.randn(30, 30).masked_fill(torch.eye(30, dtype=torch.bool), -torch.inf),
        torch.tensor(2.0),
        torch.empty(0, 3),
    ]
    plan = trace(lambda *tensors: [tensor.sum() for tensor in tensors], *inputs)
    get_inputs = executed(problem_source(Problem(plan, CPU), inputs))["get_inputs"]
    with torch.device("meta"):
        assert all(tensor.is_meta for tensor in get_inputs())
    drawn = get_inputs()
    assert list(map(Spec.of, drawn)) == list(map(Spec.of, inputs))
    wide, positive, indices, mask, offsets, masked, scalar, _ = drawn
    assert wide.mean() == pytest.approx(20, abs=1) and wide.std() == pytest.approx(5, abs=1)
    assert positive.min() > 0 and (indices.min(), indices.max()) == (3, 8)
    assert 0.8 < mask.float().mean() < 0.97 and (offsets.diff() >= 0).all()
    assert masked.std() == pytest.approx(1, abs=0.2) and scalar == 2


@pytest.mark.parametrize("offsets", [[0, 40], [0, 1, 2], [0, 40, 80, 400], [0, 0, 7, 7, 900]])
def test_indices_stay_distinct_and_offsets_keep_their_ends(offsets):
    inputs = [torch.randperm(256)[:128].view(2, 64).int() + 5, torch.tensor(offsets), torch.full((9,), 0.5)]
    text = problem_source(Problem(trace(lambda *tensors: [each.sum() for each in tensors], *inputs), CPU), inputs)
    indices, drawn, _ = executed(text)["get_inputs"]()
    assert len(indices.unique()) == 128 and inputs[0].min() <= indices.min() <= indices.max() <= inputs[0].max()
    assert (len(drawn), drawn[0], drawn[-1]) == (len(offsets), 0, offsets[-1]) and (drawn.diff() >= 0).all()
    assert "torch.full((9,), 0.5))" in text


def test_a_cards_problem_runs_on_the_default_device():
    plan = trace(lambda x: x + torch.arange(8), torch.randn(4, 8))
    steps = [replace(step, kwargs=step.kwargs | {"device": torch.device("cuda:0")}) for step in plan.steps[:1]]
    specs = {name: replace(spec, device="cuda:0") for name, spec in plan.specs.items()}
    text = problem_source(Problem(replace(plan, steps=(*steps, *plan.steps[1:]), specs=specs), H100))
    names = executed(text)
    assert "cuda" not in text and names["Model"]()(*names["get_inputs"]()).shape == (4, 8)


def test_the_users_lines_are_comments_that_name_no_folder():
    plan = trace(lambda x: x.sin().cos().exp(), torch.randn(4))
    origins = ["/home/ann/net.py:7", "/home/ann/net.py:7", 'odd\nraise SystemExit\r"""\\.py:9']
    steps = tuple(replace(step, origin=origin) for step, origin in zip(plan.steps, origins, strict=True))
    text = problem_source(Problem(replace(plan, steps=steps), CPU))
    assert text.count("# from net.py:7") == 1 and "ann" not in text
    assert retraced(text, plan).key == plan.key


def test_sizes_that_vary_are_refused():
    plan = trace(torch.sin, torch.randn(4), symbols=[(0, 0, Symbol("n", 2, 9, 4))])
    with pytest.raises(BurnishError, match="fixed shapes"):
        problem_source(Problem(plan, CPU))


def two_states(x, weight):
    h = c = x.new_zeros(2, 4)
    outputs = []
    for t in range(x.shape[1]):
        gate, value = (x[:, t] + h @ weight).chunk(2, 1)
        c = c * gate.sigmoid() + value
        outputs.append(h := c.tanh())
    return torch.stack(outputs, 1), c


def backwards(x, weight):
    h, outputs = x[:, 0], []
    for step in reversed(x.unbind(1)):
        outputs.append(h := (step + h / 2).tanh())
    return torch.cat([x[:, 0], *outputs[::-1]]), outputs[3]


def in_place(x, weight):
    h, out = x[:, 0, None], torch.zeros_like(x)
    for t in range(1, x.shape[1], 2):
        out[:, t : t + 1] = h = torch.maximum(x[:, t - 1 : t], h * 0.5)
    return out


def two_layers(x, weight):
    steps = [x[:, t] for t in range(x.shape[1])]
    for layer in weight[:2].unbind():
        h, inputs, steps = layer, steps, []
        for step in inputs:
            steps.append(h := (step * layer + h).sin())
    return torch.stack(steps)


def two_steps_back(x, weight):
    before, now = x[:, 0], x[:, 1]
    for t in range(2, x.shape[1]):
        before, now = now, now * x[:, t] - before
    return now


def in_no_order(x, weight):
    steps, h = x.unbind(1), weight[0]
    for t in range(x.shape[1]):
        h = (h * steps[t * t % 17]).cos()
    return h


@pytest.mark.parametrize("function", [two_states, backwards, in_place, two_layers, two_steps_back, in_no_order])
def test_an_unrolled_loop_is_written_as_a_loop(function):
    plan = trace(function, torch.randn(2, 24, 8), torch.randn(4, 8), weights=[1])
    text = problem_source(Problem(plan, CPU))
    assert "for i in range(" in text and text.count("aten.") < len(plan.steps) / 3
    assert retraced(text, plan).key == plan.key


@pytest.mark.parametrize(
    "turn",
    [
        lambda x, h, t: h + x[:, t * t % 17],
        lambda x, h, t: h + x[:, : t + 1].sum(1),
        lambda x, h, t: h.sin() * (t / 7),
        lambda x, h, t: h + torch.tensor([t] * 8),
        lambda x, h, t: torch.stack((x + h[:, None]).unbind(1)).sum(0),
    ],
    ids=["squares", "growing", "floats", "literals", "long lists"],
)
def test_what_only_looks_like_a_loop_keeps_its_meaning(turn):
    plan = trace(lambda x: reduce(lambda h, t: turn(x, h, t), range(12), x[:, 0]), torch.randn(2, 17, 8))
    assert retraced(problem_source(Problem(plan, CPU)), plan).key == plan.key


def test_a_loop_that_does_not_unroll_to_the_plan_is_not_written(monkeypatch):
    plan = trace(lambda x: sum(x[t * t % 17] for t in range(12)), torch.randn(17, 8))
    monkeypatch.setattr(rolling, "loops_of", lambda plan: [Loop(2, 2, 11)])
    assert "for i in" not in problem_source(Problem(plan, CPU))
