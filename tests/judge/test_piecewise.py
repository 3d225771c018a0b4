import pytest
import torch
import torch.nn.functional as F

from burnish.core.device import Device
from burnish.judge import check_callables, memory, peak_bytes
from burnish.judge.oracle import Oracle

SHAPE = 4, 8, 64, 16


def attention(x, rows=4, **options):
    return F.scaled_dot_product_attention(x[:rows], x[:rows, :4].sin(), x[:rows, 4:], enable_gqa=True, **options)


def loss(x, **options):
    labels = torch.arange(x.numel() // 16, device=x.device) % 17 - 1
    return F.cross_entropy(x.view(-1, 16), labels, x.detach()[0, 0, 0].exp(), ignore_index=-1, **options)


FUNCTIONS = {
    "pointwise": lambda x: (x * x[0, 0, 0]).tanh().transpose(0, 2).sin(),
    "softmax": lambda x: x.softmax(0).log_softmax(2),
    "reductions": lambda x: x.sum(0) * x.amax((0, 1)) + x.logsumexp(2, keepdim=True),
    "products": lambda x: (x @ x.mT) @ x @ x[0, 0, :16],
    "joined": lambda x: torch.cat([x, x.flip(0)], 0).cumsum(2).tril(),
    "convolution": lambda x: F.avg_pool2d(F.conv2d(x, x[:3, :, :3, :3]), 2),
    "a loss": loss,
    "a loss for each row": lambda x: loss(x, reduction="none"),
    "attention": lambda x: attention(x, is_causal=True),
    "attention by heads": lambda x: attention(x, rows=1, attn_mask=(x @ x.mT).detach()[:1]),
    "a shared mask": lambda x: attention(x, attn_mask=(x @ x.mT).detach()[:1, :1]),
}


def truths(function, x, block):
    with Oracle(block=block) as oracle:
        result = function(x)
        (gradient,) = torch.autograd.grad(result.sin().sum(), x)
    return oracle.truth(result), oracle.truth(gradient)


@pytest.mark.parametrize("block", [1, 5000])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_pieces_give_the_truth_of_the_whole(name, block, device):
    x = torch.randn(SHAPE, device=device).div_(4).requires_grad_()
    torch.testing.assert_close(
        truths(FUNCTIONS[name], x, block), truths(FUNCTIONS[name], x, None), rtol=1e-9, atol=1e-9
    )


def test_attentions_scores_are_never_whole():
    x = torch.randn(4, 8, 256, 8, requires_grad=True)
    whole, cut = (peak_bytes(lambda block=block: truths(attention, x, block), Device.of("cpu")) for block in (None, 1))
    assert cut < whole / 3


@pytest.mark.parametrize("block", [1 << 16, 1 << 12], ids=["computed whole", "in slices"])
def test_a_check_cuts_long_attention_although_its_tensors_are_small(block, monkeypatch):
    def long(x):
        return F.scaled_dot_product_attention(x, x.flip(2), x)

    def check():
        # Only a fault calls for the noisy runs, which spell the scores out on any device.
        assert check_callables(long, {"wrong": lambda x: long(x) * 1.01}, [x])["wrong"].status == "rejected"

    x = torch.randn(1, 16, 512, 4)
    monkeypatch.setattr(memory, "block_size", lambda device: block)
    assert peak_bytes(check, Device.of("cpu")) < 16 * 512 * 512 * torch.float64.itemsize
