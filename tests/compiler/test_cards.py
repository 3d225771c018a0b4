"""A kernel of every kind, at the size of a real layer and its default schedule, compiles for each card."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from compiling import moved

from burnish import runtime
from burnish.capture import trace
from burnish.compiler import Compiler, arranged, partition
from burnish.compiler.compile import Settings, compile_problem
from burnish.core.device import H100, Device
from burnish.core.errors import BuildError
from burnish.core.plan import Launch, Symbol
from burnish.core.precision import Precision
from burnish.core.problem import Problem, Region

CARDS = [
    Device("cuda", "A100", "sm_80", 108, 163 << 10, 40 << 20),
    Device("cuda", "L40S", "sm_89", 142, 99 << 10, 96 << 20),
    H100,
    Device("cuda", "B200", "sm_100", 148, 227 << 10, 126 << 20),
    Device("cuda", "MI300X", "gfx942", 304, 64 << 10, 4 << 20),
]
HALF, LONG = torch.bfloat16, torch.int64


def tensors(*shapes, dtype=torch.float32):
    """Their memory is never touched. On the meta device, attention would be traced unfused."""
    return [torch.empty(shape, dtype=dtype) for shape in shapes]


def every_function(x, y, index):
    unary = "exp expm1 log log1p tanh erf sin cos trunc rsqrt abs floor ceil round sqrt sigmoid"
    results = [getattr(x, name)() for name in unary.split()]
    return sum([*results, x**y, x.fmod(y), x / y, F.gelu(x), x.maximum(y), x[index], x.half().float()])


def lstm(x, h, c, *weights):
    return torch.lstm(x, (h, c), weights, True, 1, 0.0, False, False, False)


def lstm_tensors(batch, units):
    states = [(1, batch, units)] * 2
    return tensors((64, batch, 32), *states, (4 * units, 32), (4 * units, units), (4 * units,), (4 * units,))


def hidden_by_data(q, k, v, keep):
    return F.scaled_dot_product_attention(q, k, v, keep != 0)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def with_holes(problem):
    (holes,) = (name for name in compile_problem(problem, Settings("chained")).choices if name.endswith("_holes"))
    return Settings("chained", against=(holes,))


def case(function, given, recipe=None, tf32=False, shows="", **options):
    """`shows` is a text that marks the kind in the H100's kernels."""
    return function, given, recipe, tf32, shows, options


SQUARES = [(4096, 4096)] * 2
IMAGES, HEADS = (32, 64, 56, 56), [(8, 12, 512, 64)] * 3
(MASK,) = tensors((8, 1, 512, 512), dtype=LONG)
KINDS = {
    "elementwise": case(
        every_function, [*tensors((4096, 64), (4096, 64)), *tensors((4096,), dtype=LONG)], shows="rint"
    ),
    "transpose": case(lambda x: x.t().contiguous(), tensors((4096, 4096))),
    "held row": case(lambda x: F.layer_norm(x, (16384,)), tensors((1024, 16384)), shows="moments"),
    "split reduction": case(lambda x: [x.sum(0), x.argmax()], tensors((65536, 512)), shows="extreme"),
    "meeting": case(lambda x: x.softmax(1), tensors((16, 1 << 20)), shows="combine_row"),
    "scan": case(lambda x: x.cumsum(1), tensors((1024, 8192)), shows="scan"),
    "pool": case(lambda x: F.max_pool2d(x, 3, 2, 1), tensors(IMAGES)),
    "depthwise": case(lambda x, w: F.conv2d(x, w, padding=1, groups=64), tensors(IMAGES, (64, 1, 3, 3))),
    "pairs": case(lambda a: (a[:, None] - a).square().sum(2).add(1).rsqrt().sum(1), tensors((8192, 3))),
    "16-bit matmul": case(lambda x, w: F.linear(x, w).relu(), tensors(*SQUARES, dtype=HALF), "direct"),
    "split depth": case(F.linear, tensors((64, 32768), (128, 32768), dtype=HALF), "direct"),
    "odd depth": case(F.linear, tensors((2048, 1023), (2048, 1023), dtype=HALF), "aligned"),
    "plain matmul": case(F.linear, tensors((512, 512), (512, 512)), "direct", shows="ieee"),
    "tf32 matmul": case(torch.mm, tensors(*SQUARES), "direct", tf32=True, shows="tf32"),
    "halves": case(F.linear, tensors(*SQUARES), "halves", shows="make_tensor_descriptor"),
    "parts": case(F.linear, tensors((64, 4096), (4096, 4096)), "parts", shows="tf32"),
    "reducing epilogue": case(lambda x, w: (x @ w).logsumexp(1), tensors(*SQUARES, dtype=HALF), "direct"),
    "varying rows": case(
        F.linear, tensors((512, 768), (768, 768), dtype=HALF), "direct", symbols=[(0, 0, Symbol("n", 2, 4096, 512))]
    ),
    "convolution": case(lambda x, w: F.conv2d(x, w, padding=1).relu(), tensors(IMAGES, (128, 64, 3, 3)), tf32=True),
    "transposed": case(lambda x, w: F.conv_transpose2d(x, w, stride=2), tensors(IMAGES, (64, 32, 4, 4), dtype=HALF)),
    "attention": case(causal, tensors(*[(8, 16, 1024, 128)] * 3, dtype=HALF), "chained", shows="softmax"),
    "float32 attention": case(hidden_by_data, [*tensors(*HEADS), MASK], "chained", shows="tf32"),
    "holes": case(hidden_by_data, [*tensors(*HEADS, dtype=HALF), MASK], with_holes, shows="next_marked"),
    "clear tiles": case(
        F.scaled_dot_product_attention, tensors(*[(1, 8, 2048, 128)] * 3, (2048, 2048), dtype=HALF), shows="_edge"
    ),
    "small recurrence": case(lstm, lstm_tensors(4, 16), shows="recurrence"),
    "shared recurrence": case(lstm, lstm_tensors(16, 256), tf32=True, shows="volatile"),
}


def default_plans(card, function, given, recipe, tf32, options):
    plan = arranged(moved(trace(function, *given, **options), str(card)), card)
    for region in (part for part in partition(plan, card) if isinstance(part, Region)):
        problem = Problem(region.reference, card, True, Precision(tf32, tf32))
        settings = recipe(problem) if callable(recipe) else Settings(recipe)
        yield (compile_problem(problem, settings) if recipe else Compiler().propose(problem)[0]).plan


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.arch)
@pytest.mark.parametrize("kind", KINDS)
def test_the_default_compiles_within_the_limits(kind, card):
    function, given, recipe, tf32, shows, options = KINDS[kind]
    plans = list(default_plans(card, function, given, recipe, tf32, options))
    used = {kernel: each for plan in plans for kernel, each in runtime.resources(plan, card).items()}
    text = "".join(kernel.source for kernel in used)
    assert used
    assert card != H100 or shows in text
    assert card.capability >= 90 or "make_tensor_descriptor" not in text
    for kernel, each in used.items():
        threads = kernel.warps * card.warp
        assert threads <= 1024
        assert each.shared_bytes <= card.local_bytes
        assert 0 < each.registers * threads <= (128 << 10 if card.is_amd else 64 << 10)


def test_a_block_of_too_many_threads_is_refused():
    (plan,) = default_plans(H100, torch.exp, tensors((1 << 20,)), None, False, {})
    (launch,) = (step for step in plan.steps if isinstance(step, Launch))
    wide = replace(plan, steps=(replace(launch, kernel=replace(launch.kernel, warps=32)),))
    runtime.build(wide, H100)
    with pytest.raises(BuildError, match="32 warps of 64 threads"):
        runtime.build(wide, CARDS[-1])
