import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from compiling import (
    TARGETS,
    assert_like_eager,
    check,
    compiled,
    device_of,
    left_to_pytorch,
    placed,
    problems,
    run,
    traced,
)

from burnish import runtime
from burnish.compiler import Compiler, assemble
from burnish.compiler.compile import Settings, compile_problem
from burnish.compiler.ir.index import Index
from burnish.compiler.ir.node import replace_nodes
from burnish.compiler.schedule import model_of
from burnish.compiler.tiles import Dot, Loop, statements
from burnish.core.device import H100
from burnish.core.plan import Symbol

ROWS, KEYS = 70, 300


def operands(rows=ROWS, keys=KEYS, head=24, heads=2, dtype=torch.float32):
    torch.manual_seed(0)
    return [torch.randn(1, length, heads, head, dtype=dtype).transpose(1, 2) for length in (rows, keys, keys)]


def distance(scores):
    rows, keys = (torch.arange(size, device=scores.device) for size in scores.shape[-2:])
    return rows[:, None] - keys


def plain(q, k, v):
    return ((q @ k.mT * 0.2).softmax(-1) @ v).transpose(1, 2).flatten(2)


def capped_alibi(q, k, v):
    scores = 3 * (q @ k.mT / 3).tanh()
    slopes = 0.5 ** torch.arange(1, 1 + q.shape[1], device=q.device)
    return (scores - slopes[:, None, None] * distance(scores).abs()).softmax(-1).to(v.dtype) @ v


def windowed(q, k, v):
    scores = q @ k.mT
    return scores.masked_fill((distance(scores) + 100).abs() > 20, -math.inf).softmax(-1) @ v


def softmax_by_hand(q, k, v):
    scores = q @ k.mT
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


def through_logarithms(q, k, v):
    return (q @ k.mT).log_softmax(-1).exp() @ v


def with_logsumexp(q, k, v):
    scores = q @ k.mT
    return scores.softmax(-1) @ v + scores.logsumexp(-1, keepdim=True)


def causal_relu(q, k, v):
    scores = q @ k.mT
    return scores.masked_fill(distance(scores) < 0, -math.inf).relu() @ v


def linear(q, k, v):
    scores = ((F.elu(q) + 1) @ (F.elu(k) + 1).mT).tril()
    return scores @ v / scores.sum(-1, keepdim=True)


def linear_summed_first(q, k, v):
    scores = (q.abs() @ k.abs().mT).tril()
    total = scores.sum(-1, keepdim=True)
    return scores @ v / total


def grouped(q, k, v):
    k, v = (x[:, :1].repeat_interleave(q.shape[1], 1) for x in (k, v))
    return (q @ k.mT).softmax(-1) @ v


def transposed(q, k, v):
    return v.mT @ (k @ q.mT).softmax(-2)


def perceptron(q, k, v):
    return F.gelu(q[0, 0] @ k[0, 0].T + v[0, 1, :, 0]) @ v[0, 0]


def mixture(q, k, v):
    return (k[0, 0] @ q[0, 0, :12].T).softmax(-1).T @ v[0, 0]


def masked_again(q, k, v):
    scores = q @ k.mT
    hidden = distance(scores) < 5
    return scores.masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0) @ v


def standardized(q, k, v):
    return F.layer_norm(q @ k.mT, k.shape[-2:-1]) @ v


ONE_PASS = [plain, capped_alibi, windowed, softmax_by_hand, through_logarithms, causal_relu, linear]
ONE_PASS += [linear_summed_first, grouped, transposed, perceptron, mixture]
TWO_PASSES = [masked_again, standardized]


def chain_of(function, tensors, target, **options):
    """The region with the chain, its default candidate's settings, and its kernel."""
    _, found = problems(traced(function, tensors, target, **options), target)
    for problem in found:
        settings = Settings.from_json(Compiler().propose(problem)[0].settings)
        for kernel in compile_problem(problem, settings).kernels:
            if kernel.nest.inner:
                return problem, settings, kernel
    pytest.fail("the matmuls were not chained")


def dots(kernel):
    return sum(isinstance(statement, Dot) for statement in statements(kernel.program.body))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("function", ONE_PASS + TWO_PASSES)
def test_two_matmuls_and_all_between_them_are_one_kernel(function, target):
    assert not left_to_pytorch(check(function, operands(), target))
    assert dots(chain_of(function, placed(operands(), target), target)[2]) == 2 + (function in TWO_PASSES)


@pytest.mark.parametrize("target", TARGETS)
def test_a_sum_along_the_depth_shares_a_matmuls_loop(target):
    x, w = torch.randn(40, 200), torch.randn(200, 48)
    check(lambda x, w: x @ w * x.square().mean(-1, keepdim=True).rsqrt(), [x, w], target)
    check(lambda x, w: x @ w / w.abs().sum(0), [x, w], target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("function", "dtype"), [(capped_alibi, torch.bfloat16), (linear, torch.float16)])
def test_chains_of_narrow_types(function, dtype, target):
    check(function, operands(dtype=dtype), target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("function", [plain, softmax_by_hand, through_logarithms, with_logsumexp])
def test_infinities_and_nan_reach_the_rows_that_they_reach_in_eager(function, target):
    query, key, _ = tensors = operands()
    query.abs_()
    key[0, 0, :200, 3] = -math.inf  # whole tiles of scores are hidden before the first that counts
    query[0, 0, 7, 0], query[0, 1, 9, 2], query[0, 1, 11] = math.nan, math.inf, 300.0
    check(function, tensors, target)


@pytest.mark.parametrize("target", TARGETS[1:])
def test_float16_weights_that_only_their_total_keeps_in_range(target):
    def scaled_up(q, k, v):
        return (q @ k.mT * 0.01).softmax(-1) * 1e3 * 1e2 @ (v * 0.01)

    check(scaled_up, operands(heads=1, dtype=torch.float16), target)
    assert dots(chain_of(plain, placed(operands(dtype=torch.float16), target), target)[2]) == 2


@pytest.mark.parametrize("target", TARGETS)
def test_programs_do_not_share_keys_whose_peak_both_the_weights_and_the_epilogue_use(target):
    def choose(problem):
        _, settings, kernel = chain_of(with_logsumexp, tensors, target)
        split = replace(kernel.program.schedule, split=1)
        return compile_problem(problem, replace(settings, schedules={kernel.name: split}))

    tensors = placed(operands(rows=20, keys=600, heads=1), target)
    check(with_logsumexp, tensors, target, choose=choose)


def hidden_by_data(q, k, v, keep):
    return (q @ k.mT).masked_fill(keep == 0, -math.inf).softmax(-1) @ v


def hidden_by_bias(q, k, v, keep):
    return (q @ k.mT + torch.where(keep, 0.0, -math.inf)).softmax(-1) @ v


def hidden_by_product(q, k, v, keep):
    return (q @ k.mT * keep) @ v


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("function", [hidden_by_data, hidden_by_bias, hidden_by_product])
def test_tiles_that_a_mask_hides_are_left_out(function, target):
    """A NaN among the hidden values would spoil every sum that it was multiplied into."""
    query, key, value = operands(keys=1400, heads=4)
    keep = torch.zeros(ROWS, 1400, dtype=torch.bool)
    keep[:, 600:700] = torch.rand(ROWS, 100) < 0.5
    keep[5] = False
    tensors = placed([query, key, value, keep], target)
    plan = check(function, tensors, target)
    (expected,) = run(plan, tensors, target)
    tensors[2][:, :, :256] = tensors[2][:, :, 1024:] = math.nan
    torch.testing.assert_close(run(plan, tensors, target)[0], expected, equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("keys", "tile"), [(1400, 128), (1024, 16), (2100, 32)])
def test_holes_in_a_mask_are_left_out_whatever_the_tile(keys, tile, target):
    def choose(problem):
        (spans,) = (name for name in compile_problem(problem, Settings("chained")).choices if name.endswith("_spans"))
        settings = Settings("chained", against=(spans, spans.replace("_spans", "_holes")))
        kernel = compile_problem(problem, settings).kernels[-1]
        schedule = replace(kernel.program.schedule, depth=tile, split=0)
        return compile_problem(problem, replace(settings, schedules={kernel.name: schedule}))

    keep = torch.zeros(20, keys, dtype=torch.bool)
    keep[1:, 3] = keep[7, 639:641] = keep[19, -1] = True
    keep[2:, 700:760] = torch.rand(18, 60) < 0.5
    tensors = placed([*operands(20, keys, heads=1), keep], target)
    plan = check(hidden_by_data, tensors, target, choose=choose)
    (expected,) = run(plan, tensors, target)
    tensors[2][:, :, 128:512] = tensors[2][:, :, 768:-128] = math.nan
    torch.testing.assert_close(run(plan, tensors, target)[0], expected, equal_nan=True, rtol=0, atol=0)


def added(q, k, v, bias):
    return (q @ k.mT + bias).softmax(-1) @ v


def multiplied(q, k, v, scale):
    return (q @ k.mT * scale) @ v


def spared(problem):
    settings = Settings("chained")
    settings = replace(settings, against=tuple(x for x in compile_problem(problem, settings).choices if "_clear" in x))
    kernel = compile_problem(problem, settings).kernels[-1]
    schedule = replace(kernel.program.schedule, rows=32, depth=32, split=0)
    return compile_problem(problem, replace(settings, schedules={kernel.name: schedule}))


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize("function", [hidden_by_data, hidden_by_bias, added, multiplied])
def test_a_stored_mask_is_heeded_although_clear_tiles_do_not_read_it(function, target):
    """Each 32 rows have one kind: a window, a hole, an odd value, a hidden row, and all keys up to a ragged end."""
    rows, keys = torch.arange(150)[:, None], torch.arange(430)
    keep = (keys >= rows + 7) & (keys <= rows + 250)
    keep[40, 170] = keep[100] = False
    keep[128:] = True
    mask = {added: torch.where(keep, 0.0, -math.inf), multiplied: keep.float()}.get(function, keep)
    mask[70, 200] = 3
    plan = check(function, [*operands(150, 430, heads=4), mask], target, choose=spared)
    assert "_edge" in plan.kernels[-1].source


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize("function", [hidden_by_data, hidden_by_bias, added, multiplied])
def test_a_span_without_a_hole_is_found_clear(function, target):
    keep = torch.arange(430) < torch.arange(64)[:, None] + 200
    keep[9, 50] = False
    mask = {added: torch.where(keep, 0.0, -math.inf), multiplied: keep.float()}.get(function, keep)
    tensors = placed([*operands(64, 430, heads=4), mask], target)
    plan = compiled(function, tensors, target, choose=spared)
    (clear,) = (name for step in plan.steps for name in step.writes if "clear" in name)
    (found,) = run(replace(plan, outputs=(clear,)), tensors, target)
    assert found.flatten().tolist() == [0 if row == 9 else 200 + row for row in range(64)]


def with_sinks(q, k, v):
    scores = q @ k.mT
    keys = torch.arange(scores.shape[-1], device=q.device)
    return scores.masked_fill(~((keys < 4) | ((distance(scores) + 500).abs() < 9)), -math.inf).softmax(-1) @ v


@pytest.mark.parametrize("target", TARGETS)
def test_a_union_of_masks_is_taken_to_have_holes_and_a_window_is_not(target):
    def is_marked(function):
        program = chain_of(function, operands(keys=600), "interpreter")[2].program
        return any(each.span.marks for each in program.body if isinstance(each, Loop))

    assert is_marked(with_sinks) and not is_marked(windowed)
    check(with_sinks, operands(keys=600), target)


@pytest.mark.parametrize("target", TARGETS[1:])
def test_holes_are_counted_however_many_keys_there_may_be(target):
    keys = Symbol("keys", 2, 2**30, 600)
    plan = check(with_sinks, operands(keys=600), target, symbols=[(1, 2, keys), (2, 2, keys)])
    assert any("count_marked" in kernel.source for kernel in plan.kernels)


@pytest.mark.parametrize(("function", "is_spanned"), [(windowed, True), (linear, True), (capped_alibi, False)])
def test_masks_of_positions_bound_the_loop(function, is_spanned):
    _, _, kernel = chain_of(function, operands(keys=600), "interpreter")
    assert any(each.span for each in kernel.program.body if isinstance(each, Loop)) == is_spanned


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize("function", [windowed, mixture])
def test_every_neighbouring_schedule_of_a_chain_is_right(function, target):
    tensors = placed(operands(keys=400, heads=1), target)
    problem, settings, kernel = chain_of(function, tensors, target)
    plan = traced(function, tensors, target)
    parts, _ = problems(plan, target)
    schedules = model_of(device_of(target)).neighbours(kernel.nest, kernel.program.schedule)
    assert len(schedules) > 3
    for schedule in schedules:
        chosen = compile_problem(problem, replace(settings, schedules={kernel.name: schedule})).plan
        whole = assemble(plan, parts, {problem.reference.key: chosen})
        assert_like_eager(run(whole, tensors, target), function, tensors)


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize("group", [1, 3])
def test_the_copy_engine_fetches_a_chains_keys_and_values(group, target):
    def function(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    def boxed(problem):
        chain = next(each for each in compile_problem(problem, Settings("chained")).kernels if each.nest.inner)
        schedule = replace(chain.program.schedule, rows=64, tma=True, split=0)
        return compile_problem(problem, Settings("chained", schedules={chain.name: schedule}))

    tensors = [torch.randn(2, heads, 410, 32, dtype=torch.float16) for heads in (2 * group, 2, 2)]
    plan = check(function, tensors, target, choose=boxed)
    assert sum(kernel.source.count("make_tensor_descriptor") for kernel in plan.kernels) == 2


@pytest.mark.parametrize(("head", "keys", "is_boxed"), [(128, 4096, True), (64, 4096, False), (128, 1024, False)])
def test_long_wide_attention_starts_with_the_copy_engine_and_its_last_rows(head, keys, is_boxed):
    tensors = [torch.empty(1, 8, keys, head, dtype=torch.bfloat16, device="meta") for _ in range(3)]
    program = chain_of(windowed, tensors, "interpreter")[2].program
    assert program.schedule.tma == is_boxed
    rows = program.tilings[max(program.nest.matmuls[0].rows)]
    first = program.blocks[rows.block]
    assert replace_nodes(first, {program.number: Index.of(0)}).constant == keys // rows.tile - 1


def test_a_wide_mask_has_room_in_shared_memory():
    tensors = [torch.empty(8, 12, 512, 128, dtype=torch.bfloat16, device="meta") for _ in range(3)]
    keep = torch.empty(8, 1, 512, 512, dtype=torch.int64, device="meta")
    resources = runtime.resources(compiled(hidden_by_data, [*tensors, keep], "interpreter"), H100)
    assert H100.local_bytes / 2 < max(used.shared_bytes for used in resources.values()) <= H100.local_bytes


def test_matmuls_stay_apart_if_the_scores_are_needed_or_the_sides_are_wide():
    def regions(function, tensors):
        return len(problems(traced(function, tensors, "cpp"), "cpp")[1])

    assert regions(plain, operands()) == 1
    assert regions(lambda q, k, v: ((shares := (q @ k.mT).softmax(-1)) @ v, shares), operands()) == 2
    assert regions(plain, operands(head=300)) == 2


@pytest.mark.parametrize(("heads", "rows"), [(2, 64), (48, 64), (132, 128)])
def test_a_chains_tile_is_tall_only_if_that_leaves_no_multiprocessor_idle(heads, rows):
    _, _, kernel = chain_of(plain, operands(rows=128, keys=128, heads=heads), "interpreter")
    assert kernel.program.schedule.rows == rows


HUGE = {
    "a scale": lambda scores, _: scores * 0.3,
    "a scale above one": lambda scores, _: scores * 1.3,
    "a scale for each row": lambda scores, q: scores * q[..., :1].sigmoid(),
    "a scale and a mask": lambda scores, _: (scores * 0.3).masked_fill(distance(scores) < 0, -math.inf),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("change", HUGE)
def test_a_huge_scaled_score_is_its_own_peak(change, target):
    """A multiply-add that is fused would leave a difference whose `exp` overflows."""
    query, key, value = operands(rows=20, keys=70, heads=1)
    tensors = [query.clamp(-3, 3), key * 1e12, value]
    check(lambda q, k, v: HUGE[change](q @ k.mT, q).softmax(-1) @ v, tensors, target)
    check(lambda q, k: HUGE[change](k.mT[..., :20, :], q).softmax(-1), tensors[:2], target)


def steep(q, k, v):
    """With small operands every row has the same weights, so their roundings do not average out."""
    scores = (q @ k.mT).float()
    return (scores - 0.3 * distance(scores).abs()).softmax(-1).to(v.dtype) @ v


@pytest.mark.parametrize("target", TARGETS)
def test_two_passes_round_a_softmax_where_the_model_does(target):
    tensors = placed([x / 1024 for x in operands(dtype=torch.bfloat16)], target)

    def unequal(recipe):
        plan = compiled(steep, tensors, target, lambda problem: compile_problem(problem, Settings(recipe)))
        assert all(plan.specs[name].shape[-2:] != (ROWS, KEYS) for step in plan.steps for name in step.writes)
        return (run(plan, tensors, target)[0] != steep(*tensors)).float().mean()

    assert unequal("chained_twice") < 0.02 < 0.2 < unequal("chained")


@pytest.mark.parametrize(("function", "second"), [(steep, "chained_twice"), (plain, "direct")])
def test_two_passes_are_the_next_offer_where_the_model_asks_for_a_rounding(function, second):
    _, (problem, *_) = problems(traced(function, operands(dtype=torch.bfloat16), "interpreter"), "interpreter")
    assert [offer.settings["recipe"] for offer in Compiler().propose(problem)[:2]] == ["chained", second]


@pytest.mark.parametrize(("width", "tf32", "is_first"), [(96, False, True), (192, False, False), (192, True, True)])
def test_a_chain_whose_tile_is_too_low_for_a_warp_group_is_the_second_offer(width, tf32, is_first):
    tensors = [torch.zeros(shape) for shape in [(8192, width), (width, 4 * width), (4 * width, width)]]
    plan = traced(lambda x, up, down: F.gelu(x @ up) @ down, tensors, "interpreter")
    _, (problem,) = problems(plan, "interpreter", tf32=tf32)
    assert [offer.settings["recipe"] for offer in Compiler().propose(problem)].index("chained") == (not is_first)


def one_query(q, k, v, bias):
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    return (q @ k.mT * 0.2 + bias).softmax(-1) @ v


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("group", [1, 3])
@pytest.mark.parametrize("seen", [slice(0, 1), slice(130, 555), slice(0, 700)], ids=str)
def test_programs_share_the_keys_of_one_query(seen, group, dtype, target):
    def choose(problem):
        kernel = compile_problem(problem, Settings("chained")).kernels[1]
        schedule = replace(kernel.program.schedule, depth=64, split=3)
        return compile_problem(problem, Settings("chained", schedules={kernel.name: schedule}))

    _, key, value = operands(keys=700, heads=4, dtype=dtype)
    bias = torch.full((700,), -math.inf, dtype=dtype)
    bias[seen] = 0
    plan = check(one_query, [torch.randn(1, 4 * group, 1, 24).to(dtype), key, value, bias], target, choose=choose)
    assert len(plan.kernels) == 3  # the span, the shares, and their sum


@pytest.mark.parametrize("target", TARGETS)
def test_the_least_finite_number_hides_a_key_unless_it_hides_them_all(target):
    query, key, value = operands(rows=3, keys=700, heads=4)
    bias = torch.full((3, 700), torch.finfo(torch.float32).min)
    bias[:, 300:400] = 0
    tensors = placed([query, key, value, bias], target)
    plan = check(one_query, tensors, target)
    hidden = [*tensors[:2], tensors[2].index_fill(2, torch.tensor(9, device=tensors[0].device), math.nan), tensors[3]]
    assert run(plan, hidden, target)[0].isfinite().all()
    tensors[3][1] = tensors[3].min()
    assert_like_eager(run(plan, tensors, target), one_query, tensors)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "weights",
    [
        lambda scores, bias: (scores + bias).softmax(-2),
        lambda scores, bias: (scores + bias - (scores + bias).logsumexp(-2, keepdim=True)).exp(),
        lambda scores, bias: (bias + bias.abs().flip(0) + scores).softmax(-1),
    ],
    ids=["another axis", "its log-sum", "added back"],
)
def test_the_least_finite_number_hides_nothing_where_it_cancels(weights, target):
    bias = torch.zeros(2, 1, 300).index_fill(2, torch.arange(100, 300), torch.finfo(torch.float32).min)
    tensors = placed([*torch.randn(3, 2, 300, 16), bias], target)

    def function(query, key, value, bias):
        return weights(query @ key.mT / 4, bias) @ value

    (result,) = run(compiled(function, tensors, target), tensors, target)
    torch.testing.assert_close(result, function(*tensors), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("target", TARGETS[1:])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_exact_weights_leave_only_the_last_rounding(dtype, target):
    """Large values cancel, so that a weight's rounding shows."""
    query, key, value = operands(keys=400, dtype=dtype)
    value = value + (30 * (-1) ** torch.arange(400)[:, None]).to(dtype)
    tensors = placed([query / 8, key, value, torch.rand(ROWS, 400) < 0.95], target)
    truth = F.scaled_dot_product_attention(*(each.double() for each in tensors[:3]), tensors[3])

    def error(recipe):
        def choose(problem):
            return compile_problem(problem, Settings(recipe))

        plan = compiled(F.scaled_dot_product_attention, tensors, target, choose)
        assert sum(kernel.source.count("tl.range") for kernel in plan.kernels if "tl.dot" in kernel.source) == 1
        return (run(plan, tensors, target)[0] - truth).norm()

    assert error("chained_exact") < 1.05 * (truth.to(dtype) - truth).norm() < 0.7 * error("chained")


def test_no_move_shares_the_columns_of_a_chain_that_has_no_loop():
    tensors = [torch.zeros(1, 12, 128, 64, dtype=torch.bfloat16) for _ in range(3)]
    _, (problem,) = problems(traced(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, tensors, "interpreter"), "interpreter")
    (kernel,) = compile_problem(problem, Settings("chained")).kernels
    schedule = partial(replace, kernel.program.schedule, stages=2)
    fits = [kernel.fits(problem.device, schedule(depth=depth, columns=32)) for depth in (64, 128)]
    assert fits == [True, False]
