"""What can be done to somebody's own tree without felling it or losing a child for good."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from bulkheads import Status

Tree = Mapping[str, Status]

IN_FLUX = ("starting", "restarting", "stopping")
SUPERVISOR_PERIOD_S = 60.0
"""The period over which a host counts `max_supervisor_restarts`."""


def objection(tree: Tree, name: str) -> str | None:
    """Why this actor must not be struck as things stand, if it must not."""
    actor = tree[name]
    assert actor.parent
    parent = tree[actor.parent]
    if actor.restart == "temporary":
        return "it is temporary, so it would not come back"
    if parent.max_restarts == 0:
        return f"{parent.name!r} has max_restarts = 0"
    if actor.state != "running":
        return f"it is {actor.state}"
    siblings = [status for status in tree.values() if status.parent == parent.name]
    # Failed starts use the same budget, and a restart would queue behind a slow one.
    for other in (*siblings, *_ancestors(tree, actor)):
        if other.state in IN_FLUX:
            return f"{other.name!r} is {other.state}"
    group = {"one_for_all": siblings, "rest_for_one": siblings[siblings.index(actor) :]}
    for member in group.get(parent.strategy or "", ()):
        if member.restart == "temporary":
            return f"its group restart would remove the temporary {member.name!r}"
        if member.kind == "supervisor":
            return f"its group restart would make {member.name!r} forget children added at run time"
        if member.state == "stopped":
            return f"its group restart would start the stopped {member.name!r}"
    return None


def _ancestors(tree: Tree, status: Status) -> Iterable[Status]:
    while status.parent:
        yield (status := tree[status.parent])


def is_settled(tree: Tree) -> bool:
    return not any(status.state in IN_FLUX for status in tree.values())


def wait_s(limit: int | None, period_s: float, spent_at: Iterable[float], now: float) -> float:
    """How long until one more restart fits. One is kept back for a real crash, if the limit allows two."""
    if limit is None:
        return 0.0
    if limit == 0:
        return math.inf
    allowed, latest = max(1, limit - 1), sorted(spent_at, reverse=True)
    if len(latest) < allowed:
        return 0.0
    # The node's own clock stands still while it is starved, so its periods can outlast ours.
    return max(0.0, latest[allowed - 1] + period_s * 1.2 + 0.25 - now)
