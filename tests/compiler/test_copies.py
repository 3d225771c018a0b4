import pytest
import torch
from compiling import check, run, traced

from burnish.core.plan import op_names

SHAPE = (2, 5, 3, 8)


def there_and_back(x, shown=0):
    by_heads = x.exp().transpose(1, 2)
    chosen = by_heads.where(torch.arange(5)[:, None] >= shown, 0)
    return chosen.contiguous().permute(0, 2, 1, 3).contiguous()


def names(function):
    check(function, [torch.randn(SHAPE)], "cpp")
    return op_names(traced(function, [torch.randn(SHAPE)], "cpp"))


def test_a_value_that_comes_back_to_its_layout_is_not_copied():
    assert names(lambda x: there_and_back(x).flatten(2).sin()) == ("exp", "sin")


def test_a_choice_that_hides_something_stays():
    assert "where" in names(lambda x: there_and_back(x, shown=1).sin())


def test_a_copy_into_a_third_layout_stays():
    assert "clone" in names(lambda x: x.exp().transpose(1, 2).contiguous().transpose(0, 1).contiguous().view(-1).sin())


@pytest.mark.parametrize("view", [torch.flatten, torch.Tensor.contiguous])
def test_results_keep_memory_of_their_own(view):
    def function(x):
        return (y := x.exp()), view(y.transpose(1, 2).contiguous().transpose(1, 2).contiguous())

    one, other = run(traced(function, [x := torch.randn(SHAPE)], "cpp"), [x], "cpp")
    assert one.data_ptr() != other.data_ptr()


def test_a_choice_that_is_a_result_needs_no_condition():
    assert names(lambda x: x.exp().where(torch.arange(8) >= 0, 0)) == ("exp", "clone")


def test_a_copy_of_a_part_starts_where_a_wider_type_can():
    def function(x):
        return torch.view_as_complex(x.exp()[1:].view(4, 2).clone().clone()).abs()

    x = torch.randn(9)
    torch.testing.assert_close(run(traced(function, [x], "cpp"), [x], "cpp")[0], function(x))
