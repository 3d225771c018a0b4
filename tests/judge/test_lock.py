import fcntl
import os
import tempfile
import threading
import time
from types import SimpleNamespace

import pytest

from burnish.judge import hold, lock, make_way, released, sharing

CARD_BYTES = 2000


@pytest.fixture
def others_may(monkeypatch, tmp_path):
    """What another process could do now."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(lock, "_claims", lock._Claims())
    monkeypatch.setattr(lock, "_card", lambda device: "card")
    monkeypatch.setattr(lock, "_memory", lambda device: CARD_BYTES)
    monkeypatch.setattr(lock, "_drain", lambda device: None)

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


def test_only_small_work_has_company(others_may):
    with sharing("cuda", CARD_BYTES // 20):
        assert others_may() == "share"
        with hold("cuda"):
            assert others_may() == "wait"
        with released("cuda"):
            assert others_may() == "hold"
        assert others_may() == "share"
    with sharing("cuda", CARD_BYTES // 10):
        make_way("cuda")
        assert others_may() == "wait"
    with hold("cuda"), sharing("cuda", 0):
        assert others_may() == "wait"
    assert others_may() == "hold"


def test_a_sharer_makes_way_for_one_who_waits_to_time(others_may):
    events = []

    def timer():
        with hold("cuda"):
            events.append("timed")

    with sharing("cuda", 0):
        (thread := threading.Thread(target=timer)).start()
        while others_may("gate") != "wait":
            time.sleep(0.001)
        events.append("drew")
        make_way("cuda")
        events.append("drew again")
    thread.join()
    assert events == ["drew", "timed", "drew again"]


def test_the_meter_tells_holding_from_waiting_lending_and_sharing(others_may, monkeypatch):
    ticks, flock = [0.0], fcntl.flock
    monkeypatch.setattr(lock, "time", SimpleNamespace(monotonic=lambda: ticks[0]))
    monkeypatch.setattr(lock, "meter", meter := lock._Meter())

    def spend(seconds):
        ticks[0] += seconds

    monkeypatch.setattr(fcntl, "flock", lambda file, way: (spend(50 * (way != fcntl.LOCK_UN)), flock(file, way)))
    with hold("cuda"), hold("cuda"):
        spend(1)
        with released("cuda"), sharing("cuda", 0):
            spend(10)
        spend(2)
    spend(1000)
    assert (meter.held, meter.waited) == (3, 300)
