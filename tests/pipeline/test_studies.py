"""What a benchmark asks of a run, beyond the race."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from torch import nn

from burnish import pipeline
from burnish.capture.internals import measuring_inside
from burnish.compiler import Compiler
from burnish.pipeline import Options, tuning
from burnish.pipeline.race import UNREWRITTEN

STUDY = Options(0, force=True, studies=True, ablates=True)


@pytest.mark.parametrize("uses_rules", [False, True])
def test_only_a_plan_that_used_a_rewrite_is_searched_and_raced_again(judges, monkeypatch, frozen, uses_rules):
    asked = []

    class Marking(Compiler):
        def __init__(self, rewrites):
            super().__init__(rewrites=False)
            self.marks = {"rewrites": ["a rule"] * (rewrites and uses_rules)}
            asked.append(rewrites)

        def propose(self, problem):
            return [replace(each, settings={**each.settings, **self.marks}) for each in super().propose(problem)]

    monkeypatch.setattr(tuning, "Compiler", Marking)
    x = torch.randn(5 + uses_rules, 24)
    report = pipeline.run(nn.Softmax(1), (x,), None, replace(STUDY, frozen=frozen), judge=judges("cpu")).report
    assert (asked, report.is_rewritten, report.winner) == ([True, False][: 1 + uses_rules], uses_rules, "burnish")
    raced = [each.name for each in report.contenders if each.seconds and each.verdict.passed]
    assert raced == ["eager", *[UNREWRITTEN] * uses_rules, "burnish"]
    (region,) = report.regions
    assert region.default_seconds == region.seconds and report.floor.bytes == 2 * x.nbytes


def test_inductors_measurements_can_be_given_a_scope():
    from torch._inductor.runtime.benchmarking import benchmarker
    from torch._inductor.select_algorithm import AlgorithmSelectorCache

    @contextmanager
    def refusing():
        raise PermissionError
        yield

    before = AlgorithmSelectorCache.benchmark_in_current_process
    with measuring_inside(refusing):
        for measure in (benchmarker.benchmark_gpu, AlgorithmSelectorCache.make_benchmark_fn([], [], None, None)):
            with pytest.raises(PermissionError):
                measure([])
    assert AlgorithmSelectorCache.benchmark_in_current_process == before and "benchmark_gpu" not in vars(benchmarker)
