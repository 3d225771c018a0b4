"""Bundles with binaries, in processes as bare as a server's."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import served_bundle
import torch
from served_bundle import example, make

import burnish
from burnish import BurnishError
from burnish.core.device import Device
from burnish.judge import bubblewrap
from burnish.runtime import bundle, cpp, processor, threads
from burnish.runtime.recipe import Baseline

needs_bubblewrap = pytest.mark.skipif(bool(bubblewrap.obstacle()), reason="a read-only machine needs bubblewrap")
needs_levels = pytest.mark.skipif(len(processor.targets(Device.of("cpu").arch)) < 2, reason="has no portable target")


@pytest.fixture(scope="module")
def originals(tmp_path_factory, tuned):
    folder = tmp_path_factory.mktemp("shipped")
    for name in ("frozen", "live"):
        tuned(make(), example(), frozen=name == "frozen").save(folder / name, binaries=True)
    return folder


@pytest.fixture
def saved(originals, tmp_path):
    return shutil.copytree(originals / "frozen", tmp_path / "bundle")


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "")
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(cpp, "_carried", {})


def serve(folder, *wrapper, **environment):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "BURNISH_HOME": "/dev/null/none"} | environment
    command = [*map(str, wrapper), sys.executable, served_bundle.__file__, folder]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def read_only(*more):
    return shutil.which("bwrap"), "--ro-bind", "/", "/", "--proc", "/proc", "--dev", "/dev", *more


def with_binaries(folder, how):
    bundle.update(folder, lambda: [replace(each, binaries=how(each.binaries)) for each in bundle.entries(folder)])


@needs_bubblewrap
@pytest.mark.parametrize("name", ["frozen", "live"])
def test_it_serves_forked_workers_with_no_compiler_on_a_read_only_machine(originals, name):
    no_shared_memory = ("--remount-ro", "/dev") * (name == "frozen")  # which only Dynamo needs
    seen = serve(originals / name, *read_only(*no_shared_memory), PATH="", CXX="")
    assert seen["is right"] and not seen["imported"] and seen["threads asked for"] == 4
    assert seen["threads of workers"] == [min(4, threads.allowed())] * 2


@needs_bubblewrap
@needs_levels
def test_on_another_processor_under_a_quota_it_is_checked_and_keeps_to_one_thread(saved, tmp_path):
    with_binaries(saved, lambda all: [replace(all[0], needs=(*all[0].needs, "avx1024")), *all[1:]])
    (groups := tmp_path / "groups" / "cpu").mkdir(parents=True)
    (groups.parent / "cpu.max").write_text("150000 100000\n")
    (groups / "cpu.cfs_quota_us").write_text("150000\n")
    (groups / "cpu.cfs_period_us").write_text("100000\n")
    seen = serve(saved, *read_only("--ro-bind", groups.parent, "/sys/fs/cgroup"), PATH="", CXX="")
    assert seen["is right"] and seen["imported"] == ["judge"] and seen["threads of workers"] == [1, 1]
    assert "binaries for" in seen["notes"][-1] and "passed" in seen["notes"][-1]


def test_on_one_core_and_with_no_cache_it_builds_from_source(saved, tmp_path):
    with_binaries(saved, lambda all: ())
    (temporary := tmp_path / "temporary").mkdir()
    seen = serve(saved, "taskset", "-c", min(os.sched_getaffinity(0)), TMPDIR=str(temporary))
    assert seen["is right"] and seen["threads of workers"] == [1, 1] and not list(temporary.glob("burnish*"))


@needs_levels
def test_a_binary_for_instructions_that_are_lacking_is_never_loaded(saved, no_compiler, monkeypatch):
    features = processor.features() - {"fma", "asimd"}
    monkeypatch.setattr(processor, "features", lambda: features)
    monkeypatch.setattr(cpp, "carry", None)
    with pytest.raises(BurnishError, match=r"No C\+\+ compiler.* for native need a processor with (fma|asimd)\."):
        burnish.load(saved, make())


@needs_levels
def test_an_option_in_cxx_adds_no_instruction_to_a_portable_build(monkeypatch):
    monkeypatch.setenv("CXX", f"{cpp.compiler().command[0]} -mavx512f")
    assert "-mavx512f" in cpp.compiler().command and "-mavx512f" not in cpp.compiler("x86-64-v3").command


def test_a_changed_binary_is_refused(saved):
    with next(saved.glob("binaries/0/*")).open("ab") as file:
        file.write(b"\r\n")
    with pytest.raises(BurnishError, match=r"\.so has changed"):
        burnish.load(saved, make())


def test_binaries_that_do_not_load_give_way_to_the_compiler(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(cpp, "_carried", {})
    (junk := tmp_path / "junk").write_text("for another C library")
    with_binaries(saved, lambda all: [replace(each, files=dict.fromkeys(each.files, junk)) for each in all])
    model, x = make(), example()
    torch.testing.assert_close(burnish.load(saved, model)(x), model(x))
    monkeypatch.setenv("CXX", "absent")
    with pytest.raises(BurnishError, match="for native did not load"):
        burnish.load(saved, model)


def test_without_binaries_or_a_compiler_the_remedy_is_named(saved, no_compiler):
    with_binaries(saved, lambda all: ())
    with pytest.raises(BurnishError, match="saved with binaries"):
        burnish.load(saved, make())


def test_what_was_loaded_is_saved_with_its_binaries_while_they_last(saved, tmp_path):
    def binaries(folder):
        (entry,) = bundle.entries(folder)
        return {(each.target, name): file.read_bytes() for each in entry.binaries for name, file in each.files.items()}

    loaded, carried = burnish.load(saved, make()), binaries(saved)
    for folder in (saved, tmp_path / "copy"):
        loaded.save(folder)
        assert binaries(folder) == carried != {}
    shutil.rmtree(saved)
    with pytest.warns(UserWarning, match="binaries for native.* are not saved"):
        loaded.save(saved)
    assert not binaries(saved)


def test_what_inductor_builds_cannot_be_carried(saved):
    recipe, report = bundle.read(saved)
    bundle.write(saved, replace(recipe, graphs={}, export=None, baseline=Baseline()), report)
    with pytest.raises(BurnishError, match=r"torch\.compile won the race"):
        burnish.load(saved, make()).save(saved, binaries=True)
    assert bundle.read(saved)[0].baseline
