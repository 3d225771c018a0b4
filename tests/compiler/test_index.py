from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.compiler.ir.index import Axis, Index, flatten, unflatten
from burnish.compiler.ir.node import rewrite
from burnish.core.plan import Symbol

EXTENTS = (4, 6, 5)
AXES = [Axis((number,), Index.of(extent)) for number, extent in enumerate(EXTENTS)]
BATCH = Symbol("batch", 2, 1000, 8)

formulas = st.recursive(
    st.sampled_from("abc") | st.integers(-7, 30).map(lambda number: f"(a * 0 + {number})"),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+-"), inner)
        | st.builds(
            "({} {} {})".format, inner, st.sampled_from(["*", "//", "%"]), st.sampled_from([2, 3, 4, 6, 12, 24])
        )
    ),
    max_leaves=6,
)


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(formulas)
def test_simplifying_keeps_the_value_and_the_bounds_hold(formula):
    index = eval(formula, dict(zip("abc", map(Index.of, AXES), strict=True)))
    printed = compile(str(index), "index", "eval")
    for point in product(*map(range, EXTENTS)):
        expected = eval(formula, dict(zip("abc", point, strict=True)))
        assert eval(printed, dict(zip(map(str, AXES), point, strict=True))) == expected
        assert index.low <= expected <= index.high


def test_a_reshape_and_its_inverse_cancel_with_symbolic_sizes():
    shape = [Index.parse(size, [BATCH]) for size in (3, "batch", 64)]
    at = tuple(Index.of(Axis((number,), extent)) for number, extent in enumerate(shape))
    assert unflatten(flatten(at, shape), shape) == at
    flat = Index.of(Axis((9,), Index.parse("192*batch", [BATCH])))
    assert flatten(unflatten(flat, shape), shape) is flat


def test_substituting_a_split_takes_the_divisions_out():
    whole, outer, inner = (Axis((n,), Index.of(extent)) for n, extent in enumerate((24, 4, 6)))
    index = Index.of(whole) // 6 * 100 + Index.of(whole) % 6
    assert rewrite(index, {whole: Index.of(outer) * 6 + inner}.get) is Index.of(outer) * 100 + inner
