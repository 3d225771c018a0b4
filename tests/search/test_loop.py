"""The loop's decisions, under a judge whose times and verdicts are scripted, and then under the real one."""

import gc
import weakref
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from handmade import CPU, Target, call, cpp

from burnish import runtime
from burnish.core.device import Device
from burnish.core.plan import Launch, Symbol
from burnish.core.problem import Candidate, Problem
from burnish.core.roofline import Ceilings
from burnish.core.verdict import Timing, Verdict
from burnish.judge import TOO_LITTLE_MEMORY, Judge
from burnish.runtime.occupancy import Room
from burnish.search import Store, Task, ceilings, contest, loop, search
from burnish.search.history import History

CPP = Target("cpp", "cpu")
WRONG, CRASHED = Verdict("rejected", "wrong"), Verdict("rejected", "crashed")
FLOOR = 1.0


def task(alpha=1, count=1):
    reference = CPP.plan("xw", [call("add.Tensor", "x", "w", to="y", alpha=alpha)], "y")
    return Task(Problem(reference, CPU), (CPP.randn(), CPP.randn()), count)


class Line:
    """Candidates on a number line. The number is the grid, which changes the plan and not the kernel."""

    name = "line"

    def __init__(self, starts=(1,), reach=1):
        self.starts, self.reach = starts, reach

    def candidate(self, problem, number):
        steps = (replace(CPP.add("x", "w", "y"), grid=number),)
        return Candidate(replace(problem.reference, steps=steps), self.name, {"number": number})

    def propose(self, problem):
        return [self.candidate(problem, number) for number in self.starts]

    def neighbours(self, problem, candidate):
        here = candidate.settings["number"]
        return [self.candidate(problem, number) for number in range(max(1, here - 1), here + self.reach + 1)]


class Script:
    """A judge. The reference is number 0."""

    def __init__(self, cost, verdicts=None, slowing=1.0):
        self.cost, self.verdicts, self.slowing = cost, verdicts or {}, slowing
        self.rounds, self.checked = [], []

    def build(self, plan):
        runtime.build(plan, CPU)

    def trial(self, problem, inputs):
        return nullcontext(self)

    def time(self, plans, seconds, drops_losers=False):
        numbers = [getattr(plan.steps[-1], "grid", 0) for plan in plans]
        costs, drift = [self.cost(number) for number in numbers], self.slowing ** len(self.rounds)
        self.rounds.append(numbers)
        return [cost if isinstance(cost, Verdict) else Timing((cost * drift,)) for cost in costs]

    def check(self, plan):
        self.checked.append(plan.steps[-1].grid)
        return self.verdicts.get(self.checked[-1], Verdict("passed"))


def valley(number):
    return 100.0 if number == 0 else 10.0 + 5 * abs(number - 4)


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "store") as store:
        yield store


@pytest.fixture
def run(store, monkeypatch):
    def run(judge, proposer=None, budget=600, force=False, **options):
        (outcome,) = search([task()], [proposer or Line()], judge, store, budget, force, **options).values()
        return outcome

    monkeypatch.setattr(loop, "ceilings", lambda device, store: Ceilings(1e9, {}, FLOOR))
    monkeypatch.setattr(loop.runtime, "cores", lambda: 4)
    return run


def number(outcome):
    return outcome.winner and outcome.winner.settings["number"]


def test_it_climbs_to_the_best_though_the_machine_slows_and_checks_only_that(run):
    judge, news = Script(valley, slowing=2), []
    outcome = run(judge, listener=news.append)
    assert (number(outcome), outcome.reference_seconds / outcome.seconds) == (4, pytest.approx(10))
    assert (outcome.tried, judge.checked) == (5, [4])
    assert {progress.stage for progress in news} == {"search"}


def test_its_account_says_what_came_of_what_and_outlives_the_run(run, store):
    news = []
    tried = run(Script(valley, {4: WRONG}), listener=news.append).search
    assert [(each.parent, each.change) for each in tried.candidates[:4]] == [
        (None, "number 1"),
        (0, "number 1 → 2"),
        (1, "number 2 → 3"),
        (2, "number 3 → 4"),
    ]
    assert (tried.winner, tried.candidates[3].verdict, news[-1].searches()) == (2, WRONG, (tried,))
    with Store(store.path) as again:
        (resumed,) = (each.search for each in search([task()], [Line()], Script(valley), again, 600).values())
    assert resumed.candidates == tuple(replace(each, moment=None) for each in tried.candidates) != tried.candidates


def test_news_that_is_kept_keeps_no_tensor(store):
    given, news = task(), []
    search([given], [Line()], Script(valley), store, 0, listener=news.append)
    operand = weakref.ref(given.inputs[0])
    del given
    gc.collect()
    assert operand() is None and len(news[-1].searches()[0].candidates) == 1


def test_with_no_budget_the_default_is_still_tried_and_checked(run):
    judge = Script(valley)
    assert number(run(judge, Line(starts=(2, 4)), budget=0)) == 2
    assert (judge.rounds, judge.checked) == ([[0, 2], [2, 0]], [2])


class Hungry(Line):
    """Its odd numbers need a temporary."""

    def candidate(self, problem, number):
        lean = super().candidate(problem, number)
        steps = (CPP.add("x", "w", "t"), replace(CPP.add("t", "w", "y"), grid=number))
        return replace(lean, plan=CPP.plan("xw", steps, "y")) if number % 2 else lean

    def neighbours(self, problem, candidate):
        return []


@pytest.mark.parametrize(
    ("costs", "verdicts", "room", "expected", "checked"),
    [
        ((200, 100, 104), {}, 128, 2, [1, 2]),
        ((104, 100, 200), {}, 128, None, [1]),
        ((200, 100, 106), {}, 128, 1, [1]),  # too slow
        ((200, 100, 104), {2: WRONG}, 128, 1, [1, 2]),
        ((200, 100, 104), {}, 256, 1, [1]),  # no need
        ((200, 100, 104), {}, 127, 1, [1]),  # no use
    ],
)
def test_a_little_speed_is_given_up_to_keep_within_memory(run, store, costs, verdicts, room, expected, checked):
    judge, confined = Script(costs.__getitem__, verdicts), replace(task(), rooms=frozenset([Room(room)]))
    for _ in range(2):  # the second time, from the store
        (outcome,) = search([confined], [Hungry(starts=(1, 2))], judge, store, 600).values()
        assert (number(outcome), outcome.seconds, judge.checked) == (expected, costs[expected or 0], checked)
    assert ("more memory" in outcome.reason) == (expected is None)
    assert number(run(judge, Hungry(starts=(1, 2)))) == 1


def test_only_close_rivals_are_timed_again(run):
    judge = Script({0: 100, 1: 50, 2: 1.01, 3: 1.0, 4: 70}.get)
    run(judge, Line(starts=(1, 2, 3, 4)))
    assert judge.rounds[:2] == [[0, 1, 2, 3, 4], [2, 3]]


def test_a_reference_that_had_an_unlucky_first_round_still_wins(run):
    judge = Script(lambda number: 5 if number == 0 and judge.rounds else valley(number))
    outcome = run(judge)
    assert (outcome.winner, outcome.seconds, judge.checked) == (None, 5, [])


def test_a_rejected_winner_gives_way_to_the_next_best(run):
    outcome = run(judge := Script(valley, {4: WRONG}))
    assert (number(outcome), outcome.rejections, judge.checked) == (3, ("wrong",), [4, 3])


def test_with_no_budget_a_rejected_default_gives_way_to_the_next_offer(run):
    outcome = run(judge := Script(valley, {4: WRONG, 3: WRONG}), Line(starts=(4, 3, 9, 5)), budget=0)
    assert (number(outcome), judge.checked) == (9, [4, 3, 9])


def test_past_the_budget_the_next_offer_is_tried_although_a_slower_start_has_passed(run):
    def interrupted(plan):
        raise KeyboardInterrupt

    first, proposer = Script(valley), Line(starts=(4, 12))
    first.check, proposer.neighbours = interrupted, lambda *_: []
    with pytest.raises(KeyboardInterrupt):
        run(first, proposer)
    outcome = run(judge := Script(valley, {4: WRONG}), Line(starts=(4, 5, 12)), budget=0)
    assert (number(outcome), judge.checked) == (5, [4, 12, 5])


def test_a_fault_of_the_default_and_all_its_neighbours_does_not_cost_a_slower_start(run):
    def interrupted(plan):
        raise KeyboardInterrupt

    first, proposer = Script(valley), Line(starts=(1, 12))
    first.check = interrupted
    with pytest.raises(KeyboardInterrupt):
        run(first, proposer)
    assert number(run(Script(valley, dict.fromkeys(range(9), WRONG)), proposer, budget=0)) == 12


def test_past_the_budget_a_common_fault_is_not_checked_in_every_candidate(run, store):
    def interrupted(plan):
        raise KeyboardInterrupt

    first = Script(lambda number: 100 - 5 * min(number, 9))
    first.check = interrupted
    with pytest.raises(KeyboardInterrupt):
        run(first)
    second = Script(None, dict.fromkeys(range(2, 99), WRONG))
    assert number(run(second, budget=0)) == 1
    assert len(second.checked) == 4


def test_an_inconclusive_check_keeps_pytorch(run):
    outcome = run(judge := Script(valley, {4: Verdict("inconclusive", "All is zero.")}), force=True)
    assert (outcome.winner, outcome.seconds, judge.checked) == (None, 100, [4])
    assert "All is zero." in outcome.reason


def test_a_quicker_reference_stays_unchecked_unless_forced(run):
    judge = Script(lambda number: valley(number) if number else 5)
    outcome = run(judge)
    assert (outcome.winner, outcome.reason, judge.checked) == (None, "PyTorch is faster.", [])
    assert number(run(judge, force=True)) == 4


@pytest.mark.parametrize(("symbols", "is_ours"), [((), False), ((Symbol("length", 2, 64, 8),), True)])
def test_where_sizes_vary_a_slower_kernel_replaces_an_operator_that_builds_for_each(store, symbols, is_ours):
    attention = call("_scaled_dot_product_cudnn_attention.default", "x", "w", "w", None, False, to="y")
    problem = Problem(replace(CPP.plan("xw", [attention], "y"), symbols=symbols), CPU)
    history, (kernel,) = History(problem, store, force=False), Line().propose(problem)
    history.add_time(history.reference, 1.0)
    history.add_time(kernel, 2.0)
    assert history.leader == (kernel if is_ours else history.reference)


class Mixing(Line):
    """Its number 4 leaves some work to PyTorch."""

    def candidate(self, problem, number):
        pure = super().candidate(problem, number)
        helped = replace(pure.plan, steps=(call("neg.default", "x", to="n"), *pure.plan.steps))
        return replace(pure, plan=helped) if number == 4 else pure


def test_force_prefers_kernels_alone(run):
    assert number(run(Script(valley), Mixing(starts=(4, 9)), budget=0, force=True)) == 9
    assert number(run(Script(valley), Mixing(starts=(4, 9)), budget=0)) == 4


def test_candidates_that_do_not_build_or_that_crash_cost_only_themselves(run):
    class Broken(Line):
        def candidate(self, problem, number):
            good = super().candidate(problem, number)
            steps = (Launch(cpp("broken", "undeclared()"), ("x", "w"), ("y",)),)
            return replace(good, plan=replace(good.plan, steps=steps)) if number == 9 else good

    outcome = run(Script(lambda number: CRASHED if number == 8 else valley(number)), Broken(starts=(9, 8, 1)))
    assert number(outcome) == 4
    assert ["did not compile" in outcome.rejections[0], outcome.rejections[1:]] == [True, ("crashed",)]


def test_a_leader_that_crashes_later_is_dropped(run):
    judge = Script(
        lambda number: CRASHED if number == 4 and any(4 in past for past in judge.rounds) else valley(number)
    )
    outcome = run(judge)
    assert (number(outcome), outcome.rejections) == (3, ("crashed",))


def test_a_reference_that_cannot_be_timed_stays_and_is_tried_again_next_time(run):
    assert "crashed" in run(Script(lambda number: CRASHED)).reason
    assert number(run(Script(valley))) == 4


def test_a_check_that_lacked_memory_is_tried_again_next_time(run):
    assert run(Script(valley, {4: Verdict("inconclusive", TOO_LITTLE_MEMORY)})).reason == TOO_LITTLE_MEMORY
    assert number(run(Script(None))) == 4


def test_a_proposer_that_raises_is_reported(run):
    with pytest.warns(RuntimeWarning, match="'line' failed"):
        assert run(Script(valley), Line(starts=None)).reason == "No kernel was proposed."


def test_it_stops_at_the_floor(run):
    assert number(run(Script(lambda number: max(FLOOR, 4.0 - number) - number / 1000))) == 3


def test_it_stops_when_neighbours_bring_nothing(run):
    assert 13 <= run(Script(lambda number: 10 if number else 100), Line(reach=500)).tried <= 21


def test_the_budget_goes_where_the_time_is(run, store):
    def stop_after_a_while(progress):
        if sum(map(len, judge.rounds)) > 60:
            raise KeyboardInterrupt

    tasks = [task(1, count=1000), task(2, count=100), task(3, count=1)]
    judge = Script(lambda number: 1000 * 0.97**number)
    with pytest.raises(KeyboardInterrupt):
        search(tasks, [Line(reach=8)], judge, store, 600, False, stop_after_a_while)
    large, small, negligible = (outcome.tried for outcome in search(tasks, [Line()], judge, store, 0).values())
    assert large > 3 * small > 3 * negligible == 3


def test_a_heavy_problem_meets_the_library_though_the_budget_ends_with_the_defaults(run, store, monkeypatch):
    monkeypatch.setattr(loop.runtime, "cores", lambda: 2)
    judge, start = Script(valley), loop.time.monotonic()
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: start + 1000 * len(judge.rounds)))
    outcomes = search([task(1, count=100), task(2)], [Mixing(starts=(1, 2, 4))], judge, store, 600)
    assert [(number(outcome), outcome.tried) for outcome in outcomes.values()] == [(4, 2), (1, 1)]


def test_a_problem_is_timed_for_as_long_as_its_share_deserves(run, store, monkeypatch):
    class Timed(Script):
        def time(self, plans, seconds, drops_losers=False):
            looks.append(seconds / len(plans))
            return super().time(plans, seconds)

    looks = []
    monkeypatch.setitem(contest._SECONDS_A_PLAN, "cpu", (1.0, 5.0))
    search([task(1, count=89), task(2, count=10), task(3)], [Line()], Timed(valley), store, 0)
    assert looks[3:] == pytest.approx([15.0, 6.0, 3.0])


def test_a_second_run_measures_nothing(run):
    first, idle = run(Script(valley, {4: WRONG})), Script(None)
    assert run(idle) == run(idle, budget=6000) == first
    assert idle.rounds == idle.checked == []


def test_a_larger_budget_goes_on_from_where_a_smaller_one_ended(run):
    run(Script(valley), budget=0)
    assert number(run(judge := Script(valley))) == 4
    assert judge.rounds[0] == [1, 2]


def test_an_interrupted_search_resumes(run):
    def cost(number):
        if number == 4:
            raise KeyboardInterrupt
        return valley(number)

    with pytest.raises(KeyboardInterrupt):
        run(Script(cost))
    assert number(run(judge := Script(valley))) == 4
    assert judge.rounds == [[3, 4], [4, 5], [4, 3, 0]]


def test_the_winner_of_an_earlier_run_is_built_although_nothing_is_searched(run):
    first, idle, built = run(Script(valley)), Script(None), []
    idle.build = built.append
    run(idle)
    assert built == [first.winner.plan]


def test_with_no_compiler_pytorch_stays_and_the_reason_says_so(run, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-c++")
    assert "not a working C++ compiler" in run(Script(None)).reason


def test_ceilings_are_measured_once_and_draw_no_random_numbers(store, device):
    state = torch.get_rng_state()
    measured = ceilings(Device.of(device), store)
    assert min(measured.bandwidth, measured.launch_seconds, *measured.flops.values()) > 0
    assert ceilings(Device.of(device), store) == measured
    assert torch.equal(state, torch.get_rng_state())


def test_the_real_judge_lets_only_the_right_kernel_win(store):
    class Offers:
        name = "offers"

        def propose(self, problem):
            kernels = [
                cpp("wrong", "for (int i = 0; i < 32; ++i) c[i] = a[i]"),
                cpp("crashing", "__builtin_trap()"),
                cpp(
                    "right", "for (volatile int n = 0; n < 99999; ++n); for (int i = 0; i < 32; ++i) c[i] = a[i] + b[i]"
                ),
            ]
            plans = [replace(problem.reference, steps=(Launch(kernel, ("x", "w"), ("y",)),)) for kernel in kernels]
            return [Candidate(plan, self.name) for plan in plans]

        def neighbours(self, problem, candidate):
            return []

    with Judge(CPU) as judge:
        (outcome,) = search([task()], [Offers()], judge, store, 600, force=True).values()
    assert [kernel.name for kernel in outcome.winner.plan.kernels] == ["right"]
    assert len(outcome.rejections) == 2


def test_the_default_is_rated_on_the_winners_scale_even_when_the_search_had_concluded(run):
    for _ in range(2):
        outcome = run(Script(valley, slowing=2), rates_defaults=True)
        assert outcome.default_seconds / outcome.seconds == pytest.approx(valley(1) / valley(4))


def test_waiting_for_the_card_does_not_use_up_the_budget(run, monkeypatch):
    clock = SimpleNamespace(waited=0.0)
    monkeypatch.setattr(loop, "meter", clock)
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: clock.waited))

    def crowded(number):
        clock.waited += 1000
        return valley(number)

    assert number(run(Script(crowded))) == 4
