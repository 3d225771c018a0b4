"""Formats against their specifications and against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
import torch
from quantised import weights_of

import burnish
from burnish.core import codes
from burnish.core.formats import FORMATS, Format, format_of
from burnish.quant.quantiser import packed

FLOATS = {
    "fp8": ml_dtypes.float8_e4m3fn,
    "fp6": ml_dtypes.float6_e2m3fn,
    "mxfp4": ml_dtypes.float4_e2m1fn,
    "nvfp4": ml_dtypes.float4_e2m1fn,
}


def matrix(rows=40, width=256):
    return torch.randn(rows, width, generator=torch.Generator().manual_seed(0))


def read_as(stored, dtype):
    return torch.from_numpy(stored.contiguous().byte().numpy().view(dtype).astype(np.float32))


def error(weights, format, **options):
    return float((weights_of(packed(weights, format_of(format), **options)) - weights).norm() / weights.norm())


@pytest.mark.parametrize("name", FLOATS)
def test_a_small_float_has_the_standard_value_for_each_code(name):
    format = FORMATS[name]
    standard = read_as(torch.arange(1 << format.bits), FLOATS[name])
    assert tuple(standard.isnan().nonzero().flatten().tolist()) == format.unused
    assert torch.equal(torch.tensor(format.values)[~standard.isnan()], standard[~standard.isnan()])


@pytest.mark.parametrize(
    ("name", "block", "scale"),
    [
        ("mxfp4", 32, ml_dtypes.float8_e8m0fnu),
        ("mxint8", 32, ml_dtypes.float8_e8m0fnu),
        ("nvfp4", 16, ml_dtypes.float8_e4m3fn),
    ],
)
def test_a_block_format_reads_as_its_specification_says(name, block, scale):
    made = packed(matrix(32) * torch.logspace(-3, 0, 32)[:, None], FORMATS[name])
    chosen = codes.unpacked(made.words, FORMATS[name].bits)
    elements = read_as(chosen, FLOATS[name]) if name in FLOATS else chosen - 128.0
    overall = 1 if made.overall is None else made.overall
    assert chosen.shape[-1] == block and elements.abs().max() == (6 if name in FLOATS else 127)
    assert (read_as(made.scales, scale) > 0).all()
    torch.testing.assert_close(weights_of(made), (elements * read_as(made.scales, scale) * overall).view(32, -1))


def test_nf4_has_the_published_levels():
    """As bitsandbytes has them."""
    levels = FORMATS["nf4"].values
    published = {0: -1.0, 1: -0.6961928, 6: -0.09105004, 7: 0.0, 8: 0.0795803, 14: 0.72295684, 15: 1.0}
    assert {code: levels[code] for code in published} == pytest.approx(published, abs=1e-6)


@pytest.mark.parametrize("bits", range(2, 9))
def test_codes_of_every_width_fill_their_words_and_come_back(bits):
    chosen = torch.randint(1 << bits, (3, 5, 96), generator=torch.Generator().manual_seed(bits))
    words = codes.packed(chosen, bits)
    assert words.shape[-1] * 32 == 96 * bits and torch.equal(codes.unpacked(words, bits).long(), chosen)


@pytest.mark.parametrize("name", FORMATS)
def test_it_takes_the_bits_that_it_claims_and_errs_as_its_width_allows(name):
    format, weights = FORMATS[name], matrix(64)
    made = packed(weights.bfloat16(), format)
    stored = sum(8 * tensor.nbytes for tensor in made.buffers() if tensor.ndim > 1)
    assert stored / weights.numel() == format.stored_bits(256)
    assert 0 < error(weights, name) < {"ternary": 0.46, "fp8": 0.03}.get(name, 2.3 / 2**format.bits)


def test_ternary_has_three_values_in_a_group():
    assert {len(row.unique()) for row in weights_of(packed(matrix(width=128), FORMATS["ternary"]))} == {3}


def test_fitted_and_chosen_levels_beat_the_fixed_ones():
    weights = matrix()
    assert error(weights, "learned4") < error(weights, "nf4/128") < error(weights, "int4")
    assert error(weights, "cubic4") < error(weights, "int4") and error(weights, "intfp4") < error(weights, "nvfp4")
    signs = packed(weights, FORMATS["intfp4"]).scales[0] >> 7
    assert 0.1 < signs.float().mean() < 0.9


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("size", [0.0, 1e-20, 1e20])
def test_zeros_and_extreme_sizes(name, size):
    weights = matrix(33, 40).index_fill(0, torch.tensor(3), 0) * size
    found = weights_of(packed(weights, FORMATS[name]))
    assert not found[3].any() and (found - weights).double().norm() <= 0.5 * weights.double().norm()


def test_a_new_format_is_a_line():
    powers = Format("powers", 3, (-4.0, -2.0, -1.0, 0.0, 0.5, 1.0, 2.0, 4.0), group=64)
    assert error(matrix(), powers) < 0.25


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: format_of("int9"), "no format 'int9'"),
        (lambda: format_of(4), "no format 4"),
        (lambda: format_of("int3/48"), "multiple of 32"),
        (lambda: format_of("int4/0"), "groups of 0"),
        (lambda: Format("x", 1), "Give 2 to 8"),
        (lambda: Format("x", 4, "e4m3"), "signed float of its width"),
        (lambda: Format("x", 2, (0.0, 1.0, 2.0)), "4 finite levels"),
        (lambda: Format("x", 2, tuple("abcd")), "4 finite levels"),
        (lambda: Format("x", 2, unused=(0, 1, 3)), "leave a level"),
        (lambda: Format("x", 2, unused=(9,)), "from 0 to 3"),
        (lambda: Format("x", 4, scale="int8"), "scales of 'int8'"),
    ],
)
def test_a_bad_format_is_refused(make, message):
    with pytest.raises(burnish.BurnishError, match=message):
        make()
