import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from handmade import Target

from burnish.core.errors import BurnishError
from burnish.core.problem import Candidate
from burnish.core.verdict import Verdict
from burnish.search.store import Attempt, Store

CPP = Target("cpp", "cpu")
FIRST, SECOND = (Candidate(CPP.plan("xw", [CPP.add("x", name, "y")], "y"), "me'); --", {"n": name}) for name in "xw")


def test_attempts_come_back_in_order_and_a_verdict_outlives_a_later_time(tmp_path):
    path = tmp_path / "störe ?#%.sqlite"
    with Store(path) as one, Store(path) as other:
        one.add_attempt("p", Attempt(SECOND, 2.0, Verdict("passed", error=1e-7)))
        one.add_attempt("p", Attempt(FIRST))
        other.add_attempt("p", Attempt(SECOND, 3.0))
        assert one.attempts("p") == [Attempt(SECOND, 3.0, Verdict("passed", error=1e-7)), Attempt(FIRST)]
        assert one.attempts("q") == []


def test_a_search_is_concluded_for_budgets_up_to_its_largest(tmp_path):
    with Store(tmp_path / "store") as store:
        assert not store.has_concluded("s", 0)
        store.conclude("s", 10)
        store.conclude("s", 5)
        assert [store.has_concluded("s", budget) for budget in (0, 10, 11)] == [True, True, False]


def test_many_may_create_and_write_at_once(tmp_path):
    def write(number):
        with Store(tmp_path / "store") as store:
            store.add_attempt(str(number), Attempt(FIRST, 1.0))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(write, range(24)))
    with Store(tmp_path / "store") as store:
        assert all(store.attempts(str(number)) for number in range(24))


def test_a_process_that_dies_loses_nothing(tmp_path):
    script = "import os, sys; sys.path[:0] = sys.argv[2:]; from burnish.search import Store; "
    script += "store = Store(sys.argv[1]); store.conclude('s', 1); os._exit(9)"
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "store", *sys.path]).returncode == 9
    with Store(tmp_path / "store") as store:
        assert store.has_concluded("s", 1)


def execute(path, statement):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(statement)


def foreign(path):
    path.unlink()
    execute(path, "CREATE TABLE diary (entry)")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_text("my notes\n" * 50), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:4096] + b"\xff" * (path.stat().st_size - 4096)), "damaged"),
        (lambda path: execute(path, "UPDATE attempts SET candidate = '{}'"), "damaged"),
        (lambda path: execute(path, "PRAGMA user_version = 2"), "has format 2"),
        (foreign, "not a Burnish store"),
    ],
)
def test_a_bad_store_is_named_and_left_alone(tmp_path, spoil, message):
    path = tmp_path / "store"
    with Store(path) as store:
        store.add_attempt("p", Attempt(FIRST))
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(BurnishError, match=f"{message}.*BURNISH_HOME") as caught, Store(path) as store:
        store.attempts("p")
    assert str(path) in str(caught.value)
    assert path.read_bytes() == before


def test_a_folder_in_the_stores_place_is_named(tmp_path):
    (tmp_path / "store").mkdir()
    with pytest.raises(BurnishError, match="Cannot use the store"):
        Store(tmp_path / "store")
