import os
import sys
from pathlib import Path

import pytest

from burnish.cli.bench.job import Job
from burnish.cli.bench.pool import Limits, Pool
from burnish.core.device import Device
from burnish.core.errors import BurnishError
from burnish.pipeline import Options
from burnish.search.places import Local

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


def cards(names):
    return [Local(Device.of("cpu"), name, {"CARD": name}) for name in names]


def test_each_device_has_its_own_memory_and_its_own_turn_for_what_runs_alone(tmp_path):
    needs = {"meets": 9, "meets too": 9, "pair": 50, "pair too": 50}
    with Pool(COMMAND, Limits(workers=2, memory=10, seconds=120), cards("ab")) as pool:
        results = run(pool, tmp_path, needs)
    assert {results["meets"].winner, results["meets too"].winner} == {"a", "b"}
    assert results["meets"].notes, "they ran at the same time, which one device has no room for"
    assert {results["pair"].winner, results["pair too"].winner} == {"a", "b"}


def test_a_job_whose_worker_is_killed_gets_one_more_try(tmp_path):
    with Pool(COMMAND, Limits(workers=1, memory=10, seconds=120), cards("ab")) as pool:
        results = run(pool, tmp_path, {"killed": 1, "always killed": 1})
    assert not results["killed"].failure
    assert "Killed" in results["always killed"].failure


def test_a_lost_device_gets_no_more_jobs_and_the_loss_of_all_is_said(tmp_path):
    places, found = cards("ab"), []
    jobs = [Job(str(number), tmp_path, "1", Options()) for number in range(8)]
    with Pool(COMMAND, Limits(1, 10, 120), places) as pool, pytest.raises(BurnishError, match="Every node"):
        for result in pool.run(jobs):
            found.append(result.winner)
            places[0].is_lost, places[1].is_lost = True, found.count("b") == 3
    assert sorted(found) == ["a", "b", "b", "b"]
