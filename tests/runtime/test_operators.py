import pytest
import torch
from handmade import call
from torch.testing import assert_close

from burnish.runtime import operators

M, B, IMAGE = torch.randn(4, 4), torch.randn(2, 4, 4), torch.randn(1, 2, 4, 4)
SAMPLES = {
    "view.default": ((B, (8, -1)), {}),
    "_unsafe_view.default": ((M[:1, :1], ()), {}),
    "expand.default": ((M, (3, -1, 4)), {"implicit": False}),
    "permute.default": ((B, (2, 0, 1)), {}),
    "transpose.int": ((B, 0, -1), {}),
    "t.default": ((M,), {}),
    "select.int": ((B, 1, -1), {}),
    "squeeze.dim": ((IMAGE, 0), {}),
    "unsqueeze.default": ((M, -1), {}),
    "as_strided.default": ((M, (2, 2), (1, 3), None), {}),
    "split_with_sizes.default": ((M, (1, 3), 1), {}),
    "clone.default": ((M.T,), {"memory_format": torch.contiguous_format}),
    "copy_.default": ((M.clone(), M.T, False), {}),
    "cat.default": (((M, M), 1), {}),
    "mm.default": ((M, M.T), {}),
    "bmm.default": ((B, B), {}),
    "addmm.default": ((M[0], M, M), {"beta": 2, "alpha": 0.5}),
    "baddbmm.default": ((M, B, B), {"beta": 0}),
    "linear.default": ((B, M, None), {}),
    "convolution.default": ((IMAGE, IMAGE, None, (1, 1), (1, 1), (1, 1), False, (0, 0), 1), {}),
    "embedding.default": ((M, torch.tensor([3, 0]), 0, False, False), {}),
    "native_layer_norm.default": ((B, (4,), M[0], None, 1e-5), {}),
    "scaled_dot_product_attention.default": ((IMAGE, IMAGE, IMAGE, None, 0.0, True), {"scale": 0.3}),
    "add.Tensor": ((M, 2), {"alpha": 3}),
    "sub.Tensor": ((1.5, M.half()), {}),
    "mul.Tensor": ((M.int(), 0.5), {}),
    "div.Tensor": ((M.half(), 3), {}),
}


@pytest.mark.parametrize("op", [op.removeprefix("aten.") for op in operators._BINDINGS])
def test_a_binding_does_what_its_operator_does(op):
    (args, kwargs), step = SAMPLES[op], call(op)
    quick, plain = operators.function(step)(*args, **kwargs), step.operator(*args, **kwargs)
    assert_close(quick, plain, rtol=0, atol=0, check_stride=True)
