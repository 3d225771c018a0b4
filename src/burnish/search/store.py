"""One SQLite file of everything that was measured. Each write is committed at once; processes may share it."""

from __future__ import annotations

import json
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from filelock import FileLock

from burnish.core.codec import decode, encode
from burnish.core.errors import BurnishError
from burnish.core.home import home
from burnish.core.problem import Candidate, Problem
from burnish.core.roofline import Ceilings
from burnish.core.verdict import Verdict
from burnish.search.keys import versions
from burnish.search.node import Lesson, Node

T = TypeVar("T")

_APPLICATION = int.from_bytes(b"Burn")
_SECONDS_TO_WAIT = 60
# What makes each format of the one before it.
_MIGRATIONS = (
    f"""
    CREATE TABLE attempts (
        problem TEXT NOT NULL, plan TEXT NOT NULL, seconds REAL, verdict TEXT, candidate TEXT NOT NULL,
        UNIQUE (problem, plan)
    );
    CREATE TABLE searches (search TEXT PRIMARY KEY, budget REAL NOT NULL);
    CREATE TABLE ceilings (device TEXT PRIMARY KEY, ceilings TEXT NOT NULL);
    PRAGMA application_id = {_APPLICATION};
    """,
    """
    CREATE TABLE problems (problem TEXT PRIMARY KEY, definition TEXT NOT NULL);
    CREATE TABLE nodes (number INTEGER PRIMARY KEY, problem TEXT NOT NULL, node TEXT NOT NULL);
    CREATE INDEX nodes_by_problem ON nodes (problem);
    CREATE TABLE lessons (
        number INTEGER PRIMARY KEY, lesson TEXT NOT NULL UNIQUE, shown INTEGER NOT NULL, helped INTEGER NOT NULL
    );
    """,
)
FORMAT = len(_MIGRATIONS)
# Part of no format: a Burnish that does not know this table shares the file all the same.
_USES = "CREATE TABLE IF NOT EXISTS uses (problem TEXT PRIMARY KEY, versions TEXT NOT NULL, time REAL NOT NULL);"


@dataclass(frozen=True)
class Attempt:
    """What is known of one candidate."""

    candidate: Candidate
    seconds: float | None = None  # None when it did not build or run
    verdict: Verdict | None = None  # None until it has failed, or was worth the full check


class Store:
    _way_round = "set BURNISH_HOME to another folder"
    _remedy = f"Move it away, or {_way_round}."

    def __init__(self, path: Path | str | None = None) -> None:
        self.path = Path(path).absolute() if path else home() / "store.sqlite"
        self._moments: dict[str, dict[str, float]] = defaultdict(dict)
        with self._explained(), FileLock(f"{self.path}.lock"):
            found = self._found_format()
            self._connection = self._connect("mode=rwc")
            self._migrate(found)
            self._connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")

    @classmethod
    def copy_of(cls, path: Path | str) -> Self:
        """A private one in the present format, which is gone when it is closed. The file is only read."""
        copy = cls.__new__(cls)
        copy.path, copy._moments = Path(path).resolve(), defaultdict(dict)
        copy._way_round, copy._remedy = "name another store", "Name another store."
        if not copy.path.is_file():
            raise BurnishError(f"{path} is not a file. Name a store, or the folder that holds store.sqlite.")
        with copy._explained():
            copy._connection = sqlite3.connect("", isolation_level=None)
            # SQLite leaves files beside a store that it reads, unless it is told that nobody writes to it.
            changed, is_in_use = copy.path.stat().st_mtime_ns, copy._has("-wal") or copy._has("-journal")
            for mode in ["mode=ro"] if is_in_use else ["immutable=1", "mode=ro"]:
                with closing(copy._connect(mode)) as file:
                    file.backup(copy._connection)
                if copy.path.stat().st_mtime_ns == changed:
                    break
            copy._migrate(copy._format_of(copy._connection))
        return copy

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def attempts(self, problem: str) -> list[Attempt]:
        """In the order in which they were first made."""
        rows = self.query("SELECT candidate, seconds, verdict FROM attempts WHERE problem = ? ORDER BY rowid", problem)
        return [
            Attempt(self.decoded(candidate, Candidate), seconds, verdict and self.decoded(verdict, Verdict))
            for candidate, seconds, verdict in rows
        ]

    def add_attempt(self, problem: str, attempt: Attempt) -> None:
        """A later time replaces an earlier one. A verdict is never erased by a process that had not heard of it."""
        if not self.query("SELECT 1 FROM attempts WHERE problem = ? AND plan = ?", problem, attempt.candidate.plan.key):
            self._moments[problem][attempt.candidate.plan.key] = round(time.time(), 3)
        self.query(
            "INSERT INTO attempts VALUES (?, ?, ?, ?, ?) ON CONFLICT (problem, plan) "
            "DO UPDATE SET seconds = excluded.seconds, verdict = coalesce(excluded.verdict, verdict)",
            problem,
            attempt.candidate.plan.key,
            attempt.seconds,
            attempt.verdict and _dump(attempt.verdict),
            _dump(attempt.candidate),
        )

    def moments(self, problem: str) -> dict[str, float]:
        """By plan, when each attempt was made that is new since the store was opened."""
        return self._moments[problem]

    def searched(self) -> list[str]:
        """The keys that have attempts, the newest first. Those from format 1 are not among `problems`."""
        return [key for (key,) in self.query("SELECT problem FROM attempts GROUP BY problem ORDER BY max(rowid) DESC")]

    def set_times(self, problem: str, seconds: Mapping[str, float]) -> None:
        """Of several plans, by key: all of them or none."""
        rows = [(time, problem, plan) for plan, time in seconds.items()]
        with self.transaction():
            self._connection.executemany("UPDATE attempts SET seconds = ? WHERE problem = ? AND plan = ?", rows)

    def has_concluded(self, search: str, budget: float) -> bool:
        """Whether this search has run to its end with at least this budget."""
        return bool(self.query("SELECT 1 FROM searches WHERE search = ? AND budget >= ?", search, budget))

    def conclude(self, search: str, budget: float) -> None:
        """Not if its attempts were pruned while it ran."""
        attempts = search.rpartition("/")[0]
        with self.transaction():
            if not attempts or self.query("SELECT 1 FROM uses WHERE problem = ?", attempts):
                self.query(
                    "INSERT INTO searches VALUES (?, ?) "
                    "ON CONFLICT (search) DO UPDATE SET budget = max(budget, excluded.budget)",
                    search,
                    budget,
                )

    def ceilings(self, device: str) -> Ceilings | None:
        rows = self.query("SELECT ceilings FROM ceilings WHERE device = ?", device)
        return self.decoded(rows[0][0], Ceilings) if rows else None

    def add_ceilings(self, device: str, ceilings: Ceilings) -> None:
        self.query("INSERT OR REPLACE INTO ceilings VALUES (?, ?)", device, _dump(ceilings))

    def add_problem(self, key: str, problem: Problem) -> None:
        """Says which problem the attempts or the nodes under a key are for, and that they are in use."""
        use = key, versions(), time.time()
        with self.transaction():
            self.query("INSERT OR IGNORE INTO problems VALUES (?, ?)", key, _dump(problem))
            self.query("INSERT OR REPLACE INTO uses VALUES (?, ?, ?)", *use)

    def problems(self, having: Literal["attempts", "nodes"]) -> Iterator[tuple[str, Problem]]:
        """With their keys, the newest first."""
        keys = {"attempts": "SELECT problem FROM attempts", "nodes": "SELECT problem FROM nodes"}[having]
        rows = self.query(f"SELECT problem, definition FROM problems WHERE problem IN ({keys}) ORDER BY rowid DESC")
        return self._readable(rows, Problem)

    def nodes(self, problem: Problem) -> list[Node]:
        """Oldest first. Unlike attempts, they outlive the versions of Burnish and of PyTorch."""
        return self.nodes_under(problem.key)

    def nodes_under(self, key: str) -> list[Node]:
        rows = self.query("SELECT number, node FROM nodes WHERE problem = ? ORDER BY number", key)
        return [replace(node, number=number) for number, node in self._readable(rows, Node)]

    def add_node(self, problem: Problem, node: Node) -> Node:
        """Returns it with its number."""
        self.add_problem(problem.key, problem)
        return self.add_node_under(problem.key, node)

    def add_node_under(self, key: str, node: Node) -> Node:
        self.query("INSERT INTO nodes VALUES (NULL, ?, ?)", key, _dump(node))
        return replace(node, number=self.query("SELECT last_insert_rowid()")[0][0])

    def revise_node(self, node: Node) -> None:
        self.query("UPDATE nodes SET node = ? WHERE number = ?", _dump(node), node.number)

    def lessons(self) -> list[Lesson]:
        return [
            replace(self.decoded(lesson, Lesson), number=number, shown=shown, helped=helped)
            for number, lesson, shown, helped in self.query("SELECT * FROM lessons ORDER BY number")
        ]

    def add_lesson(self, lesson: Lesson) -> None:
        """One that is known already keeps its record."""
        self.query("INSERT OR IGNORE INTO lessons VALUES (NULL, ?, 0, 0)", _dump(lesson))

    def credit_lesson(self, number: int, has_helped: bool) -> None:
        self.query("UPDATE lessons SET shown = shown + 1, helped = helped + ? WHERE number = ?", has_helped, number)

    def query(self, statement: str, *parameters: object) -> list[Any]:
        with self._explained():
            return self._connection.execute(statement, parameters).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All of it or none, with no other writer in between."""
        with self._explained(), self._connection as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield

    def decoded(self, text: str, kind: type[T]) -> T:
        try:
            return decode(json.loads(text), kind)
        except (BurnishError, TypeError, ValueError):
            raise self._damaged(f"a {kind.__name__} in it cannot be read") from None

    def _connect(self, mode: str) -> sqlite3.Connection:
        return sqlite3.connect(f"{self.path.as_uri()}?{mode}", timeout=_SECONDS_TO_WAIT, isolation_level=None, uri=True)

    def _has(self, suffix: str) -> bool:
        return Path(f"{self.path}{suffix}").exists()

    def _migrate(self, found: int) -> None:
        if missing := "".join(_MIGRATIONS[found:]):
            with self._connection as connection:  # which rolls back one that fails half-way
                connection.executescript(f"BEGIN IMMEDIATE; {missing} PRAGMA user_version = {FORMAT}; COMMIT;")
        self._connection.execute(_USES)

    def _found_format(self) -> int:
        """0 for a blank file. It is opened for reading only until it is known to be ours, and sound."""
        if self.path.exists() and self._has("-journal"):  # of a process that was killed: only a writer can undo it
            with closing(self._connect("mode=rw")) as file:
                file.execute("PRAGMA user_version")
        if not self.path.exists() or self.path.stat().st_size == 0:
            return 0
        with closing(self._connect("mode=ro")) as file:
            return self._format_of(file)

    def _format_of(self, file: sqlite3.Connection) -> int:
        application, version, health = (
            file.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("application_id", "user_version", "quick_check(1)")
        )
        if application != _APPLICATION:
            raise BurnishError(f"{self.path} is not a Burnish store. {self._remedy}")
        if not 1 <= version <= FORMAT:
            raise BurnishError(
                f"The store {self.path} has format {version}, and this Burnish reads up to {FORMAT}. "
                f"Use the Burnish that wrote it, or {self._way_round}."
            )
        if health != "ok":
            raise self._damaged(" ".join(health.split()))
        return version

    def _readable(self, rows: list[Any], kind: type[T]) -> Iterator[tuple[Any, T]]:
        """One row that cannot be read must not cost the solutions in all the others."""
        for key, text in rows:
            with suppress(BurnishError):
                value = self.decoded(text, kind)
                yield key, value

    def _damaged(self, fault: object) -> BurnishError:
        return BurnishError(f"The store {self.path} is damaged ({fault}). {self._remedy}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise BurnishError(
                f"Cannot use the store {self.path}: {error}. "
                f"Check its permissions and the free space, or {self._way_round}."
            ) from None
        except sqlite3.DatabaseError as error:
            raise self._damaged(error) from None


def _dump(value: object) -> str:
    return json.dumps(encode(value), allow_nan=False, separators=(",", ":"))
