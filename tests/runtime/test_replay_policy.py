"""When a replay records, and what other threads see of that. On the mock card, a graph does its work again."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from handmade import CPU, Target, call, spec
from torch.testing import assert_close

from burnish.core.errors import BuildError
from burnish.core.plan import Plan, Spec, Symbol
from burnish.runtime import Executable, executable, graphs, internals


class Card:
    def __init__(self):
        self.counts, self.sync_modes, self.capturing = Counter(), [], None
        self.stream = Mock(cuda_stream=0)

    def graph(self):
        graph = SimpleNamespace(pool=lambda: (0, 1))

        def begin(pool, capture_error_mode):
            assert self.capturing is None, "two recordings at once"
            self.counts["recordings"] += 1
            self.capturing = graph

        graph.capture_begin, graph.capture_end = begin, lambda: setattr(self, "capturing", None)
        return graph

    def double(self, x, sizes=None):
        result = x * 2
        if self.capturing:
            self.capturing.replay = lambda: torch.mul(x, 2, out=result)
        return (result,)


@pytest.fixture
def card(monkeypatch):
    card = Card()
    for name, mock in {
        "CUDAGraph": card.graph,
        "current_stream": lambda index=0: card.stream,
        "stream": nullcontext,
        "is_current_stream_capturing": bool,
        "empty_cache": tuple,
        "memory_snapshot": list,
        "get_sync_debug_mode": int,
        "set_sync_debug_mode": card.sync_modes.append,
    }.items():
        monkeypatch.setattr(torch.cuda, name, mock)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: card.counts.update(["announcements"]))
    monkeypatch.setattr(graphs, "_side_stream", Mock())
    monkeypatch.setattr(internals, "stream_getter", lambda: lambda index: card.stream.cuda_stream)
    monkeypatch.setattr(internals, "drop_cublas_workspaces", tuple)
    return card


def serve(replay, *sizes):
    inputs = [torch.randn(size) for size in sizes]
    results = [replay(x, {"n": len(x)})[0] for x in inputs]
    assert all(torch.equal(result, x * 2) for result, x in zip(results, inputs, strict=True))


def test_sizes_that_come_again_are_recorded_within_a_bound_until_the_traffic_moves_on(card, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 2)
    monkeypatch.setattr(graphs, "_CALLS_BEFORE_STARTING_AFRESH", 9)
    replay = graphs.Replays(card.double, [False], 0)
    for sizes, recordings in [((1, 2, 3), 0), ((1, 2, 3) * 3, 2), ((3,) * 4, 3)]:
        serve(replay, *sizes)
        assert card.counts["recordings"] == recordings


@pytest.mark.parametrize(("proven", "modes"), [(True, []), (False, ["error", 0])])
def test_waits_are_forbidden_only_in_the_trial_of_a_plan(card, proven, modes):
    serve(graphs.Replays(card.double, [False], 0, proven=proven), 1, 1, 2, 2)
    assert card.sync_modes == modes


def test_a_failure_to_record_ends_a_trial_and_leaves_a_proven_plan_to_run_step_by_step(card):
    def unrecordable(x, sizes):
        if card.capturing:
            raise RuntimeError("not while capturing")
        return card.double(x)

    serve(graphs.Replays(unrecordable, [False], 0, proven=True), 1, 1, 1, 1)
    assert card.counts["recordings"] == 1
    with pytest.raises(BuildError, match="not while capturing"):
        serve(graphs.Replays(unrecordable, [False], 0), 1, 1)


def test_no_other_thread_records_meanwhile(card):
    def run(x):
        with ThreadPoolExecutor(1) as other:
            assert not other.submit(graphs.RECORDING.acquire, blocking=False).result()
        return card.double(x)

    assert graphs.Replay(run, [False], 0)(torch.ones(1))[0] == 2


def test_the_allocator_hears_of_a_stream_once_for_each_recording(card):
    replay, streams = graphs.Replays(card.double, [False], 0), [Mock(cuda_stream=handle) for handle in (1, 2)]
    for size, announcements in (1, 4), (2, 12):  # a slot and a result, of all graphs so far, for two streams
        serve(replay, size, size)
        for card.stream in streams * 3:
            serve(replay, size)
        assert card.counts["announcements"] == announcements
    assert [stream.wait_stream.call_count for stream in streams] == [6, 6]


@pytest.fixture
def replayed(card, monkeypatch):
    """Whole plans on the CPU. Only what lies in an arena has the same address at each replay."""
    monkeypatch.setattr(executable, "graphable", bool)
    monkeypatch.setattr(graphs, "_capture", lambda run, *_: (SimpleNamespace(replay=run, pool=lambda: (0, 1)), run()))
    return lambda plan, *weights, **way: Executable(plan, CPU, weights or None, cuda_graph=True, **way)


def test_products_and_results_lie_in_one_block_that_is_counted_with_the_slots(replayed):
    target = Target("cpp", "cpu")
    steps = [call("mm.default", "x", "w", to="a"), target.add("a", "x", "b"), call("t.default", "w", to="t")]
    steps += [call("addmm.default", "x", "b", "t", to="c"), target.add("c", "x", "y")]
    plan = target.plan("xw", steps, "y", "w", w=spec(8, 8), t=Spec((8, 8), (1, 8), torch.float32, "cpu"))
    w, inputs, before = target.randn(8, 8), [target.randn() for _ in range(3)], graphs.held_bytes()
    run = replayed(plan, w)
    assert_close([run(x) for x in inputs], [((x @ w + x) @ w.T + 2 * x,) for x in inputs])
    assert graphs.held_bytes() - before == 2 * 256 + inputs[0].nbytes
    del run
    assert graphs.held_bytes() == before


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_recordings_share_a_block_until_it_is_outgrown(replayed, mode):
    steps = (call("mm.default", "x", "w", to="a"), call("mm.default", "a", "w", to="y"))
    specs = dict.fromkeys("xay", replace(spec(1, 64), shape=("n", 64))) | {"w": spec(64, 64)}
    plan, w = Plan(("x", "w"), steps, ("y",), specs, ("w",), (Symbol("n", 1, 99, 4),)), torch.randn(64, 64)
    run, before = replayed(plan, w, takes_sizes=True), graphs.held_bytes()
    for sizes, block_rows, slot_rows in [((4, 3), 8, 7), ((5, 8, 4), 8 + 16, 20), ((40, 3), 8 + 16 + 80, 60)]:
        inputs = [torch.randn(size, 64, requires_grad=True) for size in sizes * 3]
        with mode():
            results = [run(x, {"n": len(x)})[0] for x in inputs]
        assert_close(results, [x @ w @ w for x in inputs])
        assert all(result.untyped_storage().nbytes() == result.nbytes for result in results)
        assert graphs.held_bytes() - before == 256 * (block_rows + slot_rows)
