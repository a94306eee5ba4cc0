"""A handler's side of a join: calls that the node waits for, and whose outcomes become a step."""

from __future__ import annotations

import hashlib
from typing import NamedTuple

from ...protocols import frames, maps
from ...protocols.envelope import Envelope, Failure, Outcome
from ...protocols.errors import BulkheadsError
from .connection import granted
from .invocation import DeadLetterNow, Invocation, numbered

_ITEMS = "\titems"
_CHANGED = Failure(
    "items_changed",
    "its handler ran again and gave a map other items, which the results would not match. "
    "Make the items in a ctx.step.",
)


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


def plan_map(work: Invocation, envelope: Envelope) -> tuple[str, frames.SaveStep | None]:
    """The step of a map that this run waits for, and what is to be saved before it is first sent."""
    if work.batch is not None:
        raise BulkheadsError("A batch handler cannot wait for a map. Give it then= or wait=False.")
    step = numbered(work, f"map:{envelope.recipient:.100}:{envelope.kind:.100}")
    digest = hashlib.blake2b(envelope.payload, digest_size=16).digest()
    if step + _ITEMS not in work.steps:
        work.steps[step + _ITEMS] = digest
        return step, frames.SaveStep(work.envelope.id, step + _ITEMS, digest)
    if work.steps[step + _ITEMS] != digest:
        raise DeadLetterNow(_CHANGED)
    return step, None
