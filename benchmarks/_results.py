"""A benchmark's file of results, which is saved after each one so that a run can go on from it."""

import json
import sys
from importlib.metadata import version
from pathlib import Path

from burnish import pipeline
from burnish.core.device import Device


class Results(dict):
    """By name. A file that was measured on another device, or with other settings or versions, is left alone."""

    def __init__(self, path: Path | None, suite: str, device: Device, settings: dict, packages: list[str]) -> None:
        self._path = path or Path(__file__).parent / "results" / f"{device.kind}-{suite}.json"
        versions = pipeline.versions() | {package: version(package) for package in packages}
        self._terms = {"suite": suite, "device": device.name, "versions": versions, "settings": settings}
        if self._path.exists():
            saved = json.loads(self._path.read_text())
            if other := [key for key, value in self._terms.items() if saved.get(key) != value]:
                sys.exit(f"{self._path} differs from this run in its {other[0]}. Remove it, or give another --out.")
            self.update(saved["results"])

    def add(self, name: str, result: dict) -> None:
        self[name] = result
        command = f"python benchmarks/{Path(sys.argv[0]).name}"
        draft = self._path.with_suffix(".part")
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps({"command": command, **self._terms, "results": self}, indent=1) + "\n")
        draft.replace(self._path)
