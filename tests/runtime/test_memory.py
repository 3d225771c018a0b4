from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from handmade import CPU, Target, call
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from burnish.core.plan import Spec, Symbol
from burnish.core.sizes import spec_at
from burnish.runtime import Executable
from burnish.runtime.arena import Arena
from burnish.runtime.memory import conform, span

CPP = Target("cpp", "cpu")


def test_a_chain_of_any_length_needs_two_buffers():
    arena = Arena(CPP.plan("x", [CPP.add(old, old, new) for old, new in pairwise("xabcdefy")], "y"))
    assert set(arena.offsets) == set("abcdef")
    assert len(set(arena.offsets.values())) == 2


@pytest.mark.parametrize(
    "step",
    [
        call("t.default", "a", to="y"),
        call("_unsafe_view.default", "a", (4, 8), to="y"),
        call("dropout.default", "a", 0.5, False, to="y"),
        call("type_as.default", "a", "x", to="y"),
        call("relu_.default", "a", to="y"),
    ],
    ids=lambda step: step.op,
)
def test_what_may_escape_is_not_planned(step):
    assert not Arena(CPP.plan("x", [CPP.add("x", "x", "a"), step], "y")).offsets


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.data())
def test_random_plans_of_kernels_views_and_calls_agree_with_eager(data):
    def evaluate(x):
        values = {"x": x}
        for kind, left, right, name in recipe:
            values[name] = values[left] if kind == "view" else values[left] + values[right]
        return tuple(values[name] for name in outputs)

    names, recipe, steps = ["x"], [], []
    for number in range(data.draw(st.integers(1, 14))):
        kind = data.draw(st.sampled_from(["kernel", "kernel", "view", "call"]))
        left, right, name = data.draw(st.sampled_from(names[-3:])), data.draw(st.sampled_from(names)), f"t{number}"
        view, add = call("view.default", left, (4, 8), to=name), call("add.Tensor", left, right, to=name)
        steps.append({"kernel": CPP.add(left, right, name), "view": view, "call": add}[kind])
        recipe.append((kind, left, right, name))
        names.append(name)
    outputs = [names[-1], data.draw(st.sampled_from(names))]
    run, inputs = Executable(CPP.plan("x", steps, outputs), CPU), [CPP.randn(), CPP.randn()]
    assert_close([run(x) for x in inputs], [evaluate(x) for x in inputs])


def test_conforming_copies_only_when_it_must():
    row = torch.randn(1, 8)
    assert conform(row, (1, 8), (99, 1), torch.float32) is row
    broadcast = torch.randn(9)[1:].expand(4, 8)
    copy = conform(broadcast, (4, 8), (0, 1), torch.float32)
    assert copy.data_ptr() % 16 == 0
    assert_close(copy, broadcast, check_stride=True)


def test_at_any_sizes_buffers_that_are_alive_together_lie_apart_and_equal_layers_share_levels():
    def arena(layers):
        steps, specs = [], {}
        for layer in range(layers):
            steps += [CPP.add(f"a{layer}", "x", f"b{layer}"), CPP.add(f"a{layer}", f"b{layer}", f"c{layer}")]
            steps.append(CPP.add(f"a{layer}", f"c{layer}", f"a{layer + 1}"))
            sizes = {f"b{layer}": "n*n", f"c{layer}": "m", f"a{layer + 1}": "8*n"}
            specs |= {name: Spec((size,), (1,), torch.float32, "cpu") for name, size in sizes.items()}
        plan = CPP.plan(["x", "a0"], steps, [f"a{layers}"], **specs)
        return plan, Arena(replace(plan, symbols=(Symbol("n", 1, 999, 20), Symbol("m", 1, 9999, 100))))

    plan, found = arena(4)
    assert found.stack.height == arena(40)[1].stack.height
    for n, m in (1, 1), (999, 1), (1, 9999), (20, 100):
        size, starts, _ = found.at((n, m))
        for step in plan.steps:
            names = {*step.reads, *step.writes} & found.offsets.keys()
            places = sorted(
                (starts[found.stack.levels[name]], span(spec_at(plan.specs[name], {"n": n, "m": m}))) for name in names
            )
            assert all(start + taken <= after for (start, taken), (after, _) in pairwise([*places, (size, 0)]))
