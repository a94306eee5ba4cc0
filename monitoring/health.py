"""Whether a node is fit to serve, and if not, why."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass

from bulkheads import BulkheadsError, Stats, Status

from .probe import Target, check_seconds, look, run

MAX_DOWN_S = 3.0
"""A child is stuck if no look in this long finds it up. One that is replaced after a crash is not."""
_LOOK_S = 0.1
_DOWN = ("restarting", "starting", "stopping")


@dataclass(frozen=True)
class Health:
    """True if the node is healthy. The reasons hold no payload and no handler's error."""

    healthy: bool
    reasons: list[str]

    def __bool__(self) -> bool:
        return self.healthy


def check_health(
    node: Target, *, timeout_s: float = 5, max_wait_s: float | None = None, max_down_s: float = MAX_DOWN_S
) -> Health:
    """Check a handle's node, or the one in a state directory. It returns within `timeout_s + max_down_s`.

    It takes `max_down_s` only while a child is down. With `max_wait_s`, no mail may have waited for longer.
    """
    return run(acheck_health(node, timeout_s=timeout_s, max_wait_s=max_wait_s, max_down_s=max_down_s))


async def acheck_health(
    node: Target, *, timeout_s: float = 5, max_wait_s: float | None = None, max_down_s: float = MAX_DOWN_S
) -> Health:
    """`check_health`, without blocking the event loop."""
    clock = asyncio.get_running_loop().time
    check_seconds(timeout_s, "timeout_s")
    check_seconds(max_down_s, "max_down_s")
    if max_wait_s is not None:
        check_seconds(max_wait_s, "max_wait_s")
    try:
        stats, tree = await look(node, timeout_s)
        stuck, deadline = _down(tree), clock() + max_down_s
        while stuck and clock() + _LOOK_S < deadline:
            await asyncio.sleep(_LOOK_S)
            stats, tree = await look(node, timeout_s)
            stuck &= _down(tree)
    except (BulkheadsError, OSError) as error:
        return Health(False, [str(error)])
    reasons = list(_reasons(stats, tree, stuck, max_wait_s))
    return Health(not reasons, reasons)


def _down(tree: dict[str, Status]) -> set[str]:
    """A child's first start, or its stop, is no fault of the node's. The root's is."""
    return {
        name
        for name, status in tree.items()
        if status.state == "restarting" or (status.parent is None and status.state in _DOWN)
    }


def _reasons(
    stats: Stats, tree: dict[str, Status], stuck: set[str], max_wait_s: float | None
) -> Iterator[str]:
    if stats.storage_error:
        yield f"The journal cannot be written: {stats.storage_error}."
    if stats.directory_error:
        yield stats.directory_error
    if stats.max_dead_letter_bytes is not None and stats.dead_letter_bytes > stats.max_dead_letter_bytes:
        yield (
            f"Dead letters take {stats.dead_letter_bytes / 2**20:,.1f} MB, which is over retention_mb. "
            "None is dropped, so retry or purge them with `bulkheads dlq`."
        )
    if stats.cluster_error:
        yield f"The node is cut off from its cluster. {stats.cluster_error}"
    for name, status in tree.items():
        if status.state == "failing":
            yield f"{name!r} is failing: its messages keep ending as dead letters."
        elif name in stuck:
            next_try = "" if status.next_try_s is None else f" Its next try is in {status.next_try_s:.1f} s."
            yield f"{name!r} is still {status.state}.{next_try}"
        wait_s = 0 if status.state == "paused" else status.oldest_wait_s or 0
        if max_wait_s is not None and wait_s > max_wait_s:
            yield f"Mail for {name!r} has waited {wait_s:.1f} s, which is over {max_wait_s:g} s."
