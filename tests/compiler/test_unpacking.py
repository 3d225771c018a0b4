import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from compiling import TARGETS, check, compiled, left_to_pytorch, placed, problems, run, traced
from quantised import as_function

from burnish import runtime
from burnish.compiler import Compiler
from burnish.compiler.compile import Settings, compile_problem
from burnish.core import codes
from burnish.core.device import H100
from burnish.core.formats import FORMATS, format_of
from burnish.core.plan import Launch
from burnish.quant.layers import PackedEmbedding, PackedLinear
from burnish.quant.quantiser import packed
from burnish.runtime import gpu


def layer(format, target, lines=70, width=256, dtype=torch.float32):
    """Its words lie as they would on the target."""
    module = PackedLinear(
        packed(torch.randn(lines, width).to(dtype), format_of(format)), torch.nn.Parameter(torch.randn(lines).to(dtype))
    )
    if target == "interpreter" and format_of(format).rule != codes.TABLE:  # as a layer on a card does
        module.packed.table = None
    function, tensors = as_function(module)
    return function, [each if target == "cpp" else each.contiguous() for each in tensors]


def checked(function, x, tensors, target, recipe=None):
    choose = recipe and (lambda problem: compile_problem(problem, Settings(recipe)))
    plan = check(function, [x, *tensors], target, choose=choose, frozen=True, weights=range(1, 1 + len(tensors)))
    prepare, steady = runtime.hoist(plan)
    assert not left_to_pytorch(steady)
    assert all(torch.Size(plan.specs[name].shape).numel() <= tensors_size(tensors) for name in prepare.outputs)
    return plan


def tensors_size(tensors):
    return sum(tensor.numel() for tensor in tensors)


def largest_result(plan):
    written = (name for step in plan.steps if isinstance(step, Launch) for name in step.writes)
    return max(torch.Size(plan.specs[name].shape).numel() for name in written)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("format", FORMATS)
def test_one_row_never_stores_the_weights(format, target):
    function, tensors = layer(format, target)
    assert largest_result(checked(function, torch.randn(1, 256), tensors, target)) < 70 * 256 // 16


@pytest.mark.parametrize("target", TARGETS)
def test_a_table_overrules_a_small_floats_rule(target):
    """The judge draws a new one, as it does any weight."""

    def values(words, table):
        return torch.ops.burnish.levels(words, table, table, 4, "e2m1", torch.float32) * 2

    assert not left_to_pytorch(check(values, [torch.randint(1 << 30, (9, 4)).int(), torch.randn(16)], target))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("rows", [3, 150])
@pytest.mark.parametrize("format", ["int3", "int4/32", "fp8", "learned4", "intfp4"])
def test_several_rows_in_sixteen_bits_and_a_width_that_no_group_divides(format, rows, target):
    function, tensors = layer(format, target, width=200, dtype=torch.bfloat16)
    plan = checked(function, torch.randn(rows, 200).bfloat16(), tensors, target)
    assert rows > 3 or largest_result(plan) < 70 * 200 // 2


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize(("recipe", "rows"), [("summed_ordered", 1), ("unpacked_ordered", 3), ("unpacked_ordered", 40)])
@pytest.mark.parametrize("format", ["int4", "int7", "fp8", "nvfp4"])
def test_rows_that_are_put_in_the_order_of_the_codes(format, recipe, rows, target):
    function, tensors = layer(format, target, width=200, dtype=torch.bfloat16)
    assert len(checked(function, torch.randn(rows, 200).bfloat16(), tensors, target, recipe).kernels) >= 2


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("format", ["int5", "nvfp4", "learned4"])
def test_an_embedding_unpacks_only_its_rows(format, target):
    function, tensors = as_function(PackedEmbedding(packed(torch.randn(70, 96), format_of(format))))
    assert largest_result(checked(function, torch.tensor([[69, 0, 33]]), tensors, target)) <= 3 * 96


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize("format, width", [("int4", 640), ("int4/32", 160), ("fp8", 320), ("nvfp4", 400)])
@pytest.mark.parametrize("swap", [False, True])
def test_scales_meet_their_groups_whichever_side_the_codes_are_on(format, width, swap, target):
    def choose(problem):
        kernel = compile_problem(problem, Settings("unpacked")).kernels[0]
        schedule = replace(kernel.program.schedule, swap=swap, depth=32, split=0)
        return compile_problem(problem, Settings("unpacked", schedules={kernel.name: schedule}))

    function, tensors = layer(format, target, width=width, dtype=torch.bfloat16)
    operands = [torch.randn(5, width).bfloat16(), *tensors]
    check(function, operands, target, choose=choose, frozen=True, weights=range(1, len(operands)))


@pytest.mark.parametrize("target", TARGETS[:2])
def test_the_kernel_that_unpacks_for_many_rows_is_tuned(target):
    function, tensors = layer("int4", target, 256, 256, torch.bfloat16)
    plan = traced(function, [torch.randn(1024, 256).bfloat16(), *tensors], target, weights=range(1, 1 + len(tensors)))
    (problem,) = problems(plan, target, frozen=True)[1]
    first = Compiler().propose(problem)[0]
    alike = (
        each.plan for each in Compiler().neighbours(problem, first) if len(each.plan.steps) == len(first.plan.steps)
    )
    assert any(
        plan.kernels[0] != first.plan.kernels[0] and plan.kernels[1:] == first.plan.kernels[1:] for plan in alike
    )


def test_a_lookup_by_frozen_indices_is_still_done_once():
    def function(x, table, indices):
        return x @ torch.nn.functional.embedding(indices, table).tanh().sort(-1)[0]

    operands = [torch.randn(8, 256), torch.randn(16, 256), torch.randint(16, (256,), dtype=torch.int32)]
    plan = compiled(function, operands, "interpreter", frozen=True, weights=[1, 2])
    assert len(runtime.hoist(plan)[1].kernels) == 1


def built(format, rows, width=3584):
    function, tensors = layer(format, "interpreter", 1024, width, torch.bfloat16)
    operands = [torch.randn(rows, width).bfloat16(), *tensors]
    return compiled(function, operands, "interpreter", frozen=True, weights=range(1, len(operands)))


def laid_out(plan):
    """Its first kernel, once Triton has chosen layouts and loads."""
    launch = next(step for step in plan.steps if isinstance(step, Launch))
    return Path(gpu.build(gpu.job_for(launch, plan, H100), H100)["binary"]).with_suffix(".ttgir").read_text()


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("format", ["int4", "int3", "nf4", "nvfp4"])
def test_it_builds_for_a_card_with_no_spills(format, rows):
    assert not any(each.spilled_bytes for each in runtime.resources(built(format, rows), H100).values())


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("format", ["int4", "int8", "nvfp4"])
def test_no_unpacked_tile_passes_through_shared_memory(format, rows):
    """The words may, the vector, and the scales."""
    program = laid_out(built(format, rows))
    moved = re.findall(r"ttg\.(?:convert_layout|local_alloc) %\w+ : \(?tensor<([\dx]+)xb?f\d", program)
    words = re.search(r"= arith\.(?:andi|trunci|shrsi) .* : tensor<([\dx]+)xi32", program)[1]
    assert words not in moved


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("bits", range(2, 9))
def test_codes_made_in_pairs_are_exactly_the_weights(bits, dtype, target):
    function, (bias, *tensors) = layer(f"int{bits}/64", target, 32, 128, dtype)
    operands = [torch.eye(128, dtype=dtype), torch.zeros_like(bias), *tensors]
    plan = checked(function, operands[0], operands[1:], target, "unpacked")
    assert torch.equal(run(plan, placed(operands, target), target)[0].cpu(), function(*operands))
    assert ("pack=2" in "".join(kernel.source for kernel in plan.kernels)) == (bits < 8 or dtype == torch.float16)


def test_few_scales_are_fetched_ahead_as_the_words_are():
    assert "tt.load" not in laid_out(built("int4", 16, width=24576))


def test_a_card_of_amds_gets_none_of_nvidias_assembly():
    function, tensors = layer("int4", "interpreter", dtype=torch.bfloat16)
    plan = traced(function, [torch.randn(16, 256).bfloat16(), *tensors], "interpreter", weights=range(1, 4))
    (problem,) = problems(plan, "interpreter", frozen=True)[1]
    for arch, has_assembly in (("sm_90", True), ("gfx942", False)):
        made = compile_problem(replace(problem, device=replace(H100, arch=arch)), Settings("unpacked")).plan
        assert ("inline_asm" in made.kernels[0].source) == has_assembly


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("lines", [64, 40])
def test_only_the_matrices_that_are_looked_up_are_unpacked(lines, target):
    class Stack(PackedLinear):
        def forward(self, x):
            chosen = (x[:, 0, 0] > 0) * 2 + 1
            return torch.bmm(self.packed.dense(x).unflatten(0, (4, lines))[chosen], x)

    function, tensors = as_function(Stack(packed(torch.randn(4 * lines, 256), format_of("int4")), None))
    tensors = [each if target == "cpp" else each.contiguous() for each in tensors]
    plan = checked(function, torch.tensor([1.0, -1.0])[:, None, None] * torch.rand(2, 256, 1), tensors, target)
    assert largest_result(plan) < lines * 256 // 8


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("rule", ["e2m0", "e2m1", "e2m3", "e3m2", "e4m3", "e5m2", "e8m0"])
def test_every_code_of_a_small_float_has_its_value_at_every_place(rule, target):
    bits = min(1 + int(rule[1]) + int(rule[3]), 8)
    every = (torch.arange(1 << bits)[:, None] + torch.arange(32)) % (1 << bits)
    every = every.clamp(1, 254) if rule == "e8m0" else every  # a scale is never at either end

    def function(x, words):
        return x * torch.ops.burnish.levels(words, None, x, bits, rule, torch.float32)

    operands = placed([torch.ones(every.shape), codes.packed(every, bits)], target)
    plan = compiled(function, operands, target)
    assert not left_to_pytorch(plan)
    assert torch.equal(run(plan, operands, target)[0].cpu(), torch.tensor(codes.by_rule(rule, bits))[every])


@pytest.mark.parametrize("target", TARGETS[1:])
def test_a_norm_is_worked_out_once_for_all_the_codes_that_it_meets(target):
    (gate, gates), (up, ups) = layer("int4", target), layer("int4", target)

    def gated(x, *tensors):
        normed = torch.nn.functional.rms_norm(x, (256,))
        return gate(normed, *tensors[: len(gates)]).sigmoid() * up(normed, *tensors[len(gates) :])

    plan = checked(gated, torch.randn(1, 256), [*gates, *ups], target)
    norm, products = (step for step in plan.steps if isinstance(step, Launch))
    assert [plan.specs[name].shape for name in norm.writes] == [(1, 256)]
    assert plan.inputs[0] not in products.reads


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize(
    ("lines", "width", "knobs"),
    [(4256, 640, {"columns": 32, "depth": 64}), (544, 4736, {"columns": 8, "split": 1})],
)
def test_the_search_for_one_row_is_offered_far_schedules_that_are_right(lines, width, knobs, target):
    def offered(problem):
        (start, *_), wanted = Compiler().propose(problem), knobs.items()
        moves = Compiler().neighbours(problem, start)
        return next(x for x in moves if any(wanted <= each.items() for each in x.settings["schedules"].values()))

    function, tensors = layer("int4", target, lines, width)
    operands, weights = placed([torch.randn(1, width), *tensors], target), range(1, 1 + len(tensors))
    check(function, operands, target, choose=offered, frozen=True, weights=weights)


@pytest.mark.parametrize("target", TARGETS[1:])
def test_a_share_of_two_trips_is_one_tile(target):
    function, tensors = layer("int4", target, 2048, 5376, torch.bfloat16)
    plan = checked(function, torch.randn(16, 5376).bfloat16(), tensors, target)
    assert not any("tl.range" in kernel.source for kernel in plan.kernels)


def test_many_lines_of_codes_that_run_across_words_fill_a_tile():
    function, tensors = layer("int3", "interpreter", 4256, 3584)
    plan = traced(function, [torch.randn(1, 3584), *tensors], "interpreter", weights=range(1, 1 + len(tensors)))
    (problem,) = problems(plan, "interpreter", frozen=True)[1]
    (kernel,) = compile_problem(problem, Settings("summed")).kernels
    assert any((each.columns, each.depth) == (8, 64) for each in kernel.neighbours(H100))
    assert all(each.columns.bit_count() == 1 for each in kernel.neighbours(H100))
