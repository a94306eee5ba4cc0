"""Who hears a topic, and the copy that each one gets."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...protocols import topics, tracecontext
from ...protocols.addresses import AT
from ...protocols.envelope import Envelope, Failure, Terms
from .mailbox import Mailbox

if TYPE_CHECKING:
    from .office import Office


def subscribers_here(office: Office, topic: str) -> list[Mailbox]:
    return [box for box in office.subscribers.values() if topics.matches_any(box.spec.subscribe, topic)]


def audience(office: Office, topic: str) -> list[Mailbox]:
    """The mailboxes that a publication fills. In a cluster, "topic@node" is for that node alone."""
    if (exchange := office.exchange) is None:
        return subscribers_here(office, topic)
    topic, at, node = topic.partition(AT)
    here = subscribers_here(office, topic) if not at or node == exchange.name else []
    if at:
        return here + _boxes(office, exchange.directory.subscribers(topic, node))
    names = [exchange.names.resolve(box.name) for box in here] + exchange.directory.subscribers(topic)
    return _boxes(office, names)


def _boxes(office: Office, names: list[str]) -> list[Mailbox]:
    return [box for name in dict.fromkeys(names) if (box := office.box_for(name))]


def fan_out(office: Office, publication: Envelope, terms: Terms) -> None:
    topic = publication.recipient
    if office.exchange and AT in topic:
        topic, _, node = topic.partition(AT)
        if node != office.exchange.name and node not in office.exchange.directory.peers:
            return office.bury(publication, Failure("unknown_actor", office.exchange.directory.no_such(node)))
    copies = []
    for box in audience(office, publication.recipient):
        copy = office.compose(box.name, publication.kind, publication.payload, publication)
        copy.sender, copy.priority = publication.sender, publication.priority
        copy.version = publication.version
        copy.terms = Terms(due_at=terms.due_at, expires_at=terms.expires_at, topic=topic)
        copy.terms.place, copy.terms.born_at = publication.serial, publication.born_at
        tracecontext.inherit(copy, publication)
        copies.append(copy)
    office.finish(publication, "handled", counted=False)
    return office.post(copies, resolved=True)
