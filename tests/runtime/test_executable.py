import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from handmade import CPU, TARGETS, Target, call, cpp, spec, triton
from torch.testing import assert_close

from burnish.core.errors import BurnishError
from burnish.core.plan import Call, Launch, Plan, Ref, Spec, Symbol
from burnish.runtime import Executable

CPP = Target("cpp", "cpu")


@pytest.fixture(params=TARGETS)
def target(request):
    return Target(*request.param)


def mixed(target):
    """y = 2 * relu(2 * w + 2 * x)"""
    steps = [
        target.add("w", "w", "a"),
        target.add("x", "a", "b"),
        target.add("b", "x", "c"),
        call("relu.default", "c", to="d"),
        target.add("d", "d", "y"),
    ]
    return target.plan("xw", steps, "y", "w")


def expected(x, w):
    return (2 * (2 * w + 2 * x).relu(),)


def test_kernels_and_calls_mix_and_a_result_outlives_the_next_call(target):
    run, x, other, w = Executable(mixed(target), target.device), target.randn(), target.randn(), target.randn()
    first, second = run(x, w), run(other, w)
    assert_close((first, second), (expected(x, w), expected(other, w)))


def test_frozen_weights_change_only_at_a_refresh(target):
    x, w, new = target.randn(), torch.nn.Parameter(target.randn()), target.randn()
    run, before = Executable(mixed(target), target.device, [w]), expected(x, w.detach())
    w.data += 1
    assert_close(run(x), before)
    run.refresh()
    assert_close(run(x), expected(x, w.detach()))
    run.refresh([new])
    run.refresh()
    assert_close(run(x), expected(x, new))


def test_a_frozen_weight_that_is_given_other_data_leaves_no_dangling_address(target):
    x, w = target.randn(), torch.nn.Parameter(target.randn())
    run, before = Executable(target.plan("xw", [target.add("x", "w", "y")], "y", "w"), target.device, [w]), x + w.data
    memory = weakref.ref(w.untyped_storage())
    w.data = target.randn()
    assert memory() is not None
    assert_close(run(x), (before,))
    run.refresh()
    assert memory() is None


def test_weights_of_another_shape_are_refused_and_the_old_ones_stay():
    x, w = CPP.randn(), CPP.randn()
    run = Executable(mixed(CPP), CPU, [w])
    with pytest.raises(BurnishError, match="weights have changed"):
        run.refresh([torch.ones(3)])
    run.refresh()
    assert_close(run(x), expected(x, w))


def test_threads_may_call_at_once(target):
    run, w = Executable(mixed(target), target.device), target.randn()
    inputs = [target.randn() for _ in range(400 if target.language == "cpp" else 8)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda x: run(x, w), inputs))
    assert_close(results, [expected(x, w) for x in inputs])


@pytest.mark.gpu
def test_kernels_run_on_the_callers_stream():
    target = Target("triton", "cuda")
    run, x, w = Executable(mixed(target), target.device), target.randn(), target.randn()
    late = torch.zeros_like(x)
    run(x, w)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        result = run(late.copy_(x), w)
    torch.cuda.synchronize()
    assert_close(result, expected(x, w))


@pytest.mark.parametrize(
    "lay",
    [lambda flat: flat[:32].view(8, 4).T, lambda flat: flat[1:33].view(4, 8), lambda flat: flat[:8].expand(4, 8)],
    ids=["transposed", "misaligned", "broadcast"],
)
def test_tensors_that_lie_otherwise_are_conformed(target, lay):
    steps = [call("alias.default", "x", to="v"), target.add("x", "v", "a"), target.add("a", "w", "y")]
    x, w = lay(target.randn(40)), lay(target.randn(40))
    assert_close(Executable(target.plan("xw", steps, "y", "w"), target.device, [w])(x), (2 * x + w,))


def test_a_kernel_never_sees_a_misaligned_address():
    probe = cpp("probe", "b[0] = (intptr_t)a % 16 + a[0]")
    plan = CPP.plan("x", [Launch(probe, ("x",), ("y",))], "y", x=spec(1), y=spec(1))
    assert Executable(plan, CPU)(torch.tensor([0.0, 0.5])[1:])[0] == 0.5


def test_a_result_of_another_type_than_foretold_is_widened_or_refused():
    def doubled(x, dtype):
        steps = [call("_to_copy.default", "x", to="h", dtype=dtype), CPP.add("h", "h", "y")]
        return Executable(CPP.plan("x", steps, "y"), CPU)(x)[0]

    x = CPP.randn()
    assert torch.equal(doubled(x, torch.half), 2 * x.half().float())
    with pytest.raises(BurnishError, match=r"was given torch\.float64"):
        doubled(x, torch.double)


def test_a_kernel_after_a_mutation_sees_it(target):
    steps = [target.add("x", "x", "a"), call("copy_.default", "x", "a", to="b"), target.add("x", "a", "y")]
    x = target.randn(8, 4).T
    before = x.clone()
    assert_close((Executable(target.plan("x", steps, "y"), target.device)(x)[0], x), (4 * before, 2 * before))


def test_one_executable_serves_every_size_and_zeroes_its_accumulator(target):
    kernel = {
        "cpp": cpp("total", "if (!sizes[0]) return 1; for (int64_t i = 0; i < 8 * sizes[0]; ++i) b[0] += a[i]"),
        "triton": triton(
            "total",
            "a, b, n",
            "tl.static_assert(n.dtype == tl.int64)",
            "i = tl.program_id(0) * 16 + tl.arange(0, 16)",
            "tl.atomic_add(b, tl.load(a + i, i < 8 * n, 0.0).sum(0))",
        ),
    }[target.language]
    steps = [
        Launch(kernel, ("x",), ("t",), ("n",), "(n + 1) // 2", zeroed=("t",)),
        call("expand.default", "t", (Ref("n"),), to="e"),
        call("neg.default", "e", to="y"),
    ]
    plan = target.plan("x", steps, "y", x=replace(target.spec(4, 8), shape=("n", 8)), t=target.spec(1))
    run = Executable(replace(plan, symbols=(Symbol("n", 0, 9, 4),)), target.device)
    for rows in (3, 0, 8, 3):
        x = target.randn(rows, 8)
        assert_close(run(x), (-x.sum().expand(rows),))


def test_consecutive_cpp_launches_are_one_native_call():
    assert Executable(mixed(CPP), CPU).source.count("drive(") == 2


def test_cpp_kernels_get_the_threads_of_the_moment():
    run = Executable(CPP.plan("", [Launch(cpp("count", "a[0] = threads"), (), ("y",))], "y", y=spec(1)), CPU)
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(before + 1)
        assert run()[0] == before + 1
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    "kernel",
    [cpp("lookup", "return a[0] < 0"), triton("lookup", "a, b", "tl.device_assert(tl.load(a) >= 0, 'lookup')")],
    ids=["cpp", "interpreter"],
)
def test_an_index_out_of_range_raises(kernel):
    run = Executable(CPP.plan("x", [CPP.add("x", "x", "a"), Launch(kernel, ("a",), ("y",))], "y"), CPU)
    run(torch.ones(4, 8))
    with pytest.raises(IndexError, match="lookup"):
        run(-torch.ones(4, 8))


def test_triton_kernels_may_use_libdevice_and_the_standard_library(device):
    target = Target("triton", device)
    kernel = triton(
        "squash",
        "a, b",
        "i = tl.arange(0, 32)",
        "x = libdevice.tanh(tl.load(a + i)) + tl.zeros((32,), tl.float32)",
        "tl.store(b + i, tl.where(libdevice.isnan(x), 0.0, tl.sigmoid(x) - tl.max(x, 0)))",
    )
    x = target.randn()
    (result,) = Executable(target.plan("x", [Launch(kernel, ("x",), ("y",))], "y"), target.device)(x)
    assert_close(result, x.tanh().sigmoid() - x.tanh().max())


def test_values_are_freed_at_their_last_use():
    seen = []

    @torch.library.custom_op("burnish_tests::count_living", mutates_args=())
    def count_living(x: torch.Tensor) -> torch.Tensor:
        seen.append(weakref.ref(x))
        return torch.tensor(sum(tensor() is not None for tensor in seen))

    steps = [
        Call("burnish_tests.count_living.default", (Ref(old),), {}, (new,)) for old, new in ("xa", "ab", "bc", "cy")
    ]
    (living,) = Executable(Plan(("x",), tuple(steps), ("y",), {}), CPU)(torch.ones(1))
    assert living == 2  # the caller's argument, and the last step's


def test_every_form_of_result_is_unpacked():
    steps = (
        call("split.Tensor", "x", 4, to=("whole",)),
        call("max.dim", "whole", 1, to=("top", "where")),
        call("_assert_async.default", "flag"),
        call("_local_scalar_dense.default", "flag", to="number"),
        call("histogramdd.default", "x", (2, 2), to=("counts", "left", "right")),
        call("clamp.default", "top", float("-inf"), "number", to="y"),
    )
    x = torch.rand(4, 2) * 2
    results = Executable(Plan(("x", "flag"), steps, ("y", "where", "right", "x"), {}), CPU)(x, torch.tensor(1.0))
    assert_close(results, (x.amax(1).clamp(max=1), x.argmax(1), torch.histogramdd(x, (2, 2))[1][1], x))


def test_a_plans_names_never_reach_the_source():
    names = {"x": "torch", "w": "import os\n", "c": "arena", "y": "v0"}
    x, w = CPP.randn(), CPP.randn()
    assert_close(Executable(mixed(CPP).renamed(names), CPU)(x, w), expected(x, w))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": (call("nonsense.default", "x", to="y"),)}, "no operator"),
        ({"steps": (Call("load_library", ("lib.so",), {}, ("y",)),)}, "no operator"),
        ({"steps": (CPP.add("x", "a", "y"),)}, "read before it is written"),
        ({"steps": (CPP.add("x", "x", "x"),)}, "two values"),
        ({"steps": (CPP.add("x", "x", "z"),)}, "no spec"),
        ({"steps": (replace(CPP.add("x", "x", "y"), grid="exit()"),)}, "not a size"),
        ({"outputs": ("z",)}, "does not exist"),
        ({"symbols": (Symbol("n", 1, 2, 1),)}, "no input has a dimension"),
        ({"specs": dict.fromkeys("xwabcdy", Spec((4, 8), (8, 1), torch.float32, "cuda:0"))}, "cannot reach"),
    ],
)
def test_a_malformed_plan_is_refused(change, message):
    with pytest.raises(BurnishError, match=message):
        Executable(replace(mixed(CPP), **change), CPU)
