"""Python loops over time, which tracing unrolls."""

import pytest
import torch
import torch.nn.functional as F
from compiling import TARGETS, assert_like_eager, check, left_to_pytorch, placed, problems, run, traced

from burnish.compiler import partition
from burnish.core.device import H100
from burnish.core.plan import Launch, Symbol

STEPS, BATCH, FEATURES, UNITS = 8, 2, 5, 6


def drawn(*shapes):
    return [torch.randn(shape) / 2 for shape in shapes]


def recurrences(plan):
    return sum(isinstance(step, Launch) and "recurrence" in step.kernel.name for step in plan.steps)


def joined(x, h, weight, bias, head):
    """One product of the input and the state side by side, and a head on each state."""
    outputs = []
    for t in range(STEPS):
        h = F.linear(torch.cat([x[t], h], 1), weight, bias).tanh()
        outputs.append(F.linear(h, head).log_softmax(1))
    return torch.stack(outputs)


def cells(x, h, c, *weights):
    """PyTorch's own cells, one above the other."""
    outputs, top = [], h
    for step in x.unbind(1):
        h, c = torch.lstm_cell(step, (h, c), *weights[:2])
        top = torch.rnn_relu_cell(h, top, weights[2], weights[3])
        outputs.append(top.unsqueeze(1))
    return torch.cat(outputs, 1), c


def invented(x, h, gate, fresh, context, decay):
    """A cell that no library has, over a part of the sequence."""
    for step in [x[:, t] for t in range(1, STEPS + 1)]:
        keep = (h @ gate + context).sigmoid() * decay.exp()
        h = keep * h + (1 - keep) * F.silu(h @ fresh + step * 2)
    return h


SQUARE, STATE = (UNITS, UNITS), (BATCH, UNITS)
LOOPS = {
    joined: [(STEPS, BATCH, FEATURES), STATE, (UNITS, FEATURES + UNITS), UNITS, (3, UNITS)],
    cells: [(BATCH, STEPS, FEATURES), STATE, STATE, (4 * UNITS, FEATURES), (4 * UNITS, UNITS), SQUARE, SQUARE],
    invented: [(BATCH, STEPS + 2, UNITS), STATE, SQUARE, SQUARE, STATE, UNITS],
}


@pytest.mark.parametrize(
    ("function", "target"),
    [
        *((function, target) for function in LOOPS for target in TARGETS[:2]),
        *(pytest.param(function, "cuda", marks=pytest.mark.gpu) for function in (joined, invented)),
    ],
)
def test_each_cycle_is_one_launch(function, target):
    plan = check(function, drawn(*LOOPS[function]), target)
    assert not left_to_pytorch(plan)
    assert recurrences(plan) == 1 + (function is cells)


def test_the_batch_may_vary():
    batch, tensors = Symbol("batch", 2, 64, BATCH), drawn(*LOOPS[joined])
    plan = check(joined, tensors, "interpreter", symbols=[(0, 1, batch), (1, 0, batch)])
    others = placed([*drawn((STEPS, 3, FEATURES), (3, UNITS)), *tensors[2:]], "interpreter")
    assert recurrences(plan) == 1
    assert_like_eager(run(plan, others, "interpreter"), joined, others)


def looped(step, gather=torch.stack):
    def function(x, h, w):
        states = []
        for t in range(STEPS):
            states.append(h := step(x, t, h, w))
        return gather(states)

    return function


def plain(x, t, h, w):
    return (x[t] + h @ w).tanh()


def test_results_share_no_memory():
    function = looped(plain, lambda states: (torch.stack(states), torch.stack(states)))
    tensors = drawn((STEPS, BATCH, UNITS), STATE, SQUARE)
    plan = check(function, tensors, "interpreter")
    first, second = run(plan, tensors, "interpreter")
    assert recurrences(plan) == 1
    assert first.data_ptr() != second.data_ptr()


OTHERS = {
    "a norm of the state": looped(lambda x, t, h, w: F.layer_norm(x[t] + h @ w, [UNITS])),
    "a softmax of the state": looped(lambda x, t, h, w: (x[t] + h @ w).softmax(1)),
    "units that trade places": looped(lambda x, t, h, w: torch.cat(plain(x, t, h, w).split(3, 1)[::-1], 1)),
    "sequences that meet": looped(lambda x, t, h, w: (x[t] + w[:BATCH, :BATCH] @ h).tanh()),
    "inputs that meet": looped(lambda x, t, h, w: (x[t].softmax(0) + h @ w).tanh()),
    "a product of a product": looped(lambda x, t, h, w: (x[t] + (h @ w).relu() @ w).tanh()),
    "the time as a number": looped(lambda x, t, h, w: (x[t] * (t + 2) + h @ w).tanh()),
    "the time as a fraction": looped(lambda x, t, h, w: (x[t] * (t + 0.5) + h @ w).tanh()),
    "steps taken backwards": looped(lambda x, t, h, w: plain(x, STEPS - 1 - t, h, w)),
    "one input for all sequences": looped(lambda x, t, h, w: (x[:, :1][t] + h @ w).tanh()),
    "a draw": looped(lambda x, t, h, w: F.dropout(plain(x, t, h, w))),
    "a state from the middle": looped(plain, lambda states: states[3] + states[-1]),
    "states in another order": looped(plain, lambda states: torch.stack(states[::-1])),
    "an operand for each sequence": looped(lambda x, t, h, w: (x[t] * w[:BATCH] + h @ w).tanh()),
}


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_loop_is_compiled_step_by_step(name):
    tensors = drawn((STEPS, BATCH, UNITS), STATE, SQUARE)
    assert len(problems(traced(looped(plain), tensors, "cpp"), "cpp")[0]) == 1
    assert len(problems(traced(OTHERS[name], tensors, "cpp"), "cpp")[1]) > 1


def test_weights_that_are_also_added_have_a_row_for_each_sequence():
    function = looped(lambda x, t, h, w: (torch.addmm(w, x[t], w) + h @ w).tanh())
    check(function, drawn((STEPS, UNITS, UNITS), SQUARE, SQUARE), "interpreter")


@pytest.mark.parametrize(("batch", "units", "rolls"), [(8, 256, True), (4096, 256, False), (8, 4096, False)])
def test_on_a_gpu_large_steps_keep_their_own_kernels(batch, units, rolls):
    tensors = [torch.empty(shape, device="meta") for shape in [(STEPS, batch, units), (batch, units), (units, units)]]
    assert (len(partition(traced(looped(plain), tensors, "interpreter"), H100)) == 1) == rolls
