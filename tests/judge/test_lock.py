import fcntl
import os
import tempfile
import threading
import time
from types import SimpleNamespace

import pytest

from burnish.judge import hold, in_company, lock, released
from burnish.judge.lock import make_way

CARD_BYTES = 2000


@pytest.fixture
def others_may(monkeypatch, tmp_path):
    """What another process could do now."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(lock, "_claims", lock._Claims())
    monkeypatch.setattr(lock, "_card", lambda device: "card")
    monkeypatch.setattr(lock, "_memory", lambda device: CARD_BYTES)
    monkeypatch.setattr(lock, "_drain", lambda device: None)
    monkeypatch.setattr(lock, "_is_sharers_turn", lambda: False)

    def probe(suffix="lock"):
        with (tmp_path / f"burnish-{os.getuid()}-card.{suffix}").open("a") as file:
            for name, way in (("hold", fcntl.LOCK_EX), ("share", fcntl.LOCK_SH)):
                try:
                    fcntl.flock(file, way | fcntl.LOCK_NB)
                    return name
                except BlockingIOError:
                    continue
        return "wait"

    return probe


def test_released_lends_the_card_from_any_depth_and_takes_it_back(others_may):
    with hold("cuda"):
        with hold("cuda"):
            with pytest.raises(KeyError), released("cuda"):
                assert others_may() == "hold"
                with hold("cuda"):
                    assert others_may() == "wait"
                assert others_may() == "hold"
                raise KeyError
            assert others_may() == "wait"
        assert others_may() == "wait"
    assert others_may() == "hold"


def test_released_takes_nothing_outside_a_hold(others_may):
    with released("cuda"):
        pass
    assert others_may() == "hold"


def test_only_a_card_has_a_lock(device):
    with hold(device):
        claim = lock._claims.on(device)
        assert claim is None if device == "cpu" else claim.use is lock._Use.ALONE


@pytest.mark.parametrize(("share", "meanwhile"), [(1 / 20, "share"), (1 / 10, "wait")])
def test_only_small_work_has_company(share, meanwhile, others_may):
    def work():
        with hold("cuda"):
            assert others_may() == "wait"
        with released("cuda"):
            assert others_may() == "hold"
        make_way()
        return others_may()

    with hold("cuda"):
        assert in_company("cuda", share * CARD_BYTES, work, lambda _: False) == meanwhile
        assert others_may() == "wait"
    assert others_may() == "hold"


def test_work_that_lacked_memory_in_company_is_done_once_more_alone(others_may):
    seen = []
    in_company("cuda", 0, lambda: seen.append(others_may()), lambda _: True)
    assert seen == ["share", "wait"]


@pytest.mark.parametrize(("is_its_turn", "waited", "yields"), [(False, 0, True), (True, 0, False), (True, 7, True)])
def test_a_sharer_makes_way_unless_it_is_its_turn_and_the_wait_is_short(
    is_its_turn, waited, yields, others_may, monkeypatch, tmp_path
):
    monkeypatch.setattr(lock, "_is_sharers_turn", lambda: is_its_turn)
    events, gate = [], tmp_path / f"burnish-{os.getuid()}-card.gate"
    gate.touch()
    os.utime(gate, (0, 0))

    def timer():
        with hold("cuda"):
            events.append("timed")

    def work():
        (thread := threading.Thread(target=timer)).start()
        while others_may("gate") != "wait" or not gate.stat().st_mtime:
            time.sleep(0.001)
        monkeypatch.setattr(lock.time, "time", lambda: gate.stat().st_mtime + waited)
        events.append("drew")
        make_way()
        events.append("drew again")
        return thread

    in_company("cuda", 0, work, lambda _: False).join()
    assert events == (["drew", "timed", "drew again"] if yields else ["drew", "drew again", "timed"])


def test_a_sharer_waits_at_a_shut_gate_only_until_its_turn(others_may, monkeypatch, tmp_path):
    turns = [True, False, False]
    monkeypatch.setattr(lock, "_is_sharers_turn", turns.pop)
    with (tmp_path / f"burnish-{os.getuid()}-card.gate").open("a") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        assert in_company("cuda", 0, others_may, lambda _: False) == "share"
    assert not turns


def test_the_meter_tells_holding_from_waiting_lending_and_sharing(others_may, monkeypatch):
    ticks, flock = [0.0], fcntl.flock
    monkeypatch.setattr(lock, "time", SimpleNamespace(monotonic=lambda: ticks[0]))
    monkeypatch.setattr(lock, "meter", meter := lock._Meter())

    def spend(seconds):
        ticks[0] += seconds

    monkeypatch.setattr(fcntl, "flock", lambda file, way: (spend(50 * (way != fcntl.LOCK_UN)), flock(file, way)))
    with hold("cuda"), hold("cuda"):
        spend(1)
        in_company("cuda", 0, lambda: spend(10), lambda _: False)
        spend(2)
    spend(1000)
    assert (meter.held, meter.waited) == (3, 300)
