"""What is said to whoever writes a solution. The words themselves are in `prompts/`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from burnish.agents import lessons
from burnish.agents.feedback import account, outcome
from burnish.agents.llm import Message
from burnish.agents.playbook import facts, tactics
from burnish.agents.templates import render, shortened
from burnish.core.device import Device
from burnish.core.precision import Precision
from burnish.core.problem import Problem
from burnish.core.roofline import Work, work
from burnish.core.solution import Judgement
from burnish.search import Lesson, Node, least_work
from burnish.search.tree import Tree

if TYPE_CHECKING:
    from burnish.agents.case import Case

_PYTORCH_DEFAULT = Precision(tf32_convolution=True)
# An outside agent reads its brief once, goes on to kernels of its own, and has no way to change a schedule.
_OUTSIDE = {"own kernels": True, "a schedule": False, "no schedule": True}


@dataclass(frozen=True)
class Detail:
    """How much a prompt holds."""

    tried: int
    lessons: int
    characters: int  # of a solution; the problem may have twice as many
    has_extras: bool = True


# The richest first. The last leaves room for a reply in a window of 4,096 tokens.
DETAILS = (Detail(12, 4, 60_000), Detail(6, 2, 16_000), Detail(3, 1, 5_000), Detail(0, 0, 1_400, has_extras=False))


@dataclass(frozen=True)
class Situation:
    """What a step starts from."""

    case: Case
    parent: Node
    schedule: Mapping[str, Any] | None
    tried: Sequence[str] = ()  # the most telling first
    lessons: Sequence[Lesson] = ()
    counters: str = ""

    def opening(self, template: str, detail: Detail, **question: object) -> list[Message]:
        text = render(
            template,
            **_roofline(self.case),
            **question,
            detail=detail,
            problem_source=self._problem_source(detail),
            parent=self.parent,
            account=_account(self.case, self.parent),
            schedule=self.schedule if detail.has_extras else None,
            counters=self.counters if detail.has_extras else "",
            tried=self.tried[: detail.tried],
            lessons=self.lessons[: detail.lessons],
        )
        return [Message("system", render("system", **_terms(self.case.problem))), Message("user", text)]

    def turn(self, reply: str, template: str, detail: Detail, **question: object) -> list[Message]:
        """The LLM's reply, and the next question."""
        text = render(template, **question, schedule=self.schedule if detail.has_extras else None)
        return [Message("assistant", shortened(reply, detail.characters)), Message("user", text)]

    def _problem_source(self, detail: Detail) -> str:
        """The user's own solution, and all that comes of it, answers the user's own problem file if there is one."""
        if "class Model" in (own := (self.parent.original or {}).get("problem_source", "")):
            return own
        whole = self.case.problem_source  # its Model has the shapes in comments, so how inputs are made can go first
        return whole if len(whole) <= detail.characters else whole.partition("\ndef get_init_inputs")[0]


def tried(tree: Tree, parent: Node) -> list[str]:
    """What was tried on this parent, and then the rest; the newest first."""
    ideas = [idea for idea in reversed(tree.ideas) if idea.attempts[0].lineage.kind != "start"]
    ideas.sort(key=lambda idea: not (idea.base and idea.base.number == parent.number))
    return list(dict.fromkeys(map(outcome, ideas)))


def rules(problem: Problem) -> str:
    """How to write a solution for this problem's device."""
    return render("rules", **_terms(problem))


def brief(case: Case) -> str:
    """What the built-in agent is told, bar counters, for one that has the problem and the best solution as files."""
    tree, detail = case.tree, DETAILS[0]
    text = render(
        "brief",
        **_terms(case.problem),
        **_roofline(case),
        account=_account(case, tree.best),
        tried=tried(tree, tree.best)[: detail.tried],
        lessons=lessons.recall(case.store, case, detail.lessons),
        tactics=tactics(case.problem, facts(case.problem, tree.best) | _OUTSIDE),
    )
    return f"{text}\n"


def request(problem_source: str, device: Device) -> list[Message]:
    """Asks for a solution to any problem file, as `burnish check` judges it under PyTorch's default flags."""
    system = render("system", device=device, precision=_PYTORCH_DEFAULT, is_region=False)
    return [Message("system", system), Message("user", render("request", problem_source=problem_source))]


def repair_request(judgement: Judgement) -> str:
    """The next turn after a solution that failed."""
    return render("follow_up", account=account(judgement), is_repair=True)


def faster_request(judgement: Judgement) -> str:
    """The next turn after a solution that passed."""
    return render("follow_up", account=account(judgement), is_repair=False)


def _terms(problem: Problem) -> dict[str, object]:
    return {"device": problem.device, "precision": problem.precision, "frozen": problem.frozen, "is_region": True}


def _account(case: Case, node: Node) -> str:
    return account(node.judgement if _bound(case) else replace(node.judgement, floor_seconds=None))


def _roofline(case: Case) -> dict[str, object]:
    return {"case": case, "work": work(case.problem.reference), "bound": _bound(case)}


def _bound(case: Case) -> str | None:
    """What sets the floor. None where that would be the speed of a CPU's cache, which is not measured."""
    needed, least = work(case.problem.reference), least_work(case.problem)
    floors = {
        "the time of a launch": Work(0, 0),
        "memory bandwidth": Work(least.bytes, 0),
        "arithmetic": Work(0, least.flops, least.dtype),
    }
    bound = max(floors, key=lambda name: case.ceilings.floor(floors[name]))
    return None if least.bytes < needed.bytes and bound != "arithmetic" else bound
