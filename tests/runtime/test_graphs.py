import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from handmade import ADD, CPU, Target, call
from torch.testing import assert_close

from burnish.core.errors import BuildError
from burnish.core.plan import Launch, Plan, Ref, Spec, Symbol
from burnish.runtime import Executable, graphable, graphs, tails

ON_CARD = Spec((4, 8), (8, 1), torch.float32, "cuda:0")
DOUBLE = Launch(ADD["triton"], ("x", "w"), ("a",))


def plan(*steps, outputs="y", **specs):
    names = ["x", "w", "a", *(name for step in steps for name in step.writes)]
    specs = {name: spec for name, spec in (dict.fromkeys(names, ON_CARD) | specs).items() if spec}
    return Plan(("x", "w"), (DOUBLE, *steps), tuple(outputs), specs, ("w",))


def attention(dropout):
    return plan(call("scaled_dot_product_attention.default", "a", "a", "a", None, dropout, to="y"))


def indexing(dtype):
    return plan(call("index.Tensor", "a", (None, Ref("w")), to="y"), w=replace(ON_CARD, dtype=dtype))


RELU = call("relu.default", "a", to="y")


@pytest.mark.parametrize(
    "good",
    [plan(RELU), plan(RELU, outputs="yy"), plan(call("t.default", "a", to="y")), attention(0.0), indexing(torch.int64)],
)
def test_pure_work_on_one_card_is_graphable(good):
    assert graphable(good)


@pytest.mark.parametrize(
    "bad",
    [
        pytest.param(plan(RELU, call("copy_.default", "x", "a", to="m")), id="mutation"),
        pytest.param(plan(call("t.default", "x", to="y")), id="view of an input"),
        pytest.param(plan(call("t.default", "a", to="y"), outputs="ay"), id="aliased outputs"),
        pytest.param(plan(call("rand_like.default", "a", to="y")), id="random"),
        pytest.param(attention(0.1), id="dropout"),
        pytest.param(indexing(torch.bool), id="mask"),
        pytest.param(plan(call("nonzero.default", "a", to="y"), y=None), id="data-dependent"),
        pytest.param(plan(RELU, w=replace(ON_CARD, device="cpu")), id="cpu tensor"),
        pytest.param(plan(RELU, x=replace(ON_CARD, strides=(0, 1))), id="broadcast argument"),
        pytest.param(replace(plan(RELU), symbols=(Symbol("n", 1, 2, 1),)), id="symbol"),
    ],
)
def test_what_a_replay_would_get_wrong_is_not(bad):
    assert not graphable(bad)


def test_a_graph_is_refused_for_a_plan_that_is_not_graphable():
    target = Target("cpp", "cpu")
    with pytest.raises(BuildError, match="CUDA graph"):
        Executable(target.plan("x", [target.add("x", "x", "y")], "y"), CPU, cuda_graph=True)


@pytest.mark.gpu
class TestReplay:
    @pytest.fixture
    def card(self):
        return Target("triton", "cuda")

    @pytest.fixture
    def chain(self, card):
        steps = [
            card.add("w", "w", "p"),
            card.add("x", "p", "a"),
            card.add("a", "a", "b"),
            call("t.default", "w", to="t"),
            call("mm.default", "b", "t", to="y"),
        ]
        return card.plan("xw", steps, "y", "w", t=Spec((8, 4), (1, 8), torch.float32, "cuda:0"), y=card.spec(4, 4))

    def expected(self, x, w):
        return ((x + 2 * w) * 2 @ w.T,)

    def test_results_are_fresh_and_weights_are_live_even_when_they_move(self, card, chain):
        run, w = Executable(chain, card.device, cuda_graph=True), card.randn()
        results, wanted = [], []
        for change in (lambda w: w, lambda w: w.add_(1), lambda w: w * 2, lambda w: w):
            x, w = card.randn(), change(w)
            results.append(run(x, w))
            wanted.append(self.expected(x, w))
        assert_close(results, wanted)

    def test_a_result_that_is_returned_twice_is_one_tensor(self, card, chain):
        run, x, w = (
            Executable(replace(chain, outputs=("y", "y")), card.device, cuda_graph=True),
            card.randn(),
            card.randn(),
        )
        one, other = run(x, w)
        run(card.randn(), w)
        assert one is other
        assert_close((one,), self.expected(x, w))

    def test_a_refresh_takes_effect(self, card, chain):
        x, w = card.randn(), card.randn()
        run = Executable(chain, card.device, [w], cuda_graph=True)
        with torch.inference_mode():
            assert_close(run(x), self.expected(x, w))
        assert_close(run(x), self.expected(x, w))
        w.add_(1)
        run.refresh()
        assert_close(run(x), self.expected(x, w))

    def test_threads_on_their_own_streams_take_turns(self, card, chain):
        def on_a_stream(x):
            with torch.cuda.stream(torch.cuda.Stream()):
                return run(x)

        inputs, w = [card.randn() for _ in range(64)], card.randn()
        run = Executable(chain, card.device, [w], cuda_graph=True)
        with ThreadPoolExecutor(4) as threads:
            results = list(threads.map(on_a_stream, inputs))
        torch.cuda.synchronize()
        assert_close(results, [self.expected(x, w) for x in inputs])

    def test_a_graph_keeps_its_arena_and_its_slot_outside_its_pool(self, card):
        steps = [card.add(old, old, new) for old, new in pairwise("xaby")]
        run, x = Executable(card.plan("x", steps, "y"), card.device, cuda_graph=True), card.randn()
        gc.collect()
        before = graphs.held_bytes() - graphs.pooled_bytes()
        assert_close(run(x), (x * 8,))
        assert graphs.held_bytes() - graphs.pooled_bytes() - before == 2 * 256 + x.nbytes

    def test_an_operator_that_waits_fails_the_recording_and_nothing_else(self, card):
        waiting = card.plan("x", [call("inverse.default", "x", to="y")], "y", x=card.spec(4, 4), y=card.spec(4, 4))
        with pytest.raises(BuildError, match="CUDA graph"):
            Executable(waiting, card.device, cuda_graph=True)(torch.eye(4, device="cuda"))
        assert card.randn().isfinite().all()


def with_a_large_result(target, monkeypatch):
    """Twenty doublings, of which the third and the last are returned."""
    monkeypatch.setattr(tails, "LARGE_BYTES", 128)
    names = ["x", *(f"t{number}" for number in range(20))]
    steps = [*(target.add(old, old, new) for old, new in pairwise(names)), target.add(names[-1], "w", "y")]
    return target.plan("xw", steps, ["t2", "y"], "w")


def test_a_large_result_is_written_outside_the_graph_and_an_early_one_is_copied(monkeypatch):
    target = Target("cpp", "cpu")
    plan, x, w = with_a_large_result(target, monkeypatch), target.randn(), target.randn()
    head, tail = tails.split(plan)
    handed = Executable(head, CPU)(x, w)
    results = Executable(tail, CPU)(x, w, *handed)
    assert_close(results, (x * 8, x * 2**20 + w))
    assert len(tail.steps) == 2 and not {each.data_ptr() for each in results} & {each.data_ptr() for each in handed}
    monkeypatch.setattr(tails, "LARGE_BYTES", 129)
    assert tails.split(plan) is None


def test_there_is_no_tail_that_would_count_from_the_start_of_the_heads_arena(monkeypatch):
    plan = with_a_large_result(Target("cpp", "cpu"), monkeypatch)
    steps = (*plan.steps, call("as_strided.default", "t19", (4, 8), (8, 1), 0, to="t20"))
    assert tails.split(replace(plan, steps=steps, specs={**plan.specs, "t20": plan.specs["y"]})) is None


@pytest.mark.gpu
@pytest.mark.parametrize("frozen", [True, False])
def test_results_of_a_tail_last(monkeypatch, frozen):
    card = Target("triton", "cuda")
    w, inputs = card.randn(), [card.randn() for _ in range(3)]
    run = Executable(with_a_large_result(card, monkeypatch), card.device, [w] if frozen else None, cuda_graph=True)
    assert run.source.count("def run") == 2
    assert_close([run(x, *[w] * (not frozen)) for x in inputs], [(x * 8, x * 2**20 + w) for x in inputs])


@pytest.mark.gpu
def test_threads_that_wait_for_their_results_are_not_disturbed_by_each_others_recordings():
    def serve(run):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [run(x)[0].cpu() for _ in range(20)][-1]

    card = Target("triton", "cuda")
    x, doubling = card.randn(), card.plan("x", [card.add("x", "x", "y")], "y")
    runs = [Executable(doubling, card.device, cuda_graph=True, proven=True) for _ in range(40)]
    wanted = (x * 2).cpu()
    with ThreadPoolExecutor(4) as threads:
        assert_close(list(threads.map(serve, runs)), [wanted] * 40)
