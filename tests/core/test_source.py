import ast

import pytest
import torch
from handmade import Target, call

from burnish.core import source
from burnish.core.errors import BurnishError


def test_a_plan_shows_as_python_with_a_line_for_each_step():
    target = Target("triton", "cpu")
    steps = [target.add("x", "w", "a"), call("softmax.int", "a", -1, to="b", dtype=torch.float32)]
    text = source.show(target.plan("xw", steps, "b", "w"))
    statements = [ast.unparse(statement) for statement in ast.parse(text).body[0].body]
    assert statements == ["a = add[1](x, w)", "b = aten.softmax.int(a, -1, dtype=torch.float32)", "return (b,)"]
    assert "w,  # float32[4, 8], weight" in text


def test_sizes_are_arithmetic_over_known_symbols():
    assert eval(source.size("-(-n // 4) * 2 + n % 3", {"n": "s0"}), {"s0": 10}) == 7


@pytest.mark.parametrize("text", ["m", "n.real", "print(n)", "n ** 2", "1.5", "n +", "'n'", "n; n", None])
def test_anything_else_is_not_a_size(text):
    with pytest.raises(BurnishError, match="is not a size"):
        source.size(text, {"n": "s0"})


@pytest.mark.parametrize(
    "value", [float("-inf"), float("nan"), -0.0, 1j, "')\nprint('", (1,), (), torch.device("cpu"), torch.channels_last]
)
def test_a_literal_evaluates_to_its_value(value):
    assert repr(eval(source.literal(value, str))) == repr(value)


def test_an_object_is_not_a_literal():
    with pytest.raises(BurnishError, match="cannot be the argument"):
        source.literal(object(), str)


def test_keywords_that_python_could_not_parse_stay_text():
    keywords = {"from": 1, "a=print()": 2, "plain": 3}
    assert eval(f"dict({source.arguments(call('any.default', **keywords), str)})") == keywords
