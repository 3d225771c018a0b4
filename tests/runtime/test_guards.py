import enum
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from burnish.core.precision import Precision
from burnish.runtime.guards import GRADIENTS, Contract, guard
from burnish.runtime.spelling import Spelling


class Mode(enum.Enum):
    FAST, SLOW = 1, 2


@dataclass
class Batch:
    x: torch.Tensor
    mode: Mode = Mode.FAST


class Subclass(torch.Tensor):
    pass


def guard_for(*args, **kwargs):
    return guard(Contract.of(args, kwargs, "cpu"), lambda: False)


def test_a_call_like_the_example_yields_its_tensors_in_order():
    check = guard_for([torch.ones(2), float("nan")], batch=Batch(torch.ones(3)))
    first, second = torch.zeros(2), torch.zeros(3)
    found = check(([first, float("nan")],), {"batch": Batch(second)})
    assert list(map(id, found)) == [id(first), id(second)]


@pytest.mark.parametrize(
    ("example", "other", "reason"),
    [
        (torch.ones(2, 2), torch.ones(3, 2), "shape of argument 0"),
        (torch.ones(2, 2), torch.ones(2, 2).t(), "strides"),
        (torch.ones(2), torch.ones(2).double(), "torch.float32"),
        (torch.ones(2), torch.ones(2, device="meta"), "not on cpu"),
        (torch.ones(2), torch.ones(2).as_subclass(Subclass), "plain"),
        (torch.ones(2), torch.ones(2).to_sparse(), "plain"),
        (torch.ones(2, dtype=torch.cfloat), torch.ones(2, dtype=torch.cfloat).conj(), "plain"),
        (torch.ones(2), None, "plain"),
        (torch.ones(2), torch.ones(2, requires_grad=True), GRADIENTS),
        (1, True, "is not 1"),
        (1, torch.tensor([1, 1]), "is not 1"),
        (0.0, -0.0, "is not 0.0"),
        ('"); raise SystemExit #', "", "raise SystemExit"),
        ([1, 2], (1, 2), "not a list"),
        ([1, 2], [1], "length"),
        ([[1]] * 2, [[1], [1]], "not shared"),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, "keys"),
        (Batch(torch.ones(2)), Batch(torch.ones(2), Mode.SLOW), "argument 0.mode is not FAST"),
    ],
)
def test_each_difference_in_an_argument_misses_with_its_reason(example, other, reason):
    check = guard_for(example)
    assert isinstance(check((example,), {}), tuple)
    assert reason in check((other,), {})


@contextmanager
def setting(change, value, before):
    change(value)
    try:
        yield
    finally:
        change(before)


@pytest.mark.parametrize(
    ("context", "reason"),
    [
        (lambda: torch.autocast("cpu"), "autocast"),
        (lambda: FlopCounterMode(display=False), "dispatch mode"),
        (lambda: torch.autograd.forward_ad.dual_level(), "transform"),
        (lambda: torch.device("meta"), "default device"),
        (lambda: setting(torch.set_default_dtype, torch.float64, torch.float32), "default dtype"),
        (lambda: setting(torch.use_deterministic_algorithms, True, False), "deterministic"),
    ],
)
def test_each_global_setting_misses_with_its_reason(context, reason):
    check = guard_for()
    with context():
        assert reason in check((), {})
    assert check((), {}) == ()


def test_a_default_device_that_was_set_all_along_hits():
    with torch.device("cpu"):
        assert guard_for()((), {}) == ()


def test_precision_may_loosen_but_not_tighten():
    contract = Contract.of((), {}, "cpu")
    loose = guard(replace(contract, precision=Precision(tf32_matmul=True)), lambda: False)
    strict = guard(contract, lambda: False)
    assert "TF32" in loose((), {})
    matmul = torch.backends.cuda.matmul
    with setting(lambda value: setattr(matmul, "fp32_precision", value), "tf32", matmul.fp32_precision):
        assert loose((), {}) == strict((), {}) == ()


def test_respelling_follows_the_example():
    def model(a, b=2, *rest, c=None, **extra): ...

    respell = Spelling(model, Contract.of((1, 2), {"z": 0, "c": None}, "cpu").arguments)
    assert respell((), {"a": 5, "z": 7}) == ((5, 2), {"z": 7, "c": None})
    assert respell((5, 6, 7), {"z": 7}) == ((5, 6, 7), {"z": 7, "c": None})
    assert respell((5,), {"y": 7}) is None
    assert respell((), {"z": 7}) is None
