"""What a step saves, what it computes again, and what it does in chunks."""

import math
from dataclasses import replace

import pytest
import torch
from compiling import traced
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from trainable import Block, assert_same_step

import burnish
from burnish import compiler
from burnish.compiler import partition
from burnish.compiler.rewrite.graph import kind_of
from burnish.compiler.training import chunks, run_ahead
from burnish.core.amount import bytes_of
from burnish.core.device import Device
from burnish.core.plan import op_names
from burnish.core.problem import Region
from burnish.pipeline import measure, training

ROWS, WIDTH, CLASSES = 256, 4, 256
LOGITS = 4 * ROWS * CLASSES  # bytes


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "LEAST_BYTES", LOGITS)
    monkeypatch.setattr(chunks, "FEWEST_ROWS", ROWS // 4)


def peaks(fast):
    return {each.name: each.peak_bytes for each in fast.report.contenders}


def plans(fast):
    return [graph.plan for graph in fast._recipe.graphs.values()]


def products(fast):
    return [call for plan in plans(fast)[:2] for call in plan.steps if kind_of(call) in ("mm", "addmm")]


def largest(fast):
    return max(math.prod(spec.shape) for plan in plans(fast) for spec in plan.specs.values() if all(spec.strides))


class Head(nn.Linear):
    def __init__(self, loss):
        super().__init__(WIDTH, CLASSES)
        self.loss = loss

    def forward(self, x, labels):
        return self.loss(super().forward(x), labels)


def batch(*shape, device="cpu"):
    labels = torch.randint(CLASSES, shape, device=device)
    labels.view(-1)[: ROWS // 3] = -100  # all of a chunk, and part of another
    return torch.randn(*shape, WIDTH, requires_grad=True, device=device), labels


def by_hand(logits, labels):
    picked = logits.gather(1, labels.clamp(min=0)[:, None]).squeeze(1)
    return ((logits.logsumexp(1) - picked) * (labels >= 0)).mean()


CLASS_WEIGHTS = torch.linspace(0.5, 2, CLASSES)
LOSSES = {
    "mean": (F.cross_entropy, (ROWS,)),
    "rows that do not divide": (F.cross_entropy, (257,)),
    "another index to ignore": (
        lambda x, y: F.cross_entropy(x, y.clamp(min=7), ignore_index=7, reduction="sum"),
        (ROWS,),
    ),
    "for each row": (lambda x, y: F.cross_entropy(x, y, reduction="none"), (ROWS,)),
    "smoothed and weighted": (lambda x, y: F.cross_entropy(x, y, CLASS_WEIGHTS, label_smoothing=0.1), (ROWS,)),
    "capped": (lambda x, y: F.cross_entropy((x / 30).tanh() * 30, y), (ROWS,)),
    "shifted": (lambda x, y: F.cross_entropy(x[:, :-1].flatten(0, 1), y[:, 1:].flatten()), (4, 64)),
    "transposed": (lambda x, y: F.cross_entropy(x.transpose(1, 2), y), (4, 64)),
    "its root": (lambda x, y: F.cross_entropy(x, y).sqrt(), (ROWS,)),
    "by hand": (by_hand, (ROWS,)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_logits_of_a_loss_never_exist_whole(untuned, name):
    loss, shape = LOSSES[name]
    model, example = Head(loss), batch(*shape)
    fast = untuned(model, *example)
    assert largest(fast) <= 0.26 * ROWS * CLASSES
    assert peaks(fast)["burnish"] < 0.45 * peaks(fast)["eager"]
    assert_same_step(fast, model, *example, rtol=1e-3, atol=1e-4 * model(*example).abs().max().item())


def test_a_loss_takes_three_products_a_chunk_and_other_reductions_four(untuned):
    assert len(products(untuned(Head(F.cross_entropy), *batch(ROWS)))) == 3 * 4
    assert len(products(untuned(Head(LOSSES["for each row"][0]), *batch(ROWS)))) == 4 * 4


def test_a_chunks_share_of_a_gradient_is_not_rounded_to_16_bits(untuned, device):
    """The first chunk gives 257 and the last -256, and bfloat16 has no 257."""
    signs = torch.zeros(2 * ROWS, device=device)
    signs[[0, 1, -1]] = signs.new_tensor([256, 1, -256])
    model = Head(lambda logits, signs: (logits.float().square().sum(1) * signs).sum() / 2).to(device, torch.bfloat16)
    nn.init.zeros_(model.weight)
    nn.init.ones_(model.bias)
    x = model.weight.new_ones(2 * ROWS, WIDTH)
    fast = untuned(model, x, signs)
    assert largest(fast) <= 0.26 * ROWS * CLASSES
    fast(x, signs).backward()
    assert model.weight.grad.unique().tolist() == model.bias.grad.unique().tolist() == [1]


def test_chunks_that_fail_the_last_check_for_going_back_at_once_are_computed_again(untuned, monkeypatch):
    def wrongly(joint, product):
        joint, early = run_ahead(joint, product)
        steps = [replace(call, args=((), 2.0)) if call.args == ((), 1.0) else call for call in joint.plan.steps]
        return replace(joint, plan=replace(joint.plan, steps=tuple(steps))), early

    monkeypatch.setattr(compiler.training, "run_ahead", wrongly)
    model, example = Head(F.cross_entropy), batch(ROWS)
    fast = untuned(model, *example)
    assert len(products(fast)) == 4 * 4
    assert any("computes the logits again" in note for note in fast.report.notes)
    assert_same_step(fast, model, *example)


def test_a_gpu_adds_up_the_chunks_in_the_products_themselves():
    def step(x, weight):
        return (x @ weight).tanh().t() @ x

    tensors = [torch.randn(shape, dtype=torch.bfloat16) for shape in ((ROWS, WIDTH), (WIDTH, CLASSES))]
    plan = traced(step, tensors, "interpreter")
    plan = replace(plan, specs={name: replace(spec, device="cuda:0") for name, spec in plan.specs.items()})
    calls = chunks.in_chunks(plan, plan.steps[0].writes).steps
    assert [call.op for call in calls if call.op.endswith(".dtype")] == ["aten.mm.dtype", *["aten.addmm.dtype"] * 3]


def test_generated_kernels_hold_less_than_the_logits_and_share_their_chunks(device, monkeypatch):
    monkeypatch.setattr(measure, "may_wait_for_launches", lambda *_: False)  # a CUDA graph's least pool is larger
    model, example = Head(F.cross_entropy).to(device), batch(4 * ROWS, device=device)
    fast = burnish.optimize(model, example, train=True, force=True, budget=0, on_miss="raise")
    assert peaks(fast)["burnish"] < 4 * LOGITS / 2
    assert max(region.count for region in fast.report.regions) >= 15
    assert_same_step(fast, model, *example)


def test_labels_that_are_all_ignored_or_out_of_range_do_as_in_eager(untuned):
    model, (x, labels) = Head(F.cross_entropy), batch(ROWS)
    fast = untuned(model, x, labels)
    (loss := fast(x, torch.full_like(labels, -100))).backward()
    assert loss.isnan() and not model.weight.grad.any()
    for bad in (CLASSES, -1):
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            fast(x, torch.full_like(labels, bad))


def test_a_chunk_that_would_lose_a_dimension_is_not_made(untuned):
    model, example = Head(lambda x, _: x.squeeze(0).logsumexp(-1).sum(1).mean()), batch(2, ROWS // 2)
    assert_same_step(untuned(model, *example), model, *example)


def test_a_wide_layer_that_feeds_another_stays_whole(untuned):
    model = nn.Sequential(nn.Linear(WIDTH, CLASSES), nn.ReLU(), nn.Linear(CLASSES, WIDTH))
    assert largest(untuned(model, torch.randn(ROWS, WIDTH))) == ROWS * CLASSES


def test_elementwise_chains_are_computed_again_if_that_is_quicker(untuned):
    model, x = nn.Sequential(nn.Linear(8, 64), nn.Sigmoid(), nn.Tanh(), nn.SiLU(), nn.Sigmoid()), torch.randn(32, 8)
    savings = untuned(model, x).report.training.savings
    assert sorted(each.saved_bytes for each in savings) == [32 * 64 * 4, 2 * 32 * 64 * 4]
    assert savings[0].seconds <= savings[1].seconds


def test_no_product_is_computed_again_for_speed(untuned, monkeypatch):
    monkeypatch.setattr(training, "AUTOGRADS", training.FUSED)
    fast = untuned(nn.Sequential(nn.Linear(2, 64), nn.BatchNorm1d(64)), torch.randn(128, 2))
    assert len(products(fast)) == 2


class Stack(nn.ModuleList):
    def __init__(self, checkpoints=False):
        super().__init__(Block() for _ in range(6))
        self.checkpoints = checkpoints

    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return x


def test_the_models_checkpoints_save_only_what_lies_between_them(untuned):
    model, x = Stack(checkpoints=True), torch.randn(8, 64, 32)
    fast = untuned(model, x)
    assert fast.report.training.savings[0].saved_bytes == 5 * x.nbytes
    assert peaks(fast)["burnish"] < 1.2 * peaks(fast)["eager"]
    assert_same_step(fast, model, x)


def test_a_limit_on_memory_is_kept_or_refused(untuned):
    model, x = Stack(), torch.randn(8, 64, 32)
    free = peaks(untuned(model, x))
    assert free["burnish"] < 1.05 * free["eager"]
    fast = untuned(model, x, memory=(limit := int(0.6 * free["eager"])))
    assert peaks(fast)["burnish"] <= limit and "Only Burnish's plan keeps to the memory limit." in fast.report.notes
    assert_same_step(fast, model, x)
    with pytest.raises(burnish.BurnishError, match=r"limit is 64.0 KiB, and the leanest step holds [\d.]+ MiB"):
        untuned(model, x, memory="64 KiB")


@pytest.mark.parametrize(("text", "count"), [("12GB", 12 * 10**9), (" 1.5 mib", 3 << 19), ("300", 300), (7, 7)])
def test_amounts_of_memory(text, count):
    assert bytes_of(text, "It") == count


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (
            nn.Linear(*sides, bias=False) for sides in ((128, 192), (128, 192), (192, 128))
        )

    def forward(self, x):
        wide = x.float()
        normal = (wide * wide.square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)
        return x + self.down(F.silu(self.gate(normal)) * self.up(normal))


def test_a_gated_stack_stores_only_what_its_products_need(untuned, monkeypatch):
    """Its residual stream is saved, not added up again, and no activation leaves a region in float32."""
    monkeypatch.setattr(training, "AUTOGRADS", training.FUSED)
    model = nn.Sequential(*(Gated() for _ in range(4))).bfloat16()
    fast = untuned(model, torch.randn(256, 128, dtype=torch.bfloat16, requires_grad=True))

    def stored(plan):
        regions = (part for part in partition(plan, Device.of("cpu")) if isinstance(part, Region))
        specs = [plan.specs[name] for region in regions for name in region.writes]
        assert {spec.dtype for spec in specs if math.prod(spec.shape) >= 256 * 128} == {torch.bfloat16}
        return sum(spec.shape == (256, 192) for spec in specs)

    assert [stored(plan) for plan in plans(fast)[:2]] == [4 * 3, 4 * 2]


def test_a_wide_product_that_is_only_sliced_stays_whole(untuned):
    def in_parts(logits, _):
        return F.scaled_dot_product_attention(*(logits[None, None, :, at : at + 64] for at in (0, 64, 128))).sum()

    model, example = Head(in_parts), batch(ROWS)
    fast = untuned(model, *example)
    assert len(products(fast)) == 3
    assert_same_step(fast, model, *example, atol=1e-3)


def test_what_is_computed_again_for_a_weights_gradient_comes_with_its_own_backward_pass(untuned, monkeypatch):
    monkeypatch.setattr(training, "AUTOGRADS", training.LEANER[0])
    monkeypatch.setattr(training, "FUSED", training.LEANER[0])
    model = nn.Sequential(*(Gated() for _ in range(3))).bfloat16()
    x = torch.randn(512, 128, dtype=torch.bfloat16, requires_grad=True)
    fast = untuned(model, x)
    backward = plans(fast)[1]
    regions = [part for part in partition(backward, Device.of("cpu")) if isinstance(part, Region)]
    assert all(op_names(region.reference).count("mm") == 1 for region in regions)
    assert {backward.specs[name].dtype for region in regions for name in region.writes} == {torch.bfloat16}
    assert sum({"silu", "silu_backward"} <= set(op_names(region.reference)) for region in regions) == 3
    assert_same_step(fast, model, x, rtol=0.02, atol=0.05)


def test_a_chunks_gradient_does_not_wait_for_the_norm_before_it(untuned, monkeypatch):
    monkeypatch.setattr(training, "AUTOGRADS", training.LEANER[0])
    monkeypatch.setattr(training, "FUSED", training.LEANER[0])
    head = Head(LOSSES["for each row"][0])

    def loss(x, labels):
        return head(x * x.square().mean(-1, keepdim=True).rsqrt(), labels)

    fast = untuned(loss, *batch(ROWS))
    in_order = [call.op for call in plans(fast)[1].steps if not call.is_view]
    assert in_order.count("aten.mm.default") == 2 * 4
    last_product = max(at for at, op in enumerate(in_order) if op == "aten.mm.default")
    assert last_product < in_order.index("aten.cat.default")  # of the chunks' gradients, which the norm's follows
