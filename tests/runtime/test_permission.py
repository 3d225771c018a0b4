import pytest
import torch

from burnish.core.precision import Precision
from burnish.runtime.permission import permitting

CUBLAS, CUDNN = torch.backends.cuda.matmul, torch.backends.cudnn
TF32 = Precision.granted("tf32", "cuda")


def flags():
    def older(owner):
        try:
            return owner.allow_tf32
        except RuntimeError:
            return "mixed"

    return older(CUBLAS), older(CUDNN), [owner.fp32_precision for owner in (CUBLAS, CUDNN.conv, CUDNN.rnn)]


@pytest.fixture(autouse=True)
def usual_flags():
    yield
    CUBLAS.allow_tf32, CUDNN.allow_tf32 = False, True
    CUBLAS.fp32_precision = torch.backends.fp32_precision = "none"


@pytest.mark.parametrize(
    "setting",
    [
        (CUDNN, "allow_tf32", True),
        (CUDNN, "allow_tf32", False),
        (CUBLAS, "allow_tf32", True),
        (CUBLAS, "fp32_precision", "ieee"),
        (CUDNN.conv, "fp32_precision", "ieee"),
        (torch.backends, "fp32_precision", "ieee"),
    ],
)
def test_both_kinds_of_flag_are_on_inside_and_as_they_were_after(setting):
    setattr(*setting)
    before = flags()
    with pytest.raises(KeyError), permitting(TF32):
        with permitting(TF32):
            pass
        assert flags() == (True, True, ["tf32"] * 3)
        raise KeyError
    assert flags() == before


def test_nothing_is_touched_unless_tf32_was_granted():
    before = flags()
    for granted in (Precision.granted("match", "cuda"), Precision.granted("bf16", "cpu")):
        with permitting(granted):
            assert flags() == before
