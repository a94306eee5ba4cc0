"""Mail from other nodes: let in only for what is exposed, and only once."""

from __future__ import annotations

import functools

from ....protocols.addresses import child_of, on_node
from ....protocols.cluster import Cluster
from ....protocols.envelope import NO_REPLY, Envelope, Failure, Outcome, Terms
from ....protocols.errors import suggest
from ....protocols.parcels import BRIDGE, Parcel, is_overdue
from .. import callers
from ..office import Office
from .outbound import FORGOTTEN

_UNKNOWN = Failure(FORGOTTEN, "the other node has had it, and no longer knows how it ended")

_on_node = functools.lru_cache(1024)(on_node)


def naturalise(envelope: Envelope, node: str) -> None:
    """Make an envelope from that node one of ours. What only its sender can act on stays behind."""
    envelope.recipient = _on_node(envelope.recipient, None)
    envelope.sender = _on_node(envelope.sender, node)
    envelope.reply_to = envelope.reply_to and BRIDGE + node
    envelope.attempt, envelope.serial = 1, 0
    if old := envelope.terms:
        terms = Terms(expires_at=old.expires_at, keyed=old.keyed, topic=old.topic, born_at=old.born_at)
        terms.route, terms.stream, terms.traceparent = old.route, old.stream, old.traceparent
        envelope.terms = terms


def take_in(office: Office, mail: list[Envelope], node: str) -> None:
    """Post mail that is no repeat, and see that its node hears how each ends."""
    caller = BRIDGE + node
    for envelope in mail:
        if not envelope.reply_to:
            office.case(envelope.id).waiters.append((caller, envelope.id))
    office.post(mail, resolved=True)


def answer_repeats(office: Office, ids: list[str], node: str) -> None:
    callers.tell_outcomes(office, BRIDGE + node, ids, _UNKNOWN)
    office.streams.greet(BRIDGE + node)


def overdue(parcel: Parcel) -> Failure:
    return Failure("unreachable", f"it did not reach a node that could take it within {parcel.wait_s:g} s")


def admit(office: Office, cluster: Cluster, parcel: Parcel, refusals: list[Outcome]) -> list[str]:
    """Take in a parcel's new mail, add to `refusals`, and return the ids of the repeats."""
    journal, wall = office.journal, office.turn.wall
    fresh: list[Envelope] = []
    repeats: list[str] = []
    name, barred = None, None
    for envelope in parcel.mail:
        naturalise(envelope, parcel.sender)
        if envelope.recipient != name:  # mail comes in runs
            name = envelope.recipient
            barred = _why_barred(office, cluster, name)
        refusal = barred
        if not refusal and is_overdue(envelope, parcel.seen_at, parcel.wait_s, wall):
            refusal = overdue(parcel)
        is_keyed = envelope.terms and envelope.terms.keyed
        mark = f"{envelope.id}:{envelope.sent_at}" if is_keyed else envelope.id  # a key may be used again
        is_new = mark not in journal.arrivals if refusal else journal.arrivals.add(mark)
        if is_keyed and office.knows_key(envelope):
            is_new = False
        if not is_new:
            repeats.append(envelope.id)
        elif refusal:
            refusals.append(Outcome(envelope.id, NO_REPLY, refusal))
        else:
            fresh.append(envelope)
    take_in(office, fresh, parcel.sender)
    return repeats


def _why_barred(office: Office, cluster: Cluster, name: str) -> Failure | None:
    child, node = child_of(name), cluster.node
    if child not in cluster.expose:
        mend = suggest(child, cluster.expose) if cluster.expose else "List it in that node's expose."
        return Failure("unknown_actor", f"node {node!r} exposes no child named {child!r}. {mend}")
    if child not in office.boxes:
        return Failure("unknown_actor", f"node {node!r} exposes {child!r}, but its tree has no such actor.")
    if not office.takes_mail(name):
        return Failure("unknown_actor", f"on node {node!r}, {office.why_unknown(name)}")
    return None
