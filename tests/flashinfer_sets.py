"""A small FlashInfer-Bench data set."""

import json

import torch
from safetensors.torch import save_file

REFERENCE = """\
import torch

@torch.no_grad()
def run(table, rows, scale):
    return table[rows.long()] * scale
"""
DEFINITION = {
    "name": "gather_w8",
    "op_type": "gather",
    "axes": {"entries": {"type": "var"}, "picked": {"type": "var"}, "width": {"type": "const", "value": 8}},
    "constraints": ["picked <= entries", "rows.max().item() < table.shape[0]"],
    "inputs": {
        "table": {"shape": ["entries", "width"], "dtype": "bfloat16"},
        "rows": {"shape": ["picked"], "dtype": "int32"},
        "scale": {"shape": None, "dtype": "float32"},
    },
    "outputs": {"out": {"shape": ["picked", "width"], "dtype": "bfloat16"}},
    "reference": REFERENCE,
}


def workload(uuid, entries, definition="gather_w8"):
    inputs = {
        "scale": {"type": "scalar", "value": 2},
        "table": {"type": "random"},
        "rows": {"type": "safetensors", "path": "./blob/rows.safetensors", "tensor_key": "rows"},
    }
    body = {"uuid": uuid, "axes": {"entries": entries, "picked": 3}, "inputs": inputs}
    return {"definition": definition, "solution": None, "workload": body, "evaluation": None}


def write(root):
    """Returns the files of the definition and of its two workloads."""
    definition, workloads = root / "definitions/gather/gather_w8.json", root / "workloads/gather/gather_w8.jsonl"
    for folder in (definition.parent, workloads.parent, root / "blob"):
        folder.mkdir(parents=True)
    definition.write_text(json.dumps(DEFINITION, indent=2))
    records = [workload("ab12-first", 6), workload("other", 9, "gather_w80"), workload("ab34-second", 40)]
    workloads.write_text("".join(json.dumps(record) + "\n" for record in records))
    save_file({"rows": torch.tensor([4, 0, 4], dtype=torch.int32)}, root / "blob/rows.safetensors")
    return definition, workloads
