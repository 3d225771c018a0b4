"""The verbs, and what becomes of a submitted solution, with the real recorder and judge."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from torch import nn

import burnish
from burnish import pipeline
from burnish.agents.desk import Desk
from burnish.core.device import Device
from burnish.core.errors import BurnishError
from burnish.core.solution import Solution
from burnish.core.verdict import Verdict
from burnish.exchange import folder
from burnish.pipeline import consulting, line, race
from burnish.pipeline.workshop import Workshop
from burnish.search import Lineage, Store

OPTIONS = pipeline.Options(0, frozen=True, force=True)

# A sort of whole rows for their three largest values: selection is quicker by far more than any noise.
SELECTION = '''
import torch, burnish
KEPT = 3
IDLE = 0
select = burnish.cpp_kernel(r"""
void select_top(const float* x, float* out, int64_t rows, int64_t columns, int64_t idle) {
  for (volatile int64_t turn = 0; turn < idle; turn = turn + 1) {}
  for (int64_t row = 0; row < rows; ++row) {
    float* best = out + 3 * row;
    best[0] = best[1] = best[2] = -__builtin_inff();
    for (int64_t at = 0; at < columns; ++at) {
      float value = x[row * columns + at];
      if (value <= best[2]) continue;
      for (int place = 0; place < 3; ++place)
        if (value != value || value > best[place]) { float old = best[place]; best[place] = value; value = old; }
    }
  }
}""", "select_top")

class ModelNew(torch.nn.Module):
    def forward(self, x):
        out = x.new_empty(len(x), KEPT)
        select(x, out, *x.shape, IDLE)
        return out * 2
'''


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(16, 2048), nn.Linear(3, 5)

    def forward(self, x):
        return self.last(self.first(x).sort(descending=True).values[:, :3] * 2)


def leaders(x):
    return x.sort(descending=True).values[:, :3] * 2


@pytest.fixture(scope="module")
def workshop(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BURNISH_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setattr("burnish.agents.case._WORTH_TUNING", 0)  # or whether an idling kernel is tuned rests on a clock
        with Workshop() as opened:
            yield opened


def task_for(workshop, model, x, ops, place, **more):
    (name,) = [each.name for each in workshop.regions(model, (x,), None, OPTIONS) if each.ops == ops]
    return workshop.task(model, (x,), None, OPTIONS, [name], place / "task", **more)[0]


def written(tmp_path, source):
    (tmp_path / "solution.py").write_text(source)
    return tmp_path / "solution.py"


def test_regions_come_by_possible_gain_and_say_where_they_overlap(workshop):
    listings = workshop.regions(Ranker(), (torch.randn(64, 16),), None, OPTIONS)
    assert [each.best_speedup for each in listings] == sorted((each.best_speedup for each in listings), reverse=True)
    by_ops = {each.ops: each for each in listings}
    alone, whole = by_ops["sort",], by_ops["addmm", "sort", "mul", "addmm"]
    assert (alone.author, whole.author, whole.share) == ("pytorch", "compiler", 1)
    assert whole.name in alone.overlaps and by_ops["addmm",].name not in alone.overlaps
    with pytest.raises(BurnishError, match=r"no region 'attention'.*sort-"):
        workshop.task(Ranker(), (torch.randn(64, 16),), None, OPTIONS, ["attention"], None)


def test_a_check_keeps_nothing_and_a_submission_is_tuned_and_kept(workshop, tmp_path):
    task = task_for(workshop, leaders, torch.randn(63, 2048), ("sort", "mul"), tmp_path, with_inputs=False)
    assert workshop.check(task, task / folder.BEST).verdict.passed
    (root,) = workshop.history(task)

    wrong = workshop.submit(task, written(tmp_path, SELECTION.replace("value != value || ", "")), idea="select")
    assert wrong.lineage.parent == root.number and "NaN" in wrong.judgement.verdict.reason and wrong.speedup is None

    idling = SELECTION.replace("IDLE = 0", 'IDLE = 3000000\nTUNABLE = {"IDLE": [0, 3000000]}')
    right = workshop.submit(task, written(tmp_path, idling), parent=wrong.number)
    assert right.lineage.kind == "repair" and right.judgement.verdict.passed
    assert "\nIDLE = 0\n" in right.solution.source

    again = workshop.submit(task, written(tmp_path, right.solution.source + "# the same plan"))
    assert f"candidate {right.number}" in again.judgement.notes[0]
    assert [node.number for node in workshop.history(task)] == [each.number for each in (root, wrong, right, again)]
    with pytest.raises(BurnishError, match="no candidate 999"):
        workshop.submit(task, tmp_path / "solution.py", parent=999)


def test_a_submission_lands_in_the_model_and_runs_only_inside_the_guards(workshop, tmp_path):
    x = torch.randn(64, 2048)
    task = task_for(workshop, leaders, x, ("sort", "mul"), tmp_path)
    workshop.submit(task, written(tmp_path, SELECTION), author="someone")

    live = workshop.assemble(leaders, (x,), None, replace(OPTIONS, frozen=False))
    assert [(region.ops, region.author) for region in live.report.regions] == [(("sort", "mul"), "someone")]
    assert [each.name for each in live.report.contenders] == ["eager", "burnish without solutions", "burnish"]
    assert not live.report.left_to_pytorch
    (tree,), anatomy = [each for each in live.report.searches if each.by_agents], live.report.regions[0].anatomy
    winner = tree.candidates[tree.winner]
    assert (tree.key, winner.author, winner.parent, anatomy.kernels) == (anatomy.key, "someone", 0, live.report.kernels)
    live.save(tmp_path / "bundle")
    loaded, other = burnish.load(tmp_path / "bundle", leaders), torch.randn(5, 7)
    assert torch.equal(loaded(-x), leaders(-x)) and not loaded.fallbacks
    with pytest.warns(burnish.FallbackWarning):
        assert torch.equal(loaded(other), leaders(other))

    unaided = workshop.assemble(leaders, (x,), None, replace(OPTIONS, uses_solutions=False))
    assert unaided.report.left_to_pytorch == {"sort": 1}


def test_a_solution_that_fails_only_in_the_whole_model_costs_nothing(workshop, tmp_path, monkeypatch):
    x = torch.randn(62, 2048)
    workshop.submit(task_for(workshop, leaders, x, ("sort", "mul"), tmp_path), written(tmp_path, SELECTION))
    check = race.check_callables
    monkeypatch.setattr(
        race,
        "check_callables",
        lambda *args, **kwargs: check(*args, **kwargs) | {race.AIDED: Verdict("rejected", "No.")},
    )
    report = workshop.assemble(leaders, (x,), None, OPTIONS).report
    assert report.winner == "burnish" and report.kernels and report.left_to_pytorch == {"sort": 1}
    assert not any(region.author for region in report.regions) and "The plan with solutions failed" in " ".join(
        report.notes
    )


def test_the_compilers_schedule_can_be_changed(workshop, tmp_path):
    task = task_for(workshop, lambda x: x.softmax(-1), torch.randn(64, 300), ("_softmax",), tmp_path)
    with Store() as store, Desk(Device.of("cpu"), store) as desk:
        case = desk.open(folder.read_task(task))
        root = case.tree.best
        ((kernel, knobs),) = case.schedule(root)["schedules"].items()
        change = {"schedules": {kernel: {"columns": knobs["columns"] // 2 or 2}}}
        node = case.reschedule(root, change, Lineage("someone", root.number))
        assert node.judgement.verdict.passed and node.plan.key != root.plan.key
        assert case.schedule(node)["schedules"][kernel] == knobs | change["schedules"][kernel]
        for bad, word in [
            ({"recipe": "magic"}, "no recipe"),
            ({"tiles": 1}, "no setting"),
            ({"against": "all"}, "choice of fusion"),
            ({"schedules": {"other": {}}}, "no kernel"),
            ({"schedules": {kernel: {"rows": "8"}}}, "knob rows"),
            ({"schedules": {kernel: {"depth": 0}}}, "knob depth"),
        ]:
            with pytest.raises(BurnishError, match=word):
                case.reschedule(root, bad, Lineage("someone", root.number))


def test_a_pass_is_withdrawn_when_other_inputs_show_it_wrong(workshop, tmp_path):
    x = torch.randn(61, 2048)
    task = task_for(workshop, leaders, x, ("sort", "mul"), tmp_path)
    right = workshop.submit(task, written(tmp_path, SELECTION))
    wrong = workshop.submit(task, written(tmp_path, SELECTION.replace("value != value || ", "")))
    flattering = replace(right.judgement, seconds=1e-9)

    def let_it_pass():
        with Store() as store:
            store.revise_node(replace(wrong, judgement=flattering))

    def standing():
        return [node.judgement.verdict.status for node in workshop.history(task)[1:3]]

    let_it_pass()
    assert workshop.check(task, task / folder.BEST).verdict.passed and standing() == ["passed", "rejected"]
    let_it_pass()
    with_nan = x.index_fill(1, torch.tensor([7]), torch.nan)
    fast = workshop.assemble(leaders, (x,), None, OPTIONS)
    assert fast.report.regions[0].author and fast(with_nan)[:, 0].isnan().all()


def test_regions_inside_a_solution_are_marked_and_come_last(workshop, tmp_path):
    x = torch.randn(60, 2048)
    workshop.submit(task_for(workshop, leaders, x, ("sort", "mul"), tmp_path), written(tmp_path, SELECTION))
    whole, *inner = workshop.regions(leaders, (x,), None, OPTIONS)
    assert (whole.ops, whole.author, whole.share, whole.replaced_by) == (("sort", "mul"), "agent", 1, "")
    assert inner and {(each.replaced_by, each.best_speedup) for each in inner} == {(whole.name, 1)}


def test_a_fault_among_the_agents_leaves_the_compilers_result(workshop, tmp_path, monkeypatch):
    x = torch.randn(59, 2048)
    node = workshop.submit(task_for(workshop, leaders, x, ("sort", "mul"), tmp_path), written(tmp_path, SELECTION))
    with Store() as store, closing(sqlite3.connect(store.path)) as file, file:
        file.execute("UPDATE nodes SET node = '[' WHERE number = ?", [node.lineage.parent])
    monkeypatch.setattr(consulting, "contest", lambda *_: 1 / 0)
    report = workshop.assemble(leaders, (x,), None, OPTIONS).report
    assert report.kernels and "is used. ZeroDivisionError" in report.notes[0]


def test_a_model_that_cannot_take_a_starting_solution_is_refused_before_the_search(workshop, monkeypatch):
    monkeypatch.setattr(line, "tune", None)
    with pytest.raises(BurnishError, match="replaces the whole model"):
        options = replace(OPTIONS, start_from=Solution(SELECTION))
        workshop.assemble(lambda x: x.add_(1).sort().values, (torch.randn(8),), None, options)


def test_tuning_goes_by_time_alone_even_if_pytorch_does_some_of_the_work(workshop, tmp_path):
    task = task_for(workshop, leaders, torch.randn(58, 2048), ("sort", "mul"), tmp_path)
    either = SELECTION.replace("IDLE = 0", 'IDLE = 3000000\nOWN = True\nTUNABLE = {"OWN": [True, False]}')
    node = workshop.submit(task, written(tmp_path, either.replace("out * 2", "(out if OWN else x.topk(3).values) * 2")))
    assert "OWN = False" in node.solution.source and not node.plan.kernels
    assert workshop.history(task)[-1] == node
