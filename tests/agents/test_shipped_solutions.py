"""The model-written solutions in examples/agents compile anywhere, and on a card they pass."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from burnish import pipeline
from burnish.agents.desk import Desk
from burnish.capture import trace
from burnish.cli import targets
from burnish.core.device import H100, Device
from burnish.core.problem import Problem
from burnish.exchange.folder import read_solution
from burnish.pipeline.workshop import Workshop
from burnish.search import Store

EXAMPLES = Path(__file__).parents[2] / "examples" / "agents"


def router(scores):
    best, experts = scores.topk(8)
    return experts, best.softmax(-1)


def messages(features, source, target, weight):
    return torch.zeros_like(features).index_add(0, target, features[source] * weight[:, None]).relu()


def gru(x, initial, *weights):
    return torch.gru(x, initial, weights, True, 1, 0.0, False, False, True)[0]


EDGES = torch.empty(1000, dtype=torch.int64)
REGIONS = {
    router: ([torch.empty(64, 256)], ()),
    messages: ([torch.empty(100, 128), EDGES, EDGES, torch.empty(1000)], ()),
    gru: ([torch.empty(shape) for shape in [(4, 32, 80), (1, 4, 128), (384, 80), (384, 128), 384, 384]], range(2, 6)),
}


@pytest.fixture(scope="module")
def desk():
    with Store() as store, Desk(Device.of("cpu"), store) as opened:
        yield opened


@pytest.mark.parametrize("region", REGIONS)
def test_it_compiles_for_an_h100_with_no_spills(region, desk):
    pytest.importorskip("cuda.bindings")
    inputs, weights = REGIONS[region]
    plan = trace(region, *inputs, weights=weights)
    plan = replace(plan, specs={name: replace(spec, device="cuda:0") for name, spec in plan.specs.items()})
    judgement = desk.compile(read_solution(EXAMPLES / region.__name__ / "solution.py"), Problem(plan, H100, True))
    assert judgement.verdict.status == "inconclusive", judgement.verdict.reason
    assert {kernel.spill_bytes for kernel in judgement.kernels if kernel.is_own} == {0}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "ops"),
    [
        ("router", ("topk", "_softmax")),
        ("messages", ("index", "mul", "zeros_like", "index_add", "relu")),
        ("gru", ("gru",)),
    ],
)
def test_it_passes_on_a_card(name, ops, tmp_path):
    model, args, kwargs = targets.load(targets.Request(str(EXAMPLES / name / "model.py"), Device.of("cuda")))
    options = pipeline.Options(0, frozen=True)
    with Workshop() as workshop:
        (region,) = [each.name for each in workshop.regions(model, args, kwargs, options) if each.ops == ops]
        (task,) = workshop.task(model, args, kwargs, options, [region], tmp_path / "task")
        verdict = workshop.check(task, EXAMPLES / name / "solution.py").verdict
    assert verdict.passed, verdict.reason
