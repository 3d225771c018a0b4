import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from handmade import CPU

from burnish.core.device import H100, Device
from burnish.core.errors import BurnishError
from burnish.search import helpers, places
from burnish.search.station import Make

A100 = replace(H100, name="NVIDIA A100", arch="sm_80")
TELLS = """
import os, sys
from multiprocessing.connection import Connection
pipe = Connection(int(sys.argv[1]))
pipe.recv()
pipe.send((os.environ["CUDA_VISIBLE_DEVICES"], os.sched_getaffinity(0)))
"""


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def with_cards(*cards, memory=""):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{memory}'")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=f"{index}a-b"))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(Device, "of", lambda name: replace(cards[index := int(name[5:])], index=index))

    return with_cards


@pytest.mark.parametrize(("visible", "seen"), [("", ["0", "2"]), ("5, GPU-a,GPU-b,1", ["5", "GPU-b"])])
def test_each_idle_card_like_the_first_is_seen_alone_by_its_processes(machine, monkeypatch, caplog, visible, seen):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    machine(H100, A100, H100, H100, memory="GPU-0a-b, 9000\nGPU-1a-b, [N/A]\nGPU-2a-b, 4\nGPU-3a-b, 9000")
    told = []
    with helpers(H100, all_gpus=True, ray=None) as found:
        for place in found:
            process = place.start([sys.executable, "-c", TELLS], {})
            process.pipe.send(None)
            told.append(process.pipe.recv())
            process.stop()
    assert [name for name, _ in told] == seen and {place.device for place in found} == {H100}
    assert "cuda:1 is left out: it has NVIDIA A100" in caplog.text
    assert "cuda:3 is left out: its memory is in use" in caplog.text
    assert not told[0][1] & told[1][1] or len(os.sched_getaffinity(0)) == 1


@pytest.mark.parametrize(("cards", "all_gpus"), [([H100], True), ([H100, A100], True), ([H100, H100], False)])
def test_one_card_needs_no_helper(machine, cards, all_gpus):
    machine(*cards)
    with helpers(H100, all_gpus, ray=None) as found:
        assert not found


def test_few_jobs_have_all_the_cores(machine, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    machine(*[H100] * 8)
    monkeypatch.setattr(places, "cores", lambda: 16)
    for jobs, shares in ((1, [16]), (2, [8, 8]), (9, [2] * 8)):
        assert [place.cores for place in places.at_most(jobs, places.local(H100))] == shares


def test_a_search_is_spread_only_from_the_first_card():
    with pytest.raises(BurnishError, match="CUDA_VISIBLE_DEVICES"):
        helpers(replace(H100, index=1), all_gpus=True, ray=None)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, ""),
        ({"device": replace(CPU, cores=99)}, "cores 99"),
        ({"device": A100}, "another kind"),
        ({"pytorch": "1.0"}, "PyTorch 1.0"),
        ({"toolchain": "other"}, "another compiler"),
    ],
)
def test_what_sets_a_node_apart_is_named(change, words):
    difference = replace(Make.of(CPU), **change).difference(Make.of(CPU))
    assert words in difference and bool(difference) == bool(words)
