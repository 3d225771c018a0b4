import tempfile
from types import SimpleNamespace

import pytest
from filelock import FileLock, Timeout

from burnish.judge import hold, lock, released


@pytest.fixture
def is_free(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(lock, "_card", lambda device: "card")
    monkeypatch.setattr(lock, "_drain", lambda device: None)
    path = lock._lock("cuda").lock_file

    def probe():
        try:
            with FileLock(path, timeout=0):
                return True
        except Timeout:
            return False

    return probe


def test_released_lends_the_card_from_any_depth_and_takes_it_back(is_free):
    with hold("cuda"):
        with hold("cuda"):
            with pytest.raises(KeyError), released("cuda"):
                assert is_free()
                with hold("cuda"):
                    assert not is_free()
                assert is_free()
                raise KeyError
            assert not is_free()
        assert not is_free()
    assert is_free()


def test_released_takes_nothing_outside_a_hold(is_free):
    with released("cuda"):
        pass
    assert is_free()


def test_only_a_card_has_a_lock(device):
    with hold(device):
        held = lock._lock(device)
        assert held is None if device == "cpu" else held.is_locked


def test_the_meter_tells_holding_from_waiting_and_lending(is_free, monkeypatch):
    ticks = [0.0]
    monkeypatch.setattr(lock, "time", SimpleNamespace(monotonic=lambda: ticks[0]))
    monkeypatch.setattr(lock, "meter", meter := lock._Meter())
    card = lock._lock("cuda")
    acquire = card.acquire

    def spend(seconds):
        ticks[0] += seconds

    monkeypatch.setattr(card, "acquire", lambda **terms: (spend(100 * (not card.is_locked)), acquire(**terms)))
    with hold("cuda"), hold("cuda"):
        spend(1)
        with released("cuda"):
            spend(10)
        spend(2)
    spend(1000)
    assert (meter.held, meter.waited) == (3, 200)
