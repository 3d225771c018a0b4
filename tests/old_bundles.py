"""Bundles as earlier versions wrote them. That of format 4 is for Linear(8, 16) and GELU, with batch=1..8."""

import json
from pathlib import Path


def unpacked(version, folder):
    packed = Path(__file__).parent / "runtime" / f"bundle_format_{version}.json"
    for name, text in json.loads(packed.read_text()).items():
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return folder
