"""A handler's side of a join: calls that the node waits for, and whose outcomes become a step."""

from __future__ import annotations

from typing import NamedTuple

from ...protocols import frames, maps
from ...protocols.envelope import Outcome
from .connection import granted
from .invocation import Invocation


class JoinState(NamedTuple):
    outcomes: list[Outcome] | None
    last_missing: str = ""
    is_parked: bool = False
    """Of all that it still waits for."""


def stored(work: Invocation, step: str) -> list[Outcome] | None:
    data = work.past.steps.get(step) if work.past else None
    return None if data is None else maps.unpack_outcomes(data)


def read(work: Invocation, step: str, answer: frames.Answer) -> JoinState:
    granted(answer)
    data, last_missing, is_parked = answer.value
    if data is not None:
        work.steps[step] = data
    return JoinState(stored(work, step), last_missing, is_parked)
