"""Small faults, as edits of one line of a generated kernel. Most patterns serve both C++ and Triton."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass


def plus(step: int) -> Callable[[re.Match[str]], str]:
    return lambda found: f"{found[1]}{int(found[2]) + step}"


def swaps(*pairs: tuple[str, str], before: str = "", after: str = "") -> list[tuple[str, str]]:
    ways = [way for pair in pairs for way in (pair, pair[::-1])]
    return [(f"({before}){re.escape(old)}({after})", rf"\g<1>{new}\g<2>") for old, new in ways]


BOUND = r"(< |<= |>= |\brange\(|each_vector\(0, |least\(.* \+ )(\d+)\b(?!\.)"
ADDRESS = r"\b((?:load|store|get|put|gather|scatter)\(\w+)"
FLOAT = r"(?<![\w.])(?!0\.0(?!\d))\d+(?:\.\d+(?:e-?\d+)?|e-\d+)"

EDITS = {
    "mask dropped": [
        (r", mask=.*\)$", ")"),
        (r"\((\w+) < \d+\)", r"(\1 < 1 << 30)"),
        (r"(?<!int), count\)", ")"),
        (r"first\(count\)", "first(LANES)"),
        (r"least\((\d+), [^()]*\)", r"\1"),
    ],
    "bound off by one": [(BOUND, plus(1)), (BOUND, plus(-1)), (r"(for \(int64_t \w+ = |each_vector\()(0)\b", plus(1))],
    "index off by one": [(ADDRESS, r"\1 + 1"), (ADDRESS, r"\1 - 1")],
    "wrong stride": [(r"( \* | // | / | % )(\d+)\b(?!\.)", plus(step)) for step in (1, -1)],
    "wrong identity": [
        (r'float\("-?inf"\)', "0.0"),
        (r"-?INFINITE", "0.0f"),
        (r"(?<![\w.])0\.0(?!\d)", "1.0"),
        (r"other=0", "other=1"),
    ],
    "swapped operator": [
        *swaps((" + ", " - "), (" * ", " / "), (" * ", " + "), before=r"= v\d+|= \w+_lanes|return a"),
        *swaps((" < ", " <= "), (" > ", " >= "), (" == ", " != "), before=r"= v\d+|\(a\w*"),
        *swaps((" & ", " | "), (" // ", " % ")),
        *swaps(("lt", "le"), ("gt", "ge"), ("eq", "ne"), before=r"\b", after=r"\("),
    ],
    "wrong function": [
        *swaps(("maximum", "minimum"), ("exp", "exp2"), ("log", "log2"), ("erf", "tanh"), before=r"\b", after=r"_?\("),
        (r", propagate_nan=tl.PropagateNan.ALL", ""),
        (r"\bmaximum\((\w+), (\w+)\)", r"select(gt(\1, \2), \1, \2)"),
        (r"(?:\br?sqrt_|libdevice\.r?sqrt|tl\.sqrt_rn)\(", "("),
    ],
    "changed constant": [(FLOAT, lambda found, by=by: repr(float(found[0]) * by)) for by in (1.001, 2)],
    "wrong operand": [(r"(?<=[ (])(v)([1-9]\d*)\b(?! =)", plus(-1))],
    "statement lost": [(r"\b(?:store|put)\(.*;$", ";"), (r"(?<=    )(?:state|sums)\d+ = (?!tl\.full).*", "pass")],
}


@dataclass(frozen=True)
class Edit:
    kind: str
    line: int  # from 1
    old: str
    new: str

    def applied(self, source: str) -> str:
        lines = source.split("\n")
        lines[self.line - 1] = self.new
        return "\n".join(lines)


def edits(source: str) -> Iterator[Edit]:
    for number, line in enumerate(source.split("\n"), 1):
        seen = {line}
        for kind, rules in EDITS.items() if line.startswith(" ") else ():
            for pattern, change in rules:
                for found in re.finditer(pattern, line):
                    text = change(found) if callable(change) else found.expand(change)
                    if (new := line[: found.start()] + text + line[found.end() :]) not in seen:
                        seen.add(new)
                        yield Edit(kind, number, line, new)
