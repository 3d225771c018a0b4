import pytest
import torch
import torch.nn.functional as F

from burnish.capture import trace
from burnish.compiler import assemble, partition
from burnish.core.device import Device
from burnish.core.plan import op_names
from burnish.pipeline.spans import Span, most_gainful, replacing, spans_of
from burnish.runtime import Executable

CPU = Device.of("cpu")


def router(x, w, v):
    weights, experts = (x @ w).softmax(-1).topk(2)
    return (weights / weights.sum(-1, keepdim=True)) @ v, experts.t()


def recurrence(x, w, v):
    h, states = x[0] * 0, []
    for step in range(6):
        states.append(h := (x[step] + h @ w).tanh())
    return torch.stack(states) @ v.repeat(4, 1)


def layers(x, *weights):
    mask = x > 0
    for w in weights:
        x = (x @ w).where(mask, 0)
    return x


def effects(x, w, v):
    y = F.dropout(x.lgamma(), 0.5, training=True).sort().values
    x.add_(1)
    return y.view(-1)


def surveyed(function, shapes=((8, 8), (8, 8), (2, 8))):
    inputs = [torch.randn(shape) for shape in shapes]
    plan = trace(function, *inputs, weights=range(1, len(inputs)))
    parts = partition(plan, CPU)
    return plan, parts, spans_of(plan, parts, CPU), inputs


def offered(spans):
    return {" ".join(op_names(span.region.reference)) for span in spans if span.is_offered}


def test_what_is_not_lowered_is_offered_alone_and_with_its_neighbours():
    found = offered(surveyed(router)[2])
    assert {"topk", "mm _softmax", "mm _softmax topk", "mm _softmax topk sum div mm"} <= found


def test_a_loop_is_offered_whole_and_its_turns_are_not():
    found = offered(surveyed(recurrence)[2])
    assert any(ops.count("tanh") == 6 for ops in found)
    assert all(ops.count("tanh") in (0, 6) for ops in found)


def test_layers_that_share_a_mask_are_no_loop():
    assert "mm scalar_tensor where" in offered(surveyed(layers, [(512, 512)] * 7)[2])  # too wide to chain


def test_no_span_draws_or_writes_to_an_input():
    _, _, spans, _ = surveyed(effects)
    assert {"lgamma", "sort"} <= {op for span in spans for op in op_names(span.region.reference)}
    assert not any(step.has_effects for span in spans for step in span.region.reference.steps)


def test_a_recurrent_layer_without_dropout_is_offered():
    layer = torch.nn.GRU(8, 8)

    def gru(x, *weights):
        return torch.gru(x, x.new_zeros(1, 2, 8), weights, True, 1, 0.0, False, False, False)[0]

    assert "gru" in offered(surveyed(gru, [(5, 2, 8), *(weight.shape for weight in layer.parameters())])[2])


@pytest.mark.parametrize("function", [router, recurrence, effects])
def test_any_span_can_take_the_place_of_its_parts(function):
    plan, parts, spans, inputs = surveyed(function)

    def results(plan):
        torch.manual_seed(1)
        return Executable(plan, CPU)(*(tensor.clone() for tensor in inputs))

    for span in spans:
        rebuilt = assemble(plan, replacing(plan, parts, [span]), {})
        torch.testing.assert_close(results(rebuilt), results(plan), rtol=0, atol=0, check_stride=True)


def test_the_choice_among_overlapping_spans_gains_most():
    whole, left, middle, right = (Span(None, range(*ends), True) for ends in [(0, 6), (0, 2), (1, 4), (3, 6)])
    assert most_gainful([(whole, 4), (left, 2), (middle, 4.5), (right, 3)]) == [left, right]
    assert most_gainful([(whole, 6), (left, 2), (middle, 4.5), (right, 3)]) == [whole]
    assert most_gainful([(left, 1), (middle, 4.5), (right, 3)]) == [middle]


def test_a_constant_does_not_cut_a_span_and_a_broadcast_result_is_not_offered():
    assert "lgamma burnish.literal mul" in offered(surveyed(lambda x: x.lgamma() * torch.tensor([1.0, 2]), [(8, 2)])[2])
    spans = surveyed(lambda x: x.lgamma().expand(3, 8, 2), [(8, 2)])[2]
    assert [span.region.reference.specs[span.region.reference.outputs[0]].shape for span in spans] == [(8, 2)]
