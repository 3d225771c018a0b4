"""Launches that update a value, take plain numbers, or have a grid of several dimensions."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from handmade import TARGETS, Target, call, cpp, triton
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.core.codec import decode, encode
from burnish.core.device import Device
from burnish.core.errors import BuildError, BurnishError
from burnish.core.plan import Call, Kernel, Launch, Plan, Ref, Spec, Symbol
from burnish.core.source import show
from burnish.judge.bands import Bands
from burnish.runtime import Executable, build, hoist, reuse
from burnish.runtime.program import Program

# Adds a row of `a` to the same row of `b`. The size is where the row starts.
BUMP = {
    "cpp": cpp("bump", "for (int i = 0; i < 8; ++i) b[sizes[0] + i] += a[sizes[0] + i]"),
    "triton": triton(
        "bump", "a, b, at", "i = at + tl.arange(0, 8)", "tl.store(b + i, tl.load(b + i) + tl.load(a + i))"
    ),
    "cuda": Kernel(
        "bump",
        "cuda",
        'extern "C" __global__ void bump(const float* a, float* b, int64_t at) {'
        " b[at + threadIdx.x] += a[at + threadIdx.x]; }",
        block=(8,),
    ),
}
PLACE = triton(
    "place",
    "out",
    "x, y, z = tl.program_id(0), tl.program_id(1), tl.program_id(2)",
    "tl.store(out + (x * tl.num_programs(1) + y) * tl.num_programs(2) + z, 100.0 * x + 10 * y + z)",
)
CPP = Target("cpp", "cpu")


@pytest.fixture(params=[*TARGETS, pytest.param(("cuda", "cuda"), id="cuda", marks=pytest.mark.gpu)])
def target(request):
    return Target(*request.param)


def bump(target, old, by, to, row=0):
    return Launch(BUMP[target.language], (by, old), (to,), sizes=(8 * row,), resumed=((to, old),))


def bumped(old, by, row=0):
    new = old.clone(memory_format=torch.contiguous_format)
    new[row] += by[row]
    return new


def zeros(target, to):
    return call("zeros.default", (4, 8), to=to, device=torch.device(target.where))


def copies(executable):
    return executable.source.count("fill_")


def test_an_input_is_copied_once_and_then_updated_in_place(target):
    steps = [bump(target, f"t{row}", "x", f"t{row + 1}", row) for row in range(4)]
    run = Executable(target.plan(("t0", "x"), steps, ("t4",)), target.device)
    old, x = target.randn(8, 4).t(), target.randn()
    before = old.clone()
    assert torch.equal(run(old, x)[0], before + x) and torch.equal(old, before)
    assert copies(run) == 1


def test_a_long_chain_of_cpp_launches_is_one_native_call_in_the_arena():
    steps = [CPP.add("x", "x", "t0"), *(bump(CPP, f"t{n}", "x", f"t{n + 1}", n % 4) for n in range(400))]
    steps += [CPP.add("x", "x", "other"), CPP.add("t400", "other", "y")]
    run = Executable(CPP.plan("x", steps, "y"), CPP.device)
    x = torch.arange(32.0).view(4, 8)
    assert torch.equal(run(x)[0], 104 * x)
    assert (run.source.count("drive("), run.source.count("empty_"), copies(run)) == (1, 1, 0)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_blank_is_made_at_each_call_and_never_copied(target, frozen):
    steps = [zeros(target, "z"), call("view.default", "z", (4, 8), to="v"), bump(target, "v", "x", "y")]
    run = Executable(target.plan("x", steps, "y"), target.device, [] if frozen else None)
    x = target.randn()
    first, second = run(x)[0], run(x)[0]
    assert torch.equal(first, bumped(torch.zeros_like(x), x)) and torch.equal(first, second)
    assert copies(run) == 0


def test_launches_on_weights_are_hoisted_and_their_result_is_kept_intact(target):
    steps = [zeros(target, "z"), replace(bump(target, "z", "w", "p", 1), grid=(1, 1)), bump(target, "p", "x", "y", 1)]
    plan = target.plan("xw", steps, "y", weights="w")
    assert [len(part.steps) for part in hoist(plan)] == [2, 1]
    x, w = target.randn(), target.randn()
    run = Executable(plan, target.device, [w])
    for _ in range(2):
        assert torch.equal(run(x)[0], bumped(bumped(torch.zeros_like(x), w, 1), x, 1))


def test_part_of_a_buffer_is_copied_so_that_the_result_is_fresh(target):
    steps = [call("cat.default", (Ref("x"), Ref("x")), to="c"), call("slice.Tensor", "c", 0, 4, to="s")]
    plan = target.plan("x", [*steps, bump(target, "s", "x", "y")], "y", c=target.spec(8, 8))
    x = target.randn()
    (y,) = Executable(plan, target.device)(x)
    assert torch.equal(y, bumped(x, x)) and y.storage_offset() == 0


def test_an_update_survives_strides_that_were_mispredicted(target):
    steps = [call("neg.default", "x", to="n"), bump(target, "n", "x", "t"), call("neg.default", "t", to="y")]
    x = target.randn(8, 4).t()
    assert torch.equal(Executable(target.plan("x", steps, "y"), target.device)(x)[0], -bumped(-x, x))


def test_scattering_into_a_temporary_does_not_clone_the_arena():
    steps = [CPP.add("x", "x", "a"), CPP.add("a", "x", "b"), CPP.add("a", "b", "c")]
    steps += [call("slice_scatter.default", "c", "x", to="y"), call("copy.default", "b", "x", to="z")]
    outputs = Executable(CPP.plan("x", steps, "yz"), CPP.device)(CPP.randn())
    assert [output.untyped_storage().nbytes() for output in outputs] == [128, 128]


@pytest.mark.parametrize("maker", ["empty.memory_format", "zeros.default"])
def test_in_a_check_a_resumed_write_lies_between_bands(target, maker):
    steps = [call(maker, (4, 8), to="z", device=torch.device(target.where)), bump(target, "z", "x", "t")]
    plan = target.plan("x", [*steps, bump(target, "t", "x", "y", row=1)], "y")
    bands = Bands()
    (y,) = Executable(plan, target.device, allocator=bands.allocate)(target.randn())
    assert bool(y.isnan().all()) == ("empty" in maker) and bands.trespass() is None
    assert not y.untyped_storage().resizable()  # as only the allocator's tensors are


@settings(max_examples=150, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from("bbbavnzs0"), st.integers(0, 3), st.integers(0, 3)), min_size=1), st.data())
def test_any_plan_computes_what_copying_would(recipe, data):
    x, w = torch.arange(32.0).view(4, 8), torch.ones(4, 8)
    values, steps = {"w": w.clone(), "x": x.clone()}, []
    for kind, one, other in recipe:
        a, b, to = list(values)[-1 - one % len(values)], list(values)[-1 - other % len(values)], f"t{len(values)}"
        if kind == "b" and a == b:
            continue
        step, values[to] = {
            "b": (bump(CPP, a, b, to, one), bumped(values[a], values[b], one)),
            "a": (CPP.add(a, b, to), values[a] + values[b]),
            "v": (call("view.default", a, (4, 8), to=to), values[a]),
            "n": (call("neg.default", a, to=to), -values[a]),
            "z": (zeros(CPP, to), torch.zeros(4, 8)),
            "s": (call("sub.Tensor", a, b, to=to, alpha=2), values[a] - 2 * values[b]),
            "0": (Launch(BUMP["cpp"], (a,), (to,), (0,), zeroed=(to,)), bumped(torch.zeros(4, 8), values[a])),
        }[kind]
        steps.append(step)
    outputs = (list(values)[-1], data.draw(st.sampled_from(list(values))))
    frozen, allocator = data.draw(st.booleans()), data.draw(st.sampled_from([None, Bands().allocate]))
    plan = CPP.plan("xw", steps, outputs, "w")
    run = Executable(plan, CPP.device, [w] if frozen else None, allocator=allocator)
    recorded = Program(plan, CPP.device, recorded=True)
    in_a_block = recorded.bind()(x, w, block=torch.full((recorded.arena.size,), 255, dtype=torch.uint8))
    for results in [in_a_block, *(run(x) if frozen else run(x, w) for _ in range(2))]:
        assert all(torch.equal(result, values[name]) for result, name in zip(results, outputs, strict=True))
    assert torch.equal(x, values["x"]) and torch.equal(w, values["w"])


@pytest.mark.gpu
@pytest.mark.parametrize("language", ["triton", "cuda"])
def test_a_graph_replays_updates(language):
    target = Target(language, "cuda")
    steps = [zeros(target, "z"), bump(target, "z", "x", "t"), bump(target, "x", "t", "y")]
    run = Executable(target.plan("x", steps, "y"), target.device, [], cuda_graph=True)
    for x in (target.randn(), target.randn()):
        assert torch.equal(run(x)[0], bumped(x, x))


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("first", [2, "n"])
def test_a_grid_has_up_to_three_dimensions(where, first):
    target = Target("triton", where)
    specs = {name: Spec((first, 3, 4), (12, 4, 1), torch.float32, target.spec(1).device) for name in "xy"}
    plan = target.plan("x", [Launch(PLACE, (), ("y",), grid=(first, 3, 4))], "y", **specs)
    plan = replace(plan, symbols=(Symbol("n", 1, 9, 2),) if first == "n" else ())
    x, y, z = torch.meshgrid(*map(torch.arange, (2.0, 3.0, 4.0)), indexing="ij")
    assert torch.equal(Executable(plan, target.device)(target.randn(2, 3, 4))[0].cpu(), 100 * x + 10 * y + z)


@pytest.mark.parametrize("grid", [(1, 65536), (1, 1, 65536), 2**31, (-1,)])
@pytest.mark.parametrize("use", [build, Executable])
def test_a_grid_that_cuda_refuses_is_a_build_error(grid, use):
    target = Target("triton", "cpu")
    with pytest.raises(BuildError, match="CUDA allows"):
        use(target.plan("x", [Launch(PLACE, (), ("y",), grid=grid)], "y"), target.device)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"resumed": (("x", "t"),)}, "does not write"),
        ({"zeroed": ("y",)}, "twice"),
        ({"reads": ("x",)}, "not a read"),
        ({"reads": ("x", "small"), "resumed": (("y", "small"),)}, "with the spec"),
        ({"sizes": (2**63,)}, "64 bits"),
        ({"sizes": ("__import__('os')",)}, "not a size"),
        ({"grid": (1, 1, 1, 1)}, "dimensions"),
        ({"kernel": BUMP["cuda"]}, "cannot reach tensors on cpu"),
    ],
)
def test_a_malformed_launch_is_refused(change, words):
    plan = CPP.plan(("x", "t", "small"), [replace(bump(CPP, "t", "x", "y"), **change)], "y", small=CPP.spec(2))
    with pytest.raises(BurnishError, match=words):
        Executable(plan, CPP.device)


def test_such_a_plan_is_shown_and_stored():
    launch = replace(bump(CPP, "t", "x", "y", 1), kernel=replace(BUMP["cuda"], shared_bytes=64), grid=(2, 3))
    plan = CPP.plan("xt", [launch], "y")
    assert "y = bump[(2, 3), (8,), 64](x, 8, resuming=(t,))" in show(plan)
    assert decode(json.loads(json.dumps(encode(plan))), Plan) == plan


def added_up(device):
    """Four times a product, and on the way twice."""
    sums, operands = ["once", "twice", "thrice", "all"], (Ref("a"), Ref("b"), torch.float32)
    steps = [Call("aten.addmm.dtype", (Ref(old), *operands), {}, (new,)) for old, new in pairwise(sums)]
    specs = dict.fromkeys("ab", Spec((64, 64), (64, 1), torch.bfloat16, device))
    specs |= dict.fromkeys(sums, Spec((64, 64), (64, 1), torch.float32, device))
    first = Call("aten.mm.dtype", operands, {}, ("once",))
    return Plan(inputs=("a", "b"), steps=(first, *steps), outputs=("twice", "all"), specs=specs)


def test_only_a_sum_that_nothing_else_reads_is_a_running_total():
    assert reuse.running_totals(added_up("cpu")) == {"once", "thrice"}


@pytest.mark.gpu
def test_products_are_added_to_a_running_total_in_place():
    a, b = torch.randint(-4, 5, (2, 64, 64), dtype=torch.bfloat16, device="cuda")
    executable, product = Executable(added_up("cuda:0"), Device.of("cuda")), a.float() @ b.float()
    torch.testing.assert_close(executable(a, b), (2 * product, 4 * product))
    assert executable.source.count("out=") == 2
