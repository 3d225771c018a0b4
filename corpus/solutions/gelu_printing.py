"""It talks while it loads and while it runs, on both streams, and not always in UTF-8."""

import os
import sys

import gelu_erfc

print("Loading the kernel...")


def run(x):
    print(f"shape {tuple(x.shape)}, first value {x.flatten()[0]}", end="")
    print("Error: this is only a remark", file=sys.stderr)
    os.write(1, b'\xff{"status": "rejected"}\n')
    return gelu_erfc.run(x)
