"""Recurrent layers as matmuls and a loop over time."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import islice

import pytest
import torch
from compiling import TARGETS, assert_like_eager, compiled, left_to_pytorch, placed, problems, run, traced
from torch import nn

from burnish import runtime
from burnish.compiler import Compiler
from burnish.compiler.amend import amended, spelled_out
from burnish.compiler.compile import Settings, compile_problem
from burnish.compiler.emit.triton_recurrence import PATIENCE
from burnish.compiler.explain import explain
from burnish.compiler.recurrence import Recurrence
from burnish.compiler.schedule import Schedule
from burnish.core.device import H100
from burnish.core.errors import BurnishError
from burnish.core.plan import Launch, Symbol
from burnish.core.precision import Precision
from burnish.runtime.occupancy import highest

GPUS = TARGETS[1:]
TF32 = 2.0**-11


def layers(cell, steps=4, batch=3, units=20, count=1, dtype=torch.float32, dropout=0.0, train=False, **options):
    """PyTorch's own function, and its input, initial states and parameters."""
    module = {"lstm": nn.LSTM, "gru": nn.GRU}.get(cell, nn.RNN)(7, units, count, **options)
    widths = [module.proj_size or units, units][: 1 + (cell == "lstm")]
    states = [torch.randn(count * (1 + module.bidirectional), batch, width) for width in widths]
    flags = module.bias, count, dropout, train, module.bidirectional, module.batch_first

    def function(x, *rest):
        return getattr(torch, cell)(x, rest[:2] if cell == "lstm" else rest[0], rest[len(states) :], *flags)

    x = torch.randn(*((batch, steps) if module.batch_first else (steps, batch)), 7)
    return function, [tensor.detach().to(dtype) for tensor in (x, *states, *module.parameters())]


def loops(result):
    return [kernel for kernel in result.kernels if isinstance(kernel.nest, Recurrence)]


def scheduled(schedule=None, rules=(), tf32=False):
    def choose(problem):
        problem = replace(problem, precision=Precision(tf32_convolution=tf32))
        settings = replace(Settings.from_json(Compiler().propose(problem)[0].settings), rewrites=rules)
        names = [kernel.name for kernel in loops(compile_problem(problem, settings))] if schedule else []
        return compile_problem(problem, replace(settings, schedules=dict.fromkeys(names, schedule)))

    return choose


def with_patience(plan, looks):
    def changed(launch):
        source = launch.kernel.source.replace(f", {PATIENCE}, in0", f", {looks}, in0")
        return replace(launch, kernel=replace(launch.kernel, source=source))

    return replace(plan, steps=tuple(changed(step) if isinstance(step, Launch) else step for step in plan.steps))


def check(function, tensors, target, choose=None, rounding=0, patience=None, **options):
    """The interpreter runs programs one after another, so there it is no use for them to wait long."""
    tensors = placed(tensors, target)
    plan = compiled(function, tensors, target, choose or scheduled(), **options)
    plan = with_patience(plan, (PATIENCE if target == "cuda" else 1) if patience is None else patience)
    assert not left_to_pytorch(plan)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_like_eager(run(plan, tensors, target), function, tensors, rounding)
    return plan


def problem_of(function, tensors, target="interpreter", tf32=True):
    (problem,) = problems(traced(function, [x.to("meta") for x in tensors], "interpreter"), target)[1]
    return replace(problem, precision=Precision(tf32_convolution=tf32))


FORMS = {
    "lstm": {"count": 2, "bidirectional": True, "batch_first": True},
    "gru": {"bidirectional": True, "units": 16, "batch": 1},
    "rnn_tanh": {"count": 2, "bias": False, "steps": 1},
    "rnn_relu": {"units": 2, "batch_first": True},
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("cell", FORMS)
def test_each_cell(cell, target):
    check(*layers(cell, **FORMS[cell]), target)


@pytest.mark.parametrize("cell", FORMS)
def test_the_halves_of_a_batch_may_take_turns_and_then_hold_less(cell):
    function, tensors = layers(cell, **FORMS[cell] | {"batch": 8, "steps": 16, "units": 16})
    whole = compiled(function, tensors, "cpp")
    halves = check(function, tensors, "cpp", scheduled(rules=("turns",)))
    (problem,) = problems(traced(function, tensors, "cpp"), "cpp")[1]
    assert ["turns"] in (each.settings["rewrites"] for each in Compiler().propose(problem))
    assert cell != "gru" or highest(halves) < 0.8 * highest(whole)  # which has more gates than outputs


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("target", TARGETS)
def test_projections(target):
    check(*layers("lstm", steps=3, units=8, proj_size=5, bidirectional=True, batch_first=True), target)


@pytest.mark.parametrize("target", TARGETS)
def test_16_bits(target):
    check(*layers("gru", batch=9, dtype=torch.bfloat16), target, scheduled(Schedule(8, 32, 16, warps=2)))


@pytest.mark.parametrize("target", TARGETS)
def test_an_input_with_gaps_and_a_dropout_that_is_off(target):
    function, (_, *rest) = layers("rnn_tanh", dropout=0.5)
    check(lambda x, *rest: function(x.permute(2, 0, 1)[::2], *rest), [torch.randn(3, 7, 8), *rest], target)


@pytest.mark.parametrize("target", TARGETS)
def test_a_nan_spoils_only_its_own_sequence_from_then_on(target):
    function, tensors = layers("rnn_relu")
    tensors[0][2, 1, 3] = torch.nan
    tensors[1].view(torch.int32)[0, 2, 5] = -1  # the NaN that programs would take for a word that has not come
    check(function, tensors, target, scheduled(Schedule(2, 16, 16, warps=1)))


# How the programs of a GPU divide the work: a cell, its sizes, the rules and a schedule.
TEAMS = {
    "multiply-adds": ("lstm", {"bidirectional": True}, (), Schedule(2, 16, 16, warps=1)),
    "the matrix unit": ("gru", {"batch": 9}, (), Schedule(8, 16, 16, warps=2)),
    "a wavefront": ("gru", {"count": 3, "batch_first": True}, ("wavefront",), Schedule(8, 16, 16, warps=2)),
    "a wavefront of whole layers": ("lstm", {"count": 2, "batch": 1}, ("wavefront",), Schedule(1, 32, 32, warps=1)),
}


def check_team(name, target, patience):
    cell, sizes, rules, schedule = TEAMS[name]
    choose, rounding = scheduled(schedule, rules, tf32=True), TF32 * (schedule.rows >= 8)
    plan = check(*layers(cell, steps=3, **sizes), target, choose, rounding, patience)
    (launch,) = (step for step in plan.steps if isinstance(step, Launch) and "recurrence" in step.kernel.name)
    assert launch.zeroed


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("name", TEAMS)
def test_programs_that_wait_in_vain_leave_the_work_to_the_last(name, target):
    check_team(name, target, patience=0)


@pytest.fixture
def side_by_side(monkeypatch):
    """Makes the interpreter run each program in a thread of its own."""
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, interpreter_builder

    from burnish.runtime import interpreter

    own, load = threading.local(), interpreter.load
    grid_index = property(lambda _: own.index, lambda _, index: setattr(own, "index", index))
    monkeypatch.setattr(InterpreterBuilder, "grid_idx", grid_index, raising=False)
    parsing, rewrite = threading.Lock(), InterpretedFunction.rewrite

    def rewrite_alone(function):  # Python's parser may fail when two threads are in it
        with parsing:
            return rewrite(function)

    monkeypatch.setattr(InterpretedFunction, "rewrite", rewrite_alone)

    def launch(job, grid, *values):
        in_turn = load(job)

        def program(number, arguments):
            interpreter_builder.set_grid_idx(number, 0, 0)
            in_turn.args[0](*arguments)

        def everyone(*arguments):
            interpreter_builder.set_grid_dim(*grid)
            with ThreadPoolExecutor(grid[0]) as threads:
                list(threads.map(program, range(grid[0]), [arguments] * grid[0]))

        in_turn.func(everyone, job, (1, 1, 1), *values)

    monkeypatch.setattr(
        interpreter, "load", lambda job: partial(launch, job) if "recurrence" in job.name else load(job)
    )


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("name", TEAMS)
def test_programs_that_run_together_pass_each_other_the_state(name, target, side_by_side):
    check_team(name, target, patience=1 << 12)


@pytest.mark.parametrize("meet", [False, True])
def test_threads_share_the_sequences_or_the_units(meet):
    function, tensors = layers("lstm", steps=9, batch=5, units=72, bidirectional=True)
    plan = check(function, tensors, "cpp", scheduled(Schedule(2, 32, 32, meet=meet)))
    assert any("omp for" in kernel.source for kernel in plan.kernels)


@pytest.mark.parametrize("target", TARGETS)
def test_one_plan_serves_any_batch_and_length(target):
    function, tensors = layers("gru", bidirectional=True, batch_first=True)
    batch, steps = Symbol("batch", 2, 300, 3), Symbol("steps", 2, 1000, 4)
    symbols = [(0, 0, batch), (0, 1, steps), (1, 1, batch)]
    plan = check(function, tensors, target, scheduled(Schedule(2, 16, 16, warps=1)), symbols=symbols)
    others = placed([torch.randn(5, 2, 7), torch.randn(2, 5, 20), *tensors[2:]], target)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_like_eager(run(plan, others, target), function, others)


@pytest.mark.parametrize("kept", [0, 1, 2])
def test_results_that_nothing_reads_are_not_stored(kept):
    function, tensors = layers("lstm")
    plan = check(lambda *tensors: function(*tensors)[kept], tensors, "interpreter")
    assert plan.steps[-1].writes == plan.outputs


def test_frozen_weights_are_arranged_once_and_equal_layers_have_one_kernel():
    function, tensors = layers("lstm", count=3, bidirectional=True)
    plan = compiled(lambda *xs: function(*xs)[0], tensors, "interpreter", frozen=True, weights=range(3, len(tensors)))
    names = [step.kernel.name for step in runtime.hoist(plan)[1].steps if isinstance(step, Launch)]
    assert names == ["matmul_kernel", "recurrence_kernel"] * 3
    assert sum(kernel.name == "recurrence_kernel" for kernel in plan.kernels) == 1


@pytest.mark.parametrize(
    "options", [{"count": 2, "dropout": 0.5, "train": True}, {"dtype": torch.float64}, {"units": 1}, {"batch": 0}]
)
def test_other_layers_stay_with_pytorch(options):
    assert left_to_pytorch(compiled(*layers("gru", **options), "cpp")) == ["aten.gru.input"]


def test_weights_that_outgrow_the_registers_of_a_card_get_no_candidate():
    with torch.device("meta"):
        assert not Compiler().propose(problem_of(*layers("lstm", units=2048)))


@pytest.mark.parametrize(("batch", "count"), [(1, 1), (10, 6), (1000, 2)])
def test_no_candidate_starts_more_programs_that_wait_than_the_card_has_multiprocessors(batch, count):
    problem = problem_of(*layers("gru", batch=batch, units=256, count=count))
    starts = Compiler().propose(problem)[:2]
    candidates = [*starts, *(other for start in starts for other in islice(Compiler().neighbours(problem, start), 2))]
    launches = {s.kernel: s for each in candidates for s in each.plan.steps if isinstance(s, Launch) and s.zeroed}
    assert launches
    assert all(launch.grid <= H100.cores for launch in launches.values())


def test_float32_is_rounded_only_where_cudnn_may_round_it():
    for tf32 in (False, True):
        (kernel,) = loops(compile_problem(problem_of(*layers("lstm", batch=64, units=256), tf32=tf32), Settings()))
        assert kernel.program.team.is_tf32 == tf32


def test_the_default_keeps_its_weights_in_registers():
    plan = Compiler().propose(problem_of(*layers("gru", batch=10, units=256)))[0].plan
    plan = replace(plan, steps=tuple(s for s in plan.steps if isinstance(s, Launch) and "recurrence" in s.kernel.name))
    (used,) = runtime.resources(plan, H100).values()
    assert not used.spilled_bytes
    assert used.registers * 32 * plan.kernels[0].warps * plan.steps[0].grid >= 3 * 256 * 256


def test_another_can_read_and_change_its_settings():
    problem = problem_of(*layers("gru", units=64, count=2))
    settings = spelled_out(problem, Compiler().propose(problem)[0].settings)
    assert settings["choices"]["rewrites"] == ["wavefront"]
    changed = amended(problem, settings, {"rewrites": ["wavefront"]})
    result = compile_problem(problem, Settings.from_json(changed.settings))
    (kernel,) = loops(result)
    assert "for each tile of" in explain(result)
    with pytest.raises(BurnishError, match="does not fit"):
        amended(problem, changed.settings, {"schedules": {kernel.name: {"rows": 1, "warps": 8}}})


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("cell", "batch", "units"), [("lstm", 10, 256), ("gru", 300, 100), ("gru", 40, 300)])
def test_long_sequences_on_a_card(cell, batch, units, dtype):
    function, tensors = layers(cell, steps=300, batch=batch, units=units, count=2, dtype=dtype)
    for rules in [(), ("wavefront",)]:
        check(function, tensors, "cuda", scheduled(rules=rules, tf32=True), TF32)
