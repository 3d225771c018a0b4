"""The tables of someone's solutions to a suite."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from burnish.report import text
from burnish.report.scoring import Marks, Sample, Scoresheet, kind_of, marks

_WEIGHTS = {True: "frozen: new weights come by load_state_dict", False: text.mode(frozen=False)}


def scoring_table(sheet: Scoresheet) -> RenderableType:
    terms, rows, figures = sheet.settings, sheet.rows(), marks(sheet)
    samples = [sample for row in rows.values() for sample in row]
    named = {(each.problem, each.solution): each for each in samples}
    weights = "fixed: the weights never change" if terms.fixed_weights else _WEIGHTS[terms.frozen]
    counts = ", ".join(f"{status} {count}" for status, count in sorted(figures.samples.items()))
    isolations = ", ".join(sorted({each.isolation for each in samples} - {""})) or text.ABSENT
    walls = " + ".join(text.duration(run.seconds) for run in sheet.runs)
    return Group(
        Text(f"{terms.solutions} for {terms.suite} on {terms.device}, {weights}", style="bold"),
        problems_table(sheet),
        *_listed("Inconclusive, and so not credited:", (each for each in samples if each.status == "inconclusive")),
        *_listed("Errors, each counted as a failure:", (each for each in samples if each.status == "error")),
        *_listed(
            "KernelBench's rule passes these, and Burnish rejects them:", map(named.get, figures.only_allclose_passes)
        ),
        *_listed(
            "Burnish passes these, and KernelBench's rule fails them:", map(named.get, figures.only_burnish_passes)
        ),
        *_notes(samples),
        *figure_tables(figures, rival_of(sheet)),
        Text(f"{text.counted(figures.problems, 'problem')}. Solutions: {counts}. Isolation: {isolations}."),
        Text(f"Wall time: {walls}."),
    )


def rival_of(sheet: Scoresheet) -> str:
    return "best PyTorch" if sheet.settings.against == "best" else "eager"


def problems_table(sheet: Scoresheet) -> Table:
    return text.table(
        ["problem", "kind", ">passed", ">by allclose", f">fastest over {rival_of(sheet)}", ">95%", ">own kernels"],
        (_row(name, row) for name, row in sheet.rows().items() if any(each.status != "missing" for each in row)),
    )


def sample_line(sample: Sample) -> str:
    if not sample.passed:
        return f"{label(sample)}: {sample.status}: {sample.reason}"
    speedups = "".join(
        f", {text.times(sample.speedups[name].value)} over {name}"
        for name in dict.fromkeys(("eager", sample.best_pytorch))
        if name in sample.speedups
    )
    return f"{label(sample)}: passed{speedups}{'' if sample.has_own_kernels else ', with no kernel of its own'}"


def label(sample: Sample) -> str:
    return f"{sample.problem}, {sample.solution}" if sample.solution else sample.problem


def _row(problem: str, samples: Sequence[Sample]) -> list[str]:
    passed, by_allclose = sum(each.passed for each in samples), sum(bool(each.passes_allclose) for each in samples)
    cells = [problem, kind_of(samples), f"{passed} of {len(samples)}", f"{by_allclose} of {len(samples)}"]
    timed = [(each.speedups[each.best_pytorch], each) for each in samples if each.passed and each.best_pytorch]
    if not timed:
        return cells + [text.ABSENT] * 3
    speedup, fastest = max(timed, key=lambda pair: pair[0].value)
    return [*cells, text.times(speedup.value), text.interval(speedup), _share(fastest.own_share)]


def _listed(title: str, samples: Iterable[Sample | None]) -> list[Text]:
    lines = [f"  {label(each)}: {each.reason}".removesuffix(": ") for each in samples if each]
    return [Text(line) for line in [title, *lines] if lines]


def _notes(samples: Sequence[Sample]) -> list[Text]:
    """Such as a baseline that did not compile, which flatters the speed-up."""
    notes = dict.fromkeys(f"  {each.problem}: {note}" for each in samples if each.passed for note in each.notes)
    return [Text(line) for line in ["Notes:", *notes] if notes]


def figure_tables(figures: Marks, rival: str) -> Iterator[RenderableType]:
    columns = ["", ">over best PyTorch", ">with own kernels", ">over eager", ">with own kernels"]
    shares = {p: [f.over_best, f.over_best_own, f.over_eager, f.over_eager_own] for p, f in figures.fast_p.items()}
    yield text.table(
        columns if rival != "eager" else columns[:1] + columns[3:],
        ([f"fast_{p}", *(_share(each) for each in row if each is not None)] for p, row in shares.items()),
    )
    columns = [">Burnish", ">KernelBench's rule", f">faster than {rival} too"]
    yield text.table(
        ["", *columns],
        ([f"pass@{k}", *map(_share, (t.passes, t.passes_allclose, t.is_faster))] for k, t in figures.pass_at.items()),
    )
    yield text.table(
        ["pass@1 by kind", ">problems", *columns],
        (
            [name, str(kind.problems), *map(_share, (kind.passes, kind.passes_allclose, kind.is_faster))]
            for name, kind in figures.kinds.items()
        ),
    )
    if figures.rejections:
        yield text.table(["rejected by", ">solutions"], ([check, str(n)] for check, n in figures.rejections.items()))


def _share(share: float | None) -> str:
    return text.ABSENT if share is None else f"{share:.1%}"
