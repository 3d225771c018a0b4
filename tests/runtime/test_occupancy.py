from handmade import Target, call

from burnish.core.problem import Region
from burnish.runtime.occupancy import Room, highest, packed_bytes, rooms

CPP, VALUE = Target("cpp", "cpu"), 4 * 8 * 4


def test_a_view_takes_no_memory_and_keeps_its_source():
    steps = [CPP.add("x", "x", "a"), call("alias.default", "a", to="v"), CPP.add("x", "x", "b"), CPP.add("v", "b", "y")]
    assert highest(CPP.plan("x", steps, "y")) == 3 * VALUE


def test_an_input_counts_only_by_name_and_until_its_last_use():
    plan = CPP.plan("xz", [CPP.add("x", "z", "a"), CPP.add("a", "z", "y")], "y")
    assert [highest(plan, inputs) for inputs in ("", "x", "z")] == [2 * VALUE, 2 * VALUE, 3 * VALUE]


def test_packed_weights_are_what_freezing_would_save():
    plan = CPP.plan("xw", [CPP.add("w", "w", "p"), CPP.add("x", "p", "y")], "y", weights="w")
    assert (packed_bytes([plan]), Room(VALUE).holds(plan), Room(VALUE - 1).holds(plan)) == (VALUE, True, False)


def test_a_region_has_the_room_that_the_values_around_it_leave():
    steps = [CPP.add(*names) for names in ("wwp", "xpa", "aab", "bbc", "acy")]
    plan = CPP.plan("xw", steps, "y", weights="w")
    parts = [Region(plan, tuple(dict.fromkeys(step.reads)), step.writes) for step in steps]
    found = [room for _, room in rooms(plan, parts, 1000)]
    assert found == [Room(1000), Room(1000 - VALUE), Room(1000 - VALUE, (0,)), Room(1000, (0, 1))]
