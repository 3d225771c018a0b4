import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.judge.recomputing import Graph


def training_step(layers):
    """Each layer hands on a narrow value, and saves a wide one for its backward pass."""
    sources, sizes, last = {}, {}, ()
    for at in range(layers):
        sources |= {("wide", at): last, ("narrow", at): [("wide", at), *last]}
        sizes |= {("wide", at): 100, ("narrow", at): 1}
        last = [("narrow", at)]
    for at in reversed(range(layers)):
        sources["back", at], sizes["back", at] = [("wide", at), *last], 1
        last = [("back", at)]
    return Graph(sources, sizes)


@st.composite
def graphs(draw):
    count = draw(st.integers(1, 30))
    sources = {node: draw(st.sets(st.integers(0, node - 1), max_size=3)) if node else set() for node in range(count)}
    return Graph(sources, {node: draw(st.sampled_from([0, 1, 1, 5, 40])) for node in sources})


@settings(derandomize=True, deadline=None, max_examples=200)
@given(graphs(), st.integers(0, 150), st.sets(st.integers(0, 29), max_size=4))
def test_every_step_finds_what_it_reads_and_nothing_is_left(graph, share, once):
    order, held = graph.order(share, once), set()
    for node, released in zip(order, graph.releases(order), strict=True):
        assert held >= graph.sources[node] and node not in held
        held = (held | {node}) - set(released)
    assert not held
    assert list(dict.fromkeys(order)) == list(graph.sources)
    assert all(order.count(node) <= 1 for node in once)


def test_with_room_for_all_nothing_runs_again():
    graph = training_step(8)
    assert graph.order(10**6) == list(graph.sources)
    assert max(graph.holdings(list(graph.sources))) == 802


@pytest.mark.parametrize("layers", [16, 64])
def test_a_deep_step_holds_a_few_layers_and_runs_each_at_most_twice(layers):
    graph = training_step(layers)
    order = graph.order(250)
    assert max(graph.holdings(order)) <= 400 + layers
    assert max(map(order.count, graph.sources)) == 2
