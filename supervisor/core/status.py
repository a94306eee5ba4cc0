"""The tree and its mailboxes, as `status` shows them."""

from __future__ import annotations

from typing import Any

from ...protocols.records import Handling
from ...protocols.specs import Child
from ..tree import Tree, View
from .mail.keyed_mailbox import KeyedMailbox
from .mail.mailbox import Mailbox
from .mail.messages import MessageTable


def statuses(messages: MessageTable, tree: Tree, name: str | None, helpers: set[str]) -> list[dict[str, Any]]:
    """The fields of each `Status`, or of the one with this name."""
    if name:
        name = messages.mailboxes.cluster.locate(name)
        if remote := messages.mailboxes.cluster.remote_status(name):
            return [remote]
    views = tree.views() if name is None else filter(None, [tree.view(name)])
    return [_status(messages, view) | {"helper": view.spec.name in helpers} for view in views]


def _status(messages: MessageTable, view: View) -> dict[str, Any]:
    spec = view.spec
    fields = {
        "name": spec.name,
        "parent": view.parent,
        "state": view.state,
        "restart": spec.restart,
        "restarts": view.restarts,
        "last_error": view.last_error,
        "next_try_s": None if view.next_try_at is None else max(0.0, view.next_try_at - messages.tick.now),
    }
    if isinstance(spec, Child):
        return fields | _actor_fields(messages, messages.mailboxes[spec.name], view)
    limits = {"strategy": spec.strategy, "max_restarts": spec._restart_limit, "period_s": spec.period_s}
    return fields | limits | {"kind": "supervisor"}


def _actor_fields(messages: MessageTable, box: Mailbox, view: View) -> dict[str, Any]:
    handled, dead = messages.journal.index.counts.get(box.name, (0, 0))
    now, busy = messages.tick.now, [c for c in messages.processes.consumers(box) if c.in_flight]
    fields = {
        "kind": "actor",
        "actor": box.spec._actor_path,
        "heartbeat_timeout_s": box.spec.heartbeat_timeout_s,
        "pids": [process.pid for process in messages.processes.under(box) if process.pid],
        "queued": sum(member.size for member in box.members),
        "parked": sum(member.parked for member in box.members),
        "running": sum(len(consumer.in_flight) for consumer in busy),
        "concurrency": box.spec.concurrency,
        "paused": box.paused,
        "waiting_for": _waiting_for(messages, box, len(busy)),
        "handled": handled + box.unstored[0],
        "dead": dead + box.unstored[1],
        "handling": [
            Handling(
                c.process.pid or 0, c.box.name, c.in_flight[0].kind, c.in_flight[0].id, now - c.busy_since
            )
            for c in sorted(busy, key=lambda consumer: consumer.busy_since)
        ],
    }
    if waits := [since for member in box.members if member.size and (since := member.waiting_since())]:
        fields["oldest_wait_s"] = max(0.0, messages.tick.wall - min(waits))
    if not view.is_stopped and view.state in ("running", "restarting") and (box.failing or box.paused):
        fields["state"] = "failing" if box.failing else "paused"
    if isinstance(box, KeyedMailbox):
        fields |= {"keyed": True, "restarts": view.restarts + box.crashes}
    fields["last_error"] = box.last_error or view.last_error
    return fields


def _waiting_for(messages: MessageTable, box: Mailbox, running: int) -> str | None:
    spec, at_once = box.spec, box.spec._most_processes * box.spec.concurrency
    if box.paused or box.is_stopped:
        return None
    if suspects := len(box.suspect_keys if isinstance(box, KeyedMailbox) else box.suspects):
        return f"{suspects:,} that were running when a process died wait to run apart."
    if isinstance(box, KeyedMailbox) and box.queue:
        limits = f"max_live = {spec.max_live:,} and concurrency = {spec.concurrency:,}"
        return f"{len(box.queue):,} of its keys wait for a process: {limits} allow {at_once:,} at once."
    if box.is_limited and running < at_once and (waiting := messages.rates.waiting(box)):
        given = {"rate_limit": spec.rate_limit, "key_rate_limit": spec.key_rate_limit}
        limits = " and ".join(f"{name} = {value:,}" for name, value in given.items() if value)
        return f"{waiting:,} of its messages wait for {limits} in {spec.rate_period_s:g} s."
    return None
