"""Results that use every field, for the tests of pages."""

from dataclasses import fields, is_dataclass, replace

import torch

from burnish.core.plan import Kernel
from burnish.core.report import (
    AgentReport,
    Anatomy,
    BatchReport,
    Contender,
    LeftReport,
    Operation,
    RegionReport,
    Report,
    SearchReport,
    Tried,
)
from burnish.core.roofline import Ceilings, Work
from burnish.core.verdict import Speedup, Verdict
from burnish.pipeline.journal import Entry
from burnish.report.scoring import Sample, Scoresheet, Terms
from burnish.report.suite import ODD, Result, Run, Settings, Suite

PASSED, WRONG = Verdict("passed", error=1e-7, reference_error=3e-7), Verdict("rejected", "Row 3 is wrong.")
KERNEL = Kernel("fused", "triton", "@triton.jit\ndef fused(x):  # the kernel\n    return x < 1\n")
SPEEDUP = Speedup(3.0, 2.9, 3.2)

CLIMB = (
    Tried("compiler", "recipe direct", 2e-3, moment=1.0),
    Tried("compiler", "recipe library", 3e-3, moment=3.0),
    Tried("compiler", "rows 64 → 8", 1e-4, WRONG, parent=0, moment=4.0),
    Tried("compiler", "rows 64 → 32", 5e-4, PASSED, parent=0, moment=5.0),
    Tried("compiler", "warps 4 → 64", None, Verdict("rejected", "It does not build."), parent=3, moment=6.0),
)
IDEAS = (
    Tried("pytorch", "start", 1e-3, PASSED),
    Tried("openai:m", "select: Keep a heap.", None, WRONG, parent=0),
    Tried("openai:m", "repair", 2e-3, PASSED, parent=1),
)
SEARCHES = (
    SearchReport("a", ("mm", "gelu"), "net.py:3", 2, 4e-3, CLIMB, 3),
    SearchReport("b", ("add",), "net.py:5", 1, 1e-3, (Tried("compiler", "recipe direct", 2e-3, moment=2.0),)),
    SearchReport("c", ("sort",), "net.py:6", 1, 1e-3, IDEAS, by_agents=True),
)
_FUSED = (
    Operation("aten.mm.default", "float32[8, 16]", "net.py:3", "y = x @ self.weight"),
    Operation("aten.gelu.default", "float32[8, 16]", "net.py:4", "y = F.gelu(y)"),
)
_ADDED = Anatomy("b", (Operation("aten.add.Tensor", "float32[8]", "net.py:5", "y = y + 1"),), Work(10**6, 0))
_SORTED = Anatomy("c", (Operation("aten.sort.default", "float32[8]", "net.py:6", "return y.sort()"),), Work(10**5, 0))
REPORT = Report(
    device="Some card",
    versions={"torch": "2.11.0"},
    frozen=True,
    winner="burnish",
    contenders=(
        Contender("eager", 12e-3, PASSED, 10**6, speedup=Speedup(4.0, 3.8, 4.1)),
        Contender("torch.compile", 9e-3, PASSED, 10**6, speedup=SPEEDUP),
        Contender("torch.compile freezing", None, Verdict("rejected", "It is too coarse.")),
        Contender("burnish", 3e-3, PASSED, 10**5),
    ),
    best_pytorch="torch.compile",
    speedup=SPEEDUP,
    kernels=(KERNEL,),
    kernel_share=0.75,
    regions=(
        RegionReport(("add",), "net.py:5", 1, (), "PyTorch is faster.", 1e-3, 1e-3, 1, anatomy=_ADDED),
        RegionReport(
            *(("mm", "gelu"), "net.py:3", 2, ("fused",), "", 4e-3, 5e-4, 5, (WRONG.reason,)),
            anatomy=Anatomy("a", _FUSED, Work(10**6, 10**8), (KERNEL,), replace(PASSED, error=2.5e-7)),
        ),
    ),
    left_to_pytorch={"sort": 1, "topk": 2},
    search_seconds=12.0,
    notes=("The graph breaks at net.py:9.",),
    agent=AgentReport("openai:m", 3, 900, 400, 0.5, 20.0, 2, 1, "Its time is used up.", {"rate limit": 1}),
    model="Net in net.py",
    arguments=("float32[8, 4]",),
    flags={"budget": "12 s"},
    ceilings=Ceilings(1e10, {torch.float32: 1e12}, 1e-6),
    left=(LeftReport(_SORTED, 1, "The compiler has no lowering for it.", 1e-3),),
    searches=SEARCHES,
)
VARYING = replace(
    REPORT,
    regions=tuple(replace(region, sizes=sizes) for sizes in ("batch=1..8", "batch=9..64") for region in REPORT.regions),
    ranges=("batch=1..64",),
    batches=(BatchReport("batch=3", {"eager": 1e-3, "torch.compile": 9e-4, "burnish": 2e-4}),),
    bucket="batch=9..64",
)
OLDER = replace(REPORT.brief, model="", flags={}, ceilings=None)
RUNNING = Entry("Net in net.py", "Some card", 0.0, "search", "tried 6 candidates", 0.4, 7.0, SEARCHES)

_RUNS = (Run("burnish bench suite", "2026-01-01T00:00:00+00:00", 60.0),)
_WON = Result("won", "d", True, "", True, {"eager": 4.0, "burnish": 1.0}, "eager", "burnish", Speedup(4.0, 3.9, 4.2))
SUITE = Suite(
    Settings("suite", "Some card", {"torch": "2.11.0"}, 10.0, True, False, False),
    ("lost", "won", "failed", "constant"),
    _RUNS,
    (
        replace(_WON, notes=("A baseline did not compile.",)),
        replace(
            _WON, problem="lost", times={"eager": 1.0, "burnish": 2.0}, winner="eager", speedup=Speedup(0.5, 0.4, 1)
        ),
        Result("failed", "d", True, "It ran out of time."),
        replace(_WON, problem="constant", depends_on_input=False),
        replace(_WON, variant=ODD, sizes={"batch": (16, 17)}),
    ),
)
SHEET = Scoresheet(
    Terms("suite", "run", "Some card", {"torch": "2.11.0"}, "best", True, False, 600),
    ("a", "b"),
    _RUNS,
    (
        Sample("a", "0.py", "d", "passed", speedups={"eager": SPEEDUP}, best_pytorch="eager", passes_allclose=True),
        Sample("a", "1.py", "d", "rejected", WRONG.reason, "values", passes_allclose=True, notes=("It printed.",)),
    ),
    {"a": {"0.py": "d", "1.py": "d"}},
)

_FIXED = {"", "eager", "burnish", "passed", "rejected", "triton", "best", "search"}


def with_text(value, text):
    """With the text added to every string but those that Burnish itself goes by."""
    if is_dataclass(value):
        return replace(value, **{each.name: with_text(getattr(value, each.name), text) for each in fields(value)})
    if isinstance(value, dict):
        return {with_text(key, text): with_text(item, text) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(with_text(item, text) for item in value)
    return value + text if isinstance(value, str) and value not in _FIXED else value
