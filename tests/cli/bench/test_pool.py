import os
import sys
from pathlib import Path

import pytest

from burnish.cli.bench.job import Job
from burnish.cli.bench.pool import Limits, Pool
from burnish.pipeline import Options

COMMAND = [sys.executable, Path(__file__).with_name("scripted_worker.py")]


def run(pool, folder, needs):
    results = list(pool.run([Job(name, folder, str(memory), Options()) for name, memory in needs.items()]))
    assert sorted(result.problem for result in results) == sorted(needs)
    return {result.problem: result for result in results}


def test_problems_overlap_as_far_as_memory_allows(tmp_path):
    needs = {"too large": 50, "meets": 7, "meets greedy": 7, "large": 9, "also large": 9, "small": 1}
    with Pool(COMMAND, Limits(workers=2, memory=10, seconds=120)) as pool:
        results = run(pool, tmp_path, needs)
    assert results["meets"].notes == ("meets greedy",)
    assert results["meets greedy"].notes == (), "it ran out of memory in company, so it ran again alone"
    assert results["too large"].notes == ()
    assert list(results)[-2:] == ["too large", "meets greedy"], "those that run alone hold nobody up"
    assert results["too large"].kernels == results["meets greedy"].kernels, "and have one worker"
    assert "also large" not in results["large"].notes
    workers = {result.kernels for result in results.values()}
    assert len(workers) == 2
    for pid in workers:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_worker_that_dies_costs_one_problem(tmp_path):
    with Pool(COMMAND, Limits(workers=1, memory=10, seconds=120)) as pool:
        results = run(pool, tmp_path, {"dies": 1, "fine": 1})
    assert "its last words" in results["dies"].failure
    assert not results["fine"].failure


def test_the_jobs_of_a_problem_stay_with_one_worker_while_it_lives(tmp_path):
    names = ["a", "b", "dies", "a", "dies", "b", "a"]
    with Pool(COMMAND, Limits(workers=2, memory=10, seconds=120)) as pool:
        results = list(pool.run([Job(name, tmp_path, "1", Options()) for name in names]))
    assert sorted(result.problem for result in results) == sorted(names)
    assert [result.problem for result in results if result.failure] == ["dies", "dies"]
    assert len({(result.problem, result.kernels) for result in results if not result.failure}) == 2


def test_a_worker_that_hangs_is_stopped(tmp_path):
    with Pool(COMMAND, Limits(workers=1, memory=10, seconds=0.5)) as pool:
        assert "--timeout" in run(pool, tmp_path, {"hangs": 1})["hangs"].failure
