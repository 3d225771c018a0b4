"""The knobs, recipes and precisions of matmuls on a GPU."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from compiling import TARGETS, assert_like_eager, check, compiled, left_to_pytorch, placed, problems, run, traced

from burnish import runtime
from burnish.compiler.compile import Settings, compile_problem
from burnish.compiler.recipes import recipes_for
from burnish.compiler.schedule import model_of
from burnish.core.device import H100
from burnish.core.plan import Launch, Symbol
from burnish.core.precision import Precision

GPU_TARGETS = TARGETS[1:]
TF32, BF16 = Precision(tf32_matmul=True), Precision(bf16=True)


def chosen(recipe, precision=None, **knobs):
    def choose(problem):
        problem = replace(problem, precision=precision or problem.precision)
        kernels = [kernel for kernel in compile_problem(problem, Settings(recipe)).kernels if kernel.nest.matmuls]
        schedules = {kernel.name: replace(kernel.program.schedule, **knobs) for kernel in kernels}
        return compile_problem(problem, Settings(recipe, schedules=schedules))

    return choose


def source(plan):
    (kernel,) = (step.kernel for step in plan.steps if isinstance(step, Launch) and "matmul" in step.kernel.name)
    return kernel.source


def large(*shapes):
    return [torch.empty(shape, device="meta") for shape in shapes]


LAYOUTS = {
    "plain": (torch.mm, [(37, 150), (150, 45)]),
    "both_transposed": (lambda a, b: a.T @ b.T, [(150, 37), (45, 150)]),
    "computed_and_transposed": (lambda a, b: a.sigmoid().T @ b.tanh(), [(150, 37), (150, 45)]),
    "batched": (torch.bmm, [(2, 37, 70), (2, 70, 20)]),
    "pooled": (lambda a, b: F.max_pool1d(F.linear(a, b), 2).sum(1), [(20, 130), (72, 130)]),
    "shallow": (torch.mm, [(70, 9), (9, 45)]),
}


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_resident_programs_fetch_boxes_in_every_layout(layout, target):
    function, shapes = LAYOUTS[layout]
    choose = chosen("halves", rows=32, columns=32, tma=True, overlap=True, resident=3)
    plan = check(function, [torch.randn(shape) for shape in shapes], target, choose=choose)
    assert source(plan).count("make_tensor_descriptor") == 4


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize(
    ("view", "boxes"),
    [
        (lambda a: a[:, 8:48], 2),
        (lambda a: a[:, 3:43], 1),
        (lambda a: a[:, ::2], 1),
        (lambda a: a[:, :40].flip(0), 1),
        (lambda a: a.flatten()[: 20 * 41].view(20, 41)[:, :40], 1),
        (lambda a: F.pad(a[:, :32], (0, 8)), 1),
    ],
)
def test_only_an_aligned_box_goes_to_the_copy_engine(view, boxes, target):
    tensors = [torch.randn(20, 80).half(), torch.randn(40, 24).half()]
    plan = check(lambda a, b: view(a) @ b, tensors, target, choose=chosen("direct", tma=True))
    assert source(plan).count("make_tensor_descriptor") == boxes


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_each_share_of_the_depth_has_its_own_check(target):
    scales = torch.cat([torch.ones(128), torch.logspace(-12, 12, 172)])
    a, b = placed([torch.randn(20, 300) * scales, torch.randn(300, 24) / scales[:, None]], target)
    a[3, 200] = math.inf
    (result,) = run(compiled(torch.mm, [a, b], target, choose=chosen("halves:3")), [a, b], target)
    a, b = a.double(), b.double()
    assert (((result - a @ b).abs() <= 2**-20 * (a.abs() @ b.abs())) | (result == a @ b)).all()


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize(("recipe", "precision"), [("direct", TF32), ("direct", BF16), ("bfloat16", BF16)])
def test_operands_are_rounded_as_permitted_and_sums_are_not(recipe, precision, target):
    def rounded(x):
        return (x.bfloat16() if precision.bf16 else x.half()).double()

    a, b = placed([torch.randn(20, 100), torch.randn(100, 27)], target)
    (result,) = run(compiled(torch.mm, [a, b], target, choose=chosen(recipe, precision)), [a, b], target)
    torch.testing.assert_close(result, (rounded(a) @ rounded(b)).float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("shapes", "precision", "first"),
    [
        ([(256, 1 << 19), (1 << 19, 256)], Precision(), "parts:32"),
        ([(512, 1 << 19), (1 << 19, 512)], Precision(), "halves:8"),
        ([(4096, 4096), (4096, 4096)], Precision(), "halves"),
        ([(4096, 4096), (4096, 4096)], BF16, "bfloat16"),
    ],
)
def test_the_first_recipe_suits_the_shape_and_the_precision(shapes, precision, first):
    _, (problem,) = problems(traced(torch.mm, large(*shapes), "interpreter"), "interpreter")
    assert recipes_for(replace(problem, precision=precision))[0] == first


TRIANGLES = {
    "upper": (lambda y: y.triu(), True),
    "causal": (lambda y: y.masked_fill(torch.arange(70) > torch.arange(70)[:, None] + 3, -50.0).logsumexp(1), True),
    "also_whole": (lambda y: y.tril() + y, False),
    "after_a_reduction": (lambda y: (y - y.amax(1, keepdim=True)).triu(), False),
}


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize("triangle", TRIANGLES)
def test_tiles_are_skipped_only_where_no_result_needs_them(triangle, target):
    epilogue, is_skipped = TRIANGLES[triangle]
    tensors = placed([torch.randn(70, 130), torch.randn(130, 70)], target)
    with torch.device(tensors[0].device):
        plan = check(lambda a, b: epilogue(a @ b), tensors, target, choose=chosen("halves", rows=32, columns=32))
    assert source(plan).count("    if ") == 1 + is_skipped


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize("recipe", ["halves", "halves:2"])
def test_boxes_serve_a_range_of_sizes(recipe, target):
    rows, depth, columns = (Symbol(name, 2, 300, 100) for name in ("rows", "depth", "columns"))
    symbols = [(0, 0, rows), (0, 1, depth), (1, 0, depth), (1, 1, columns)]
    choose = chosen(recipe, rows=32, columns=32, tma=True, resident=2, swap=True)
    plan = compiled(torch.mm, placed([torch.randn(100, 100)] * 2, target), target, choose=choose, symbols=symbols)
    assert source(plan).count("make_tensor_descriptor") == 4
    for m, k, n in [(2, 3, 2), (37, 131, 45)]:
        tensors = placed([torch.randn(m, k), torch.randn(k, n)], target)
        assert_like_eager(run(plan, tensors, target), torch.mm, tensors)


def test_an_older_card_is_never_asked_for_a_copy_engine():
    _, (problem,) = problems(traced(torch.mm, large((4096, 4096), (4096, 4096)), "interpreter"), "interpreter")
    for device, has_engine in [(H100, True), (replace(H100, arch="sm_80"), False)]:
        kernel = compile_problem(replace(problem, device=device), Settings("halves")).kernels[-1]
        schedules = [kernel.program.schedule, *model_of(device).neighbours(kernel.nest, kernel.program.schedule)]
        assert any(schedule.tma for schedule in schedules) == has_engine


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "is_paired", "is_resident"),
    [
        (8192, 768, 3072, True, False),
        (4096, 768, 50257, True, True),
        (8192, 4096, 3072, False, False),
        (128, 768, 3072, False, False),
    ],
)
def test_two_programs_share_a_multiprocessor_where_the_depth_is_short(rows, depth, columns, is_paired, is_resident):
    tensors = [x.bfloat16() for x in large((rows, depth), (columns, depth))]
    _, (problem,) = problems(traced(F.linear, tensors, "interpreter"), "interpreter")
    (kernel,) = compile_problem(problem, Settings("direct")).kernels
    schedule = kernel.program.schedule
    assert ((schedule.rows, schedule.columns, schedule.stages) == (128, 128, 3)) == is_paired
    assert schedule.resident == 2 * H100.cores * is_resident


def test_few_tiles_share_a_long_depth():
    tensors = [x.half() for x in large((256, 1 << 19), (1 << 19, 256))]
    matmul, _ = compiled(torch.mm, tensors, "interpreter").steps
    assert H100.cores // 2 < matmul.grid <= H100.cores


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize(("recipe", "scale"), [("parts", 1.0), ("parts", 1e-37), ("parts:2", 1e30)])
def test_parts_are_as_exact_as_float32_at_any_scale(recipe, scale, target):
    a, b = placed([torch.randn(70, 150) * scale, torch.randn(150, 45) / scale / 100], target)
    a[3, 140], a[50, 7] = math.inf, torch.finfo(a.dtype).max * (scale > 1)
    choose = chosen(recipe, rows=16, columns=64)
    (result,) = run(compiled(torch.mm, [a, b], target, choose=choose), [a, b], target)
    a, b = a.double(), b.double()
    assert (((result - a @ b).abs() <= 2**-20 * (a.abs() @ b.abs())) & result.isfinite() | (result == a @ b)).all()


def test_a_flattened_loop_fits_only_with_room_for_its_epilogue():
    _, (problem,) = problems(traced(torch.mm, [x.half() for x in large((8192,) * 2) * 2], "interpreter"), "interpreter")
    (kernel,) = compile_problem(problem, Settings()).kernels
    schedule = replace(kernel.program.schedule, rows=128, columns=256, stages=3)
    assert model_of(H100).fits(kernel.nest, schedule)
    assert not model_of(H100).fits(kernel.nest, replace(schedule, resident=132))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_product_that_names_its_type_stays_with_pytorch_in_silence(dtype):
    def function(a, b):
        return torch.addmm(torch.mm(a, b, out_dtype=torch.float32), a, b, out_dtype=torch.float32)

    plan = compiled(function, [x.to(dtype) for x in large((32, 32), (32, 32))], "interpreter")
    assert left_to_pytorch(plan) == ["aten.mm.dtype", "aten.addmm.dtype"]


UNEVEN = {
    "an odd depth": (F.linear, [(37, 75), (48, 75)]),
    "odd columns": (torch.mm, [(37, 72), (72, 45)]),
    "odd and transposed": (lambda a, b: a.T.relu() @ b, [(70, 37), (70, 48)]),
    "the batch innermost": (lambda a, b: a.permute(2, 0, 1) @ b, [(24, 32, 3), (3, 32, 16)]),
}


@pytest.mark.parametrize("target", GPU_TARGETS)
@pytest.mark.parametrize("layout", UNEVEN)
def test_an_operand_that_lies_in_no_whole_vectors_may_be_copied_first(layout, target):
    function, shapes = UNEVEN[layout]
    tensors = [torch.randn(shape).half() for shape in shapes]
    _, (problem,) = problems(traced(function, tensors, "interpreter"), "interpreter")
    assert recipes_for(problem) == ["direct", "aligned", "library"]
    check(function, tensors, target, choose=chosen("aligned"))


@pytest.mark.parametrize(("depth", "recipes"), [(479, ["aligned", "direct"]), (480, ["direct"])])
def test_a_large_matmul_copies_such_an_operand_by_default(depth, recipes):
    tensors = [x.half() for x in large((8192, depth), (1024, depth))]
    _, (problem,) = problems(traced(F.linear, tensors, "interpreter"), "interpreter")
    assert recipes_for(problem)[:-1] == recipes


def launches(function, *shapes):
    tensors = [x.bfloat16() for x in large(*shapes)]
    tensors = [x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for x in tensors]
    plan = compiled(function, tensors, "interpreter")
    return [step for step in plan.steps if isinstance(step, Launch)]


@pytest.mark.parametrize(("side", "channels"), [(7, 512), (14, 256), (28, 128)])
def test_a_convolution_of_few_pixels_fills_the_card(side, channels):
    steps = launches(lambda x, w: F.conv2d(x, w, padding=1), (1, channels, side, side), (channels, channels, 3, 3))
    assert next(step.grid for step in steps if "matmul" in step.kernel.name) > H100.cores // 2


def test_the_taps_of_a_large_convolution_are_not_divided_among_programs():
    steps = launches(lambda x, w: F.conv2d(x, w, stride=2), (64, 96, 56, 56), (192, 96, 2, 2))
    assert "matmul" in steps[-1].kernel.name


@pytest.mark.parametrize(("rows", "width", "kernels"), [(65536, 128, 1), (256, 512, 2), (65536, 768, 2)])
def test_a_norm_joins_its_matmul_only_if_tiles_enough_remain(rows, width, kernels):
    assert len(launches(lambda x, w: F.layer_norm(x @ w, (width,)), (rows, 2048), (2048, width))) == kernels


def test_a_result_with_its_batch_innermost_is_transposed_by_a_kernel_of_its_own():
    steps = launches(lambda a, b: (a @ b).permute(1, 2, 0).contiguous(), (64, 4096, 64), (64, 64, 64))
    assert [step.kernel.name for step in steps] == ["matmul_kernel", "elementwise_kernel"]


def test_two_programs_of_a_shallow_matmul_share_a_multiprocessor():
    tensors = [x.bfloat16() for x in large((50176, 256), (512, 256))]
    (used,) = runtime.resources(compiled(F.linear, tensors, "interpreter"), H100).values()
    assert 2 * used.shared_bytes <= H100.local_bytes


def test_all_that_an_operand_is_computed_from_fits_shared_memory():
    def function(x, y, w):
        return F.linear((x * y).bfloat16(), w.bfloat16())

    plan = compiled(function, large((256, 2048), (256, 2048), (16, 2048)), "interpreter")
    (used,) = runtime.resources(plan, H100).values()
    assert used.shared_bytes <= H100.local_bytes


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_a_norm_after_a_few_rows_does_not_keep_programs_from_sharing_the_depth(target):
    def function(x, weight):
        return F.rms_norm(F.linear(x, weight), (len(weight),))

    plan = compiled(function, [x.bfloat16() for x in large((64, 8192), (2048, 8192))], "interpreter")
    assert "tl.sum" not in source(plan)
    assert "tl.range(128)" not in source(plan)
    check(function, placed([torch.randn(rows, 4096).bfloat16() for rows in (20, 96)], target), target)


@pytest.mark.parametrize(("width", "registers"), [(1024, 128), (1001, 0)])
def test_paired_programs_keep_to_their_registers_unless_that_would_spill(width, registers):
    tensors = [x.bfloat16() for x in large((4096, 768), (width, 768), (width,))]
    (problem,) = problems(traced(F.linear, tensors, "interpreter"), "interpreter")[1]
    made = compile_problem(problem, Settings())
    (kernel,) = made.kernels
    assert kernel.program.schedule.registers == registers
    assert not any(used.spilled_bytes for used in runtime.resources(made.plan, H100).values())
    assert not any(move.registers for move in kernel.neighbours(H100) if move.columns > 128 or move.warps < 8)
