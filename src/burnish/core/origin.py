"""The user's line that an operator comes from."""

from __future__ import annotations

import linecache
from pathlib import Path

from burnish.core.plan import Call, Plan

_LONGEST_TEXT = 300


class Origin(str):
    """Such as "model.py:12". Until it is stored it also knows what that line says, which the name alone cannot find."""

    text = ""

    @staticmethod
    def at(file: str, line: int) -> Origin:
        linecache.checkcache(file)  # a server may outlive an edit
        place = Origin(f"{Path(file).name}:{line}")
        place.text = linecache.getline(file, line).strip()[:_LONGEST_TEXT]
        return place


def text_at(place: str) -> str:
    return place.text if isinstance(place, Origin) else ""


def origin(plan: Plan) -> str:
    calls = sorted((step for step in plan.steps if isinstance(step, Call)), key=lambda call: call.is_view)
    return next((str(call.origin) for call in calls if call.origin), "")
