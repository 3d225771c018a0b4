"""How long `burnish --help` takes, from the start of its process to the end.

    python benchmarks/help_time.py [--runs 21]

An empty Python takes turns with it, for scale. The exit status is 1 if its median is above half a second.
"""

import argparse
import statistics
import subprocess
import sys
import time

TARGET = 0.5
COMMANDS = {
    "python -c pass": ["-c", "pass"],
    "burnish --help": ["-m", "burnish", "--help"],
    "burnish optimize --help": ["-m", "burnish", "optimize", "--help"],
}


def seconds(words: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=21)
    rounds = [list(map(seconds, COMMANDS.values())) for _ in range(max(1, parser.parse_args().runs))]
    times = dict(zip(COMMANDS, zip(*rounds, strict=True), strict=True))
    for name, samples in times.items():
        print(f"{name:24} median {statistics.median(samples):.3f} s, from {min(samples):.3f} to {max(samples):.3f}")
    sys.exit(statistics.median(times["burnish --help"]) > TARGET)


if __name__ == "__main__":
    main()
