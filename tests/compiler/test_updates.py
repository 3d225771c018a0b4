"""`index_copy`, which stores only the new slices."""

import pytest
import torch
from compiling import TARGETS, check, compiled, left_to_pytorch, placed, run

from burnish.capture import trace
from burnish.core.plan import Launch
from burnish.runtime.reuse import in_place, written_back


def operands():
    return [torch.randn(2, 9, 6), torch.tensor([7, 0, 3]), torch.randn(2, 3, 6)]


def kept(cache, places, new):
    return cache.index_copy_(1, places, new.exp()).sum(1)


def kept_after_a_look(cache, places, new):
    before = cache * 2
    return cache.index_copy_(1, places, new).sum(1), before.cumsum(1)


def copies(plan):
    steps = in_place(plan).steps
    return sum(new != old for step in steps if isinstance(step, Launch) for new, old in step.resumed)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "function",
    [
        lambda x, places, new: x.index_copy(1, places, new),
        lambda x, places, new: (x + 1).index_copy(-2, places, new.sin()) * 3,
        lambda x, places, new: x.index_copy(1, places, x[:, 2:5] + new),
        lambda x, places, new: x.mT.index_copy(2, places, new.mT).index_copy(2, places + 1, -new.mT),
        lambda x, places, new: (x.index_copy(1, places, new), x.index_copy(1, places[1:], new[:, :2]), x.sum()),
    ],
    ids=["plain", "computed", "from itself", "transposed and twice", "two of one"],
)
def test_a_copy_with_new_slices(function, target):
    tensors = placed(operands(), target)
    before = tensors[0].clone()
    assert not left_to_pytorch(check(function, tensors, target))
    assert torch.equal(tensors[0], before)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("function", [kept, kept_after_a_look])
@pytest.mark.parametrize("is_aligned", [True, False])
def test_an_input_that_keeps_its_update_is_written_in_place(function, is_aligned, target):
    tensors = placed(operands(), target)
    plan, expected = compiled(function, tensors, target), [each.clone() for each in tensors]
    if not is_aligned:
        tensors[0] = tensors[0].new_empty(109)[1:].view(2, 9, 6).copy_(tensors[0])
    version, results = tensors[0]._version, run(plan, tensors, target)
    wanted = function(*expected)
    torch.testing.assert_close(results, wanted if isinstance(wanted, tuple) else (wanted,))
    torch.testing.assert_close(tensors, expected)
    assert tensors[0]._version > version and (function is not kept or copies(plan) == 0)


def test_an_input_that_is_read_afterwards_is_not():
    def both(cache, places, new):
        updated = cache.index_copy(1, places, new)
        difference = (updated.sum(1, keepdim=True).sort()[0] - cache).sum()
        cache.copy_(updated)
        return difference

    tensors = operands()
    plan, expected = compiled(both, tensors, "cpp"), [each.clone() for each in tensors]
    torch.testing.assert_close([*run(plan, tensors, "cpp"), *tensors], [both(*expected), *expected])
    assert copies(plan) == 1


def test_a_place_out_of_range_raises():
    tensors = operands()
    plan = compiled(kept, tensors, "cpp")
    with pytest.raises(IndexError):
        run(plan, [tensors[0], torch.tensor([1, 9, 2]), tensors[2]], "cpp")


def test_only_an_update_that_the_reference_makes_is_timed_in_place():
    def update(x, places, new):
        return x.index_copy(1, places, new)

    tensors = operands()
    plan = compiled(update, tensors, "cpp")
    assert copies(plan) == 1 and copies(written_back(plan, trace(update, *tensors))) == 0
    assert written_back(plan, trace(lambda x, places, new: x + new.sum(), *tensors)) is plan


@pytest.mark.parametrize("target", TARGETS)
def test_places_that_come_from_the_base(target):
    check(lambda order: order.index_copy(0, order, torch.arange(64, device=order.device)), [torch.randperm(64)], target)
