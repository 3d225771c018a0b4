import pytest
import torch
from rich.console import Console
from torch import nn
from torch.nn import functional as F

from burnish import pipeline
from burnish.pipeline.capturing import capture
from burnish.pipeline.example import Example
from burnish.pipeline.padding import Padding, find_padding
from burnish.report import profile_table

LENGTHS, WIDTH = [12, 3, 6], 8
IS_TOKEN = torch.arange(12) < torch.tensor(LENGTHS)[:, None]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.kinds, self.mix = nn.Embedding(50, WIDTH), nn.Embedding(2, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, ids, kinds, seen):
        x = self.mix(self.words(ids) + self.kinds(kinds))[:, None]
        return F.scaled_dot_product_attention(x, x, x, seen[:, None, None].bool())[:, 0]


def padding(model, *args, **kwargs):
    example = Example(model, args, kwargs)
    with example.borrowed():
        return find_padding(example, capture(example, frozen=True))


def share(flops):
    return pytest.approx(1 - sum(map(flops, LENGTHS)) / (len(LENGTHS) * flops(12)))


@pytest.mark.parametrize(("seen", "option"), [(IS_TOKEN.long(), "seen"), (IS_TOKEN.flip(1), None)])
def test_the_mask_is_told_from_segments_and_attention_counts_by_the_square(seen, option):
    kinds = (torch.arange(12) >= 2).long().repeat(3, 1)
    found = padding(Encoder(), torch.randint(50, (3, 12)), kinds, seen=seen)
    assert found == Padding("seen", 36, 15, share(lambda n: 2 * n * WIDTH**2 + 4 * n**2 * WIDTH), option)


def test_a_mask_that_marks_the_padding_of_sequences_that_come_first():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16).eval()
    found = padding(layer, torch.randn(12, 3, WIDTH), None, ~IS_TOKEN)
    assert (found.argument, found.padded, found.skip_padding) == ("argument 2", 15, "~2")
    assert found.flops_share == share(lambda n: 2 * n * WIDTH * (4 * WIDTH + 32) + 4 * n**2 * WIDTH)


def test_what_only_looks_like_padding_is_none():
    x = torch.randn(3, 12, WIDTH)
    assert padding(lambda x, mask: (x + mask[..., None]).softmax(1), x, IS_TOKEN) is None
    assert padding(lambda x, mask: (x * mask[..., None]).sum(1), x, torch.ones(3, 12)) is None
    assert padding(lambda mask: mask * 2, IS_TOKEN) is None


def test_a_profile_shows_it_even_where_the_length_is_fixed():
    positions = torch.randn(12, WIDTH)
    found = pipeline.profile(
        lambda x, mask: ((x + positions) * mask[..., None]).sum(1), (torch.randn(3, 12, WIDTH), IS_TOKEN), frozen=True
    )
    assert found.padding == Padding("argument 1", 36, 15, None)
    with (console := Console(width=200)).capture() as shown:
        console.print(profile_table(found))
    assert "15 of 36 positions (42%) are padding" in shown.get()
