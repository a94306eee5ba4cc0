"""Who hears a topic, and the copy that each one gets."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ....protocols import topics, tracecontext
from ....protocols.addresses import AT
from ....protocols.envelope import Envelope, Failure, Headers
from .mailbox import Mailbox

if TYPE_CHECKING:
    from .messages import MessageTable


def subscribers_here(messages: MessageTable, topic: str) -> list[Mailbox]:
    return [box for box in messages.subscribers.values() if topics.matches_any(box.spec.subscribe, topic)]


def audience(messages: MessageTable, topic: str) -> list[Mailbox]:
    """The mailboxes that a publication fills. In a cluster, "topic@node" is for that node alone."""
    if (member := messages.member) is None:
        return subscribers_here(messages, topic)
    topic, at, node = topic.partition(AT)
    here = subscribers_here(messages, topic) if not at or node == member.name else []
    if at:
        return here + _boxes(messages, member.directory.subscribers(topic, node))
    names = [member.names.resolve(box.name) for box in here] + member.directory.subscribers(topic)
    return _boxes(messages, names)


def _boxes(messages: MessageTable, names: list[str]) -> list[Mailbox]:
    return [box for name in dict.fromkeys(names) if (box := messages.box_for(name))]


def fan_out(messages: MessageTable, publication: Envelope, headers: Headers) -> None:
    topic = publication.recipient
    if messages.member and AT in topic:
        topic, _, node = topic.partition(AT)
        if node != messages.member.name and node not in messages.member.directory.peers:
            return messages.bury(
                publication, Failure("unknown_actor", messages.member.directory.no_such(node))
            )
    copies = []
    for box in audience(messages, publication.recipient):
        copy = messages.compose(box.name, publication.kind, publication.payload, publication)
        copy.sender, copy.priority = publication.sender, publication.priority
        copy.version = publication.version
        copy.headers = Headers(due_at=headers.due_at, expires_at=headers.expires_at, topic=topic)
        copy.headers.place, copy.headers.born_at = publication.serial, publication.born_at
        tracecontext.inherit(copy, publication)
        copies.append(copy)
    messages.finish(publication, "handled", counted=False)
    return messages.post(copies, resolved=True)
