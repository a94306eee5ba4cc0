"""Mail from other nodes: let in only for what is exposed, and only once."""

from __future__ import annotations

import functools

from ...protocols.addresses import child_of, on_node
from ...protocols.cluster import Cluster
from ...protocols.cluster_frames import BRIDGE, PeerBatch, is_overdue
from ...protocols.envelope import NO_REPLY, Envelope, Failure, Headers, Outcome
from ...protocols.errors import suggest
from ..core.mail import callers
from ..core.mail.messages import MessageTable
from .outbound import FORGOTTEN

_UNKNOWN = Failure(FORGOTTEN, "the other node has had it, and no longer knows how it ended")

_on_node = functools.lru_cache(1024)(on_node)


def make_local(envelope: Envelope, node: str) -> None:
    """Make an envelope from that node one of ours. What only its sender can act on stays behind."""
    envelope.recipient = _on_node(envelope.recipient, None)
    envelope.sender = _on_node(envelope.sender, node)
    envelope.reply_to = envelope.reply_to and BRIDGE + node
    envelope.attempt, envelope.serial = 1, 0
    if old := envelope.headers:
        headers = Headers(expires_at=old.expires_at, keyed=old.keyed, topic=old.topic, born_at=old.born_at)
        headers.route, headers.stream, headers.traceparent = old.route, old.stream, old.traceparent
        headers.rate_key, envelope.headers = old.rate_key, headers


def take_in(messages: MessageTable, mail: list[Envelope], node: str) -> None:
    """Post mail that is no repeat, and see that its node hears how each ends."""
    caller = BRIDGE + node
    for envelope in mail:
        if not envelope.reply_to:
            messages.pending.state(envelope.id).waiters.append((caller, envelope.id))
    messages.post(mail, resolved=True)


def answer_repeats(messages: MessageTable, ids: list[str], node: str) -> None:
    callers.tell_outcomes(messages, BRIDGE + node, ids, _UNKNOWN)
    messages.streams.greet(BRIDGE + node)


def overdue(batch: PeerBatch) -> Failure:
    return Failure("unreachable", f"it did not reach a node that could take it within {batch.wait_s:g} s")


def admit(messages: MessageTable, cluster: Cluster, batch: PeerBatch, refusals: list[Outcome]) -> list[str]:
    """Take in a batch's new mail, add to `refusals`, and return the ids of the repeats."""
    journal, wall = messages.journal, messages.tick.wall
    fresh: list[Envelope] = []
    repeats: list[str] = []
    name, barred = None, None
    for envelope in batch.mail:
        make_local(envelope, batch.sender)
        if envelope.recipient != name:  # mail comes in runs
            name = envelope.recipient
            barred = _why_barred(messages, cluster, name)
        refusal = barred
        if not refusal and is_overdue(envelope, batch.seen_at, batch.wait_s, wall):
            refusal = overdue(batch)
        is_keyed = envelope.headers and envelope.headers.keyed
        mark = f"{envelope.id}:{envelope.sent_at}" if is_keyed else envelope.id  # a key may be used again
        is_new = mark not in journal.seen_ids if refusal else journal.seen_ids.add(mark)
        if is_keyed and messages.knows_key(envelope):
            is_new = False
        if not is_new:
            repeats.append(envelope.id)
        elif refusal:
            refusals.append(Outcome(envelope.id, NO_REPLY, refusal))
        else:
            fresh.append(envelope)
    take_in(messages, fresh, batch.sender)
    return repeats


def _why_barred(messages: MessageTable, cluster: Cluster, name: str) -> Failure | None:
    child, node = child_of(name), cluster.node
    if child not in cluster.expose:
        mend = suggest(child, cluster.expose) if cluster.expose else "List it in that node's expose."
        return Failure("unknown_actor", f"node {node!r} exposes no child named {child!r}. {mend}")
    if child not in messages.mailboxes:
        return Failure("unknown_actor", f"node {node!r} exposes {child!r}, but its tree has no such actor.")
    if not messages.mailboxes.takes_mail(name):
        return Failure("unknown_actor", f"on node {node!r}, {messages.mailboxes.why_unknown(name)}")
    return None
