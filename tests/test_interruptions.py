"""Writers of the store and of a bundle are killed, or find the disk full. Whole runs: benchmarks/interruptions.py."""

import errno
import os
import random
import signal
import threading
import time
from dataclasses import replace
from itertools import count

import pytest
from old_bundles import unpacked

from burnish.core import folders
from burnish.core.errors import BurnishError
from burnish.core.problem import Candidate
from burnish.runtime import bundle
from burnish.search.store import Attempt, Store

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture(params=["exchanging", "renaming"])
def folder(request, tmp_path, monkeypatch):
    if request.param == "renaming":  # as on NFS
        monkeypatch.setattr(folders, "_exchanged", lambda a, b: False)
    return unpacked(4, tmp_path / "out" / "bundle")


def numbered(entry, number):
    return replace(entry, report=replace(entry.report, search_seconds=float(number)))


def killed(work, seconds):
    """Runs `work` in a child, from which it may hear numbers. Returns the last, or -1."""
    ours, theirs = os.pipe()
    if not (child := os.fork()):
        try:
            work(lambda number: os.write(theirs, b" %d" % number))
        finally:
            os._exit(1)
    os.close(theirs)
    with os.fdopen(ours, "rb", buffering=0) as pipe:
        heard = pipe.read(1)
        time.sleep(seconds)
        os.kill(child, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        return int((heard + pipe.readall()).split()[-1])


def test_a_killed_writer_leaves_the_bundle_whole(folder):
    (entry,), moments = bundle.entries(folder), random.Random(0)
    bundle.update(folder, lambda: [numbered(entry, 0)])

    def write(tell):
        for number in count(int(bundle.read(folder)[1].search_seconds)):
            tell(number)
            bundle.update(folder, lambda number=number: [numbered(entry, number + 1)])

    for _ in range(20):
        saved = killed(write, moments.uniform(0, 0.1))
        assert bundle.entries(folder) in [(numbered(entry, number),) for number in (saved, saved + 1)]
    bundle.update(folder, lambda: [entry])
    assert list(folder.parent.iterdir()) == [folder]


def test_a_writer_that_is_killed_between_two_renames_loses_nothing(tmp_path):
    before = bundle.entries(folder := unpacked(4, tmp_path / "bundle"))

    def write(tell):
        folders._exchanged, rename = lambda a, b: False, os.rename
        os.rename = lambda *paths: (rename(*paths), tell(0), time.sleep(60))
        bundle.update(folder, lambda: [numbered(before[0], 1)])

    killed(write, 0)
    assert not folder.exists() and bundle.entries(folder) == before
    bundle.update(folder, lambda: bundle.entries(folder))
    assert list(tmp_path.iterdir()) == [folder] and bundle.entries(folder) == before


def test_a_killed_writer_leaves_the_store_whole(tmp_path):
    recipe, moments = bundle.read(unpacked(1, tmp_path / "bundle"))[0], random.Random(0)
    attempt = Attempt(Candidate(recipe.graphs["key"].plan, "someone", {}), 1.0)
    for trial in range(20):
        path = tmp_path / f"{trial}.sqlite"

        def write(tell, path=path):
            for number in count():
                tell(number)
                with Store(path) as store:  # the first makes the file, and each folds its log back in
                    store.add_attempt(str(number), attempt)

        saved = killed(write, moments.uniform(0, 0.2) * moments.random() ** 2)
        with Store(path) as store:
            store.add_attempt("next", attempt)
            assert all(store.attempts(key) == [attempt] for key in (*map(str, range(saved)), "next"))


def test_a_disk_that_fills_at_any_file_leaves_the_earlier_bundle(folder, monkeypatch):
    before, flush, room = bundle.entries(folder), os.fsync, 0

    def flush_or_fail(descriptor):
        if next(flushes) >= room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        flush(descriptor)

    monkeypatch.setattr(os, "fsync", flush_or_fail)
    for room in range(sum(path.is_file() for path in folder.rglob("*"))):  # noqa: B007
        flushes = count()
        with pytest.raises(BurnishError, match="No space left"):
            bundle.update(folder, lambda: [numbered(before[0], 1)])
        assert bundle.entries(folder) == before and list(folder.parent.iterdir()) == [folder]


def test_writers_lose_no_entry_and_a_reader_always_finds_a_whole_bundle(folder):
    (entry,) = bundle.entries(folder)

    def add(name):
        own = replace(entry, recipe=replace(entry.recipe, device=replace(entry.recipe.device, name=name)))
        for _ in range(3):
            bundle.update(folder, lambda: bundle.merged([*bundle.entries(folder), own]))

    writers = [threading.Thread(target=add, args=[name]) for name in "abc"]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        assert bundle.entries(folder)[0] == entry
    assert len(bundle.entries(folder)) == 4
