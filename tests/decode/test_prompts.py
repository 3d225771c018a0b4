from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.decode.prompts import passes


def sizes(*arguments):
    return [(part.rows.stop - part.rows.start, part.slots.stop - part.slots.start) for part in passes(*arguments)]


def test_short_prompts_are_read_together_and_long_ones_apart():
    assert sizes([0] * 16, 128, 2048, 16) == [(16, 128)]
    assert sizes([0] * 3, 2048, 2048, 16) == [(1, 2048)] * 3


def test_a_long_prompt_does_not_have_the_others_padding_read():
    assert sizes([0, 1990, 1995], 2000, 2048, 16) == [(1, 2000), (1, 10), (1, 5)]


def test_a_plan_for_one_row_gets_one():
    assert sizes([0, 1], 4, 2048, 1) == [(1, 4), (1, 3)]


@settings(derandomize=True, max_examples=200)
@given(st.lists(st.integers(1, 90), min_size=1, max_size=9), st.integers(2, 64), st.integers(1, 9))
def test_each_real_token_is_read_once_and_in_order(lengths, chunk, most_rows):
    length, rows = max(lengths), range(len(lengths))
    parts = passes([length - each for each in lengths], length, chunk, most_rows)
    assert all(0 < part.tokens <= chunk and len(rows[part.rows]) <= most_rows for part in parts)
    assert [row for part in parts if part.slots.stop == length for row in rows[part.rows]] == [*rows]
    for row, own in enumerate(lengths):
        read = [slot for part in parts if row in rows[part.rows] for slot in range(length)[part.slots]]
        assert read == [*range(read[0], length)] and len(read) >= own
