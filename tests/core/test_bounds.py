import os
from pathlib import Path

import pytest
import torch
from old_bundles import unpacked

import burnish
from burnish import runtime
from burnish.core import bounds, files
from burnish.core.bounds import TooLarge
from burnish.exchange.folder import read_task
from burnish.runtime import bundle


def test_a_model_is_stopped_at_the_first_operator_too_many(monkeypatch):
    monkeypatch.setattr(bounds, "MOST_OPERATORS", 50)
    monkeypatch.setattr(runtime, "missing_toolchain", lambda device: "There is no compiler.")

    def model(x, turns):
        for _ in range(turns):
            x = x.sin()
        return x

    with pytest.raises(TooLarge, match="more than 50 operators"):
        burnish.optimize(model, (torch.ones(2), 10**15))
    with pytest.warns(burnish.FallbackWarning, match="no compiler"):
        burnish.optimize(model, (torch.ones(2), 50), frozen=True, force=True)


def test_source_is_read_up_to_its_limit(tmp_path):
    (file := tmp_path / "solution.py").write_bytes(b"#" * (bounds.SOURCE_MIB << 20))
    assert len(files.read(file)) == bounds.SOURCE_MIB << 20
    os.truncate(file, 1 << 40)
    for path in (file, Path("/dev/zero")):
        with pytest.raises(TooLarge, match="larger than 4 MiB"):
            files.read(path)
    with pytest.raises(TooLarge, match=r"solution\.py is larger"):
        burnish.check(torch.sin, file, (torch.ones(2),))


@pytest.mark.parametrize(
    ("name", "read"), [("manifest.json", bundle.read), ("report.json", bundle.read), ("task.json", read_task)]
)
def test_a_huge_manifest_is_refused_unread(tmp_path, name, read):
    (unpacked(4, tmp_path) / name).touch()
    os.truncate(tmp_path / name, 1 << 40)
    with pytest.raises(TooLarge, match=f"{name} is larger than 256 MiB"):
        read(tmp_path)


def test_a_bundle_that_could_not_be_read_is_not_written(tmp_path, monkeypatch):
    contents = bundle.read(folder := unpacked(4, tmp_path / "bundle"))
    with monkeypatch.context() as patch, pytest.raises(TooLarge):
        patch.setattr(bundle, "MANIFEST_MIB", 0)
        bundle.write(tmp_path / "new", *contents)
    assert list(tmp_path.iterdir()) == [folder]
