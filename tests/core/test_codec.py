import json
from dataclasses import replace

import pytest
import torch
from handmade import Target, call
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.core.codec import decode, encode
from burnish.core.errors import BurnishError
from burnish.core.plan import Call, Plan, Ref, Spec, Symbol
from burnish.core.problem import Candidate
from burnish.core.report import Contender, RegionReport, Report
from burnish.core.roofline import Ceilings
from burnish.core.verdict import Speedup, Verdict

CPP = Target("cpp", "cpu")
PLAN = replace(
    CPP.plan(
        "xw",
        [CPP.add("x", "w", "a"), call("sum.dim_IntList", "a", (0,), to="b", dtype=torch.float16)],
        "b",
        "w",
        x=Spec(("n", 8), (8, 1), torch.bfloat16, "cuda:1"),
    ),
    symbols=(Symbol("n", 1, 9, 4),),
)
REGION = RegionReport(("mm",), "model.py:3", 2, ("add",), "", 1e-3, None, 5, ("wrong",))
CONTENDER = Contender("eager", 0.5, Verdict("rejected", "NaN", float("nan"), float("inf"), 2**63))
REPORT = Report(
    "cpu", {"torch": "2"}, True, "eager", (CONTENDER,), None, Speedup(1, 0.5, 2), PLAN.kernels, 0.0, (REGION,), {}, 3.0
)
LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.complex_numbers()
    | st.text()
    | st.builds(Ref, st.text())
    | st.sampled_from([torch.int8, torch.strided, torch.channels_last, torch.device("cuda:2"), torch.device("cpu")])
)
KEYS = st.sampled_from(["a", "$ref", "$dict", 3])
ARGUMENTS = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner))


def through_json(value):
    return decode(json.loads(json.dumps(encode(value), allow_nan=False)), type(value))


@pytest.mark.parametrize(
    "value",
    [PLAN, Candidate(PLAN, "me", {"tile": (1, 2), "order": [0]}), REPORT, Ceilings(1.0, {torch.half: 2.0}, 3.0)],
    ids=lambda value: type(value).__name__,
)
def test_shared_types_come_back_exactly(value):
    assert repr(through_json(value)) == repr(value)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(ARGUMENTS)
def test_any_argument_comes_back_exactly(argument):
    step = Call("aten.any.default", (argument, -0.0), {"key": argument}, ("y",), "model.py:1")
    back = through_json(step)
    assert (repr(back), back.origin) == (repr(step), step.origin)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data.pop("steps"),
        lambda data: data.update(extra=1),
        lambda data: data.update(inputs="xw"),
        lambda data: data.update(specs=[]),
        lambda data: data["specs"]["x"].update(dtype={"$torch": "load"}),
        lambda data: data["specs"]["x"].update(shape=[True]),
        lambda data: data["steps"][0]["kernel"].update(language="sh"),
        lambda data: data["steps"][1].update(args=[{"$eval": "1"}]),
        lambda data: data["steps"][1].update(args=[{"$device": "toaster"}]),
    ],
)
def test_malformed_data_is_refused(damage):
    data = encode(PLAN)
    damage(data)
    with pytest.raises(BurnishError, match="not a valid Plan"):
        decode(data, Plan)


def test_a_tensor_cannot_be_stored():
    with pytest.raises(BurnishError, match="Tensor cannot be stored"):
        encode(Candidate(PLAN, "me", {"table": torch.ones(1)}))
