"""What this node has for others. One batch at a time is on its way to each, which keeps the order.

Nothing here trusts the stream to keep anything. Whenever either side connects anew, all mail that has no
outcome yet is sent again, and the other side drops what it has had.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from ...protocols import cluster_frames
from ...protocols.addresses import ANY_NODE
from ...protocols.cluster import Cluster
from ...protocols.cluster_frames import BRIDGE, PeerBatch
from ...protocols.envelope import NO_REPLY, Envelope, Outcome, payload_bytes
from ...protocols.frames import pack
from ..core.mail.messages import MessageTable
from ..core.mail.remote_mailbox import MAX_SENT, RemoteMailbox
from ..journal.schema import Completion
from .peers import Peers
from .tickets import Tickets

FORGOTTEN = "outcome_unknown"
"""The reason with which a node answers a repeat of a message whose outcome it no longer has."""

_BATCH_MESSAGES = 2000
_BATCH_BYTES = 2**19
_NO_DEAD_LETTER = ("cancelled", FORGOTTEN)


@dataclass(slots=True)
class PeerQueue:
    next: PeerBatch
    on_its_way: PeerBatch | None = None


class Outbound:
    def __init__(self, messages: MessageTable, cluster: Cluster, peers: Peers, tickets: Tickets) -> None:
        self._messages = messages
        self._pending = messages.pending
        self._mailboxes = messages.mailboxes
        self._tick = messages.tick
        self._cluster = cluster
        self._peers = peers
        self._queues: dict[str, PeerQueue] = {}
        self._empty = PeerBatch(cluster.node)
        self._tickets = tickets

    def next_batch(self, node: str) -> PeerBatch:
        if node not in self._queues:
            self._queues[node] = PeerQueue(PeerBatch(self._cluster.node))
        return self._queues[node].next

    @property
    def is_busy(self) -> bool:
        """Mail counts even for a node that is away, which may come back while this one is."""
        return any(
            (queue.on_its_way or queue.next != self._empty)
            if self._peers.is_up(node)
            else (queue.on_its_way and queue.on_its_way.mail)
            for node, queue in self._queues.items()
        )

    def recall(self, box: RemoteMailbox, envelope: Envelope) -> None:
        """Ask whoever may have a cancelled message to stop it."""
        if box.node == ANY_NODE:
            nodes = [peer.node_info.node for peer in self._peers.members(box.remote_name) if peer.is_up]
        else:
            nodes = [box.node] if box.node in self._peers.peers else []
        for node in nodes:
            if len(cancels := self.next_batch(node).cancels) < 2 * MAX_SENT:
                cancels.append(envelope.id)

    # Sending

    def gather(self) -> None:
        """Take what this tick has to say to callers on other nodes."""
        tick = self._tick
        for identity in [identity for identity in tick.outcomes if identity.startswith(BRIDGE)]:
            node, outcomes = identity.removeprefix(BRIDGE), tick.outcomes.pop(identity)
            if node == self._cluster.node:
                self._tickets.note_told(outcomes)
            else:
                self.next_batch(node).outcomes += outcomes
        for identity in [identity for identity in tick.items if identity.startswith(BRIDGE)]:
            self.next_batch(identity.removeprefix(BRIDGE)).items += tick.items.pop(identity)

    def ship(self, session: str) -> None:
        for box in self._mailboxes.remote.values():
            if box.in_lanes and box.node in self._peers.peers:
                self.next_batch(box.node)
        for node, queue in self._queues.items():
            if queue.on_its_way is None:
                self._load(node, queue.next)
                if queue.next != self._empty:
                    batch = queue.on_its_way = queue.next
                    queue.next = PeerBatch(self._cluster.node, outcomes=_cut_rest(batch.outcomes))
                    self._tick.held_frames.append(
                        (BRIDGE, cluster_frames.SendToPeer(session, node, pack(batch)))
                    )

    def _load(self, node: str, batch: PeerBatch) -> None:
        if (peer := self._peers.peers.get(node)) is None:
            return
        remote_boxes, size = self._mailboxes.remote, 0
        for box in [box for box in remote_boxes.values() if box.node == node and box.in_lanes]:
            offer = peer.node_info.offers.get(box.remote_name)
            while size < _BATCH_BYTES and len(batch.mail) < _BATCH_MESSAGES:
                room = _BATCH_MESSAGES - len(batch.mail)
                if not (mail := box.send_off(offer.mailbox_size if offer else MAX_SENT, room)):
                    break
                batch.mail += mail
                size += payload_bytes(mail)
                remote_boxes[box.name] = remote_boxes.pop(box.name)  # the others go first next time
        if batch.mail:
            batch.wait_s, batch.seen_at = self._cluster.wait_s, peer.seen_at

    def shipped(self, node: str, *, is_stored: bool) -> None:
        queue = self._queues[node]
        assert queue.on_its_way
        if is_stored:
            self._tickets.note_told(queue.on_its_way.outcomes)
            queue.on_its_way = None
        elif node in self._peers.peers:
            self._begin_again(node, queue)
        else:  # it was forgotten, so nobody is left to tell
            self._tickets.note_told(queue.on_its_way.outcomes + queue.next.outcomes)
            del self._queues[node]

    def start_over(self) -> None:
        """After our own connection broke, nothing that was on its way is known to have got there."""
        for node, queue in self._queues.items():
            self._begin_again(node, queue)

    def _begin_again(self, node: str, queue: PeerQueue) -> None:
        if lost := queue.on_its_way:
            for part in ("cancels", "outcomes", "refusals", "items", "took"):
                getattr(queue.next, part)[:0] = getattr(lost, part)
            queue.on_its_way = None
        self.send_again(node)

    def send_again(self, node: str) -> None:
        for box in self._mailboxes.remote.values():
            if box.node == node:
                box.rewind(list(box.away.values()))

    # Hearing back

    def find(self, message_id: str, node: str) -> tuple[RemoteMailbox, Envelope] | None:
        """The message with this id, if that node is one to say what became of it."""
        envelope = self._pending.get(message_id)
        if envelope is None or envelope.id != message_id:
            return None
        box = self._mailboxes.home_of(envelope)
        return (box, envelope) if isinstance(box, RemoteMailbox) and box.node in (node, ANY_NODE) else None

    def settle(self, batch: PeerBatch) -> None:
        messages, handled = self._messages, Completion("", "handled", [], self._tick.wall, [], {})
        for outcome in batch.outcomes:
            if not (found := self.find(outcome.id, batch.sender)):
                self._note_done_elsewhere(outcome.id)
                continue
            box, envelope = found
            box.withdraw(envelope)
            if failure := outcome.failure:
                messages.end_unhandled(
                    envelope, "cancelled" if failure.reason in _NO_DEAD_LETTER else "dead", failure
                )
                continue
            if outcome.reply != NO_REPLY:
                handled.replies[len(handled.serials)] = outcome.reply
            handled.serials.append(envelope.serial)
            self._mailboxes.mark_changed(box)
            outcome.id = envelope.asked_id
            messages.close(envelope, outcome)
        if handled.serials:
            messages.journal.end(handled)
        for refusal in batch.refusals:
            if refusal.failure and (found := self.find(refusal.id, batch.sender)):
                found[0].withdraw(found[1])
                messages.reject(found[1], refusal.failure)

    def _note_done_elsewhere(self, message_id: str) -> None:
        """Our own message runs here, and the queue no longer has it. If this run is cut short, it must."""
        if (state := self._pending.find_state(message_id)) and state.progress and state.progress.queued_in:
            state.progress.queued_in = ""
            state.progress.requeues += 1
            if envelope := self._pending.get(message_id):
                self._pending.save_progress(envelope)


def _cut_rest(outcomes: list[Outcome]) -> list[Outcome]:
    """Leave a batch's worth in the list, and return the others."""
    sizes = itertools.accumulate(len(outcome.reply) for outcome in outcomes)
    count = next((place + 1 for place, size in enumerate(sizes) if size > _BATCH_BYTES), len(outcomes))
    rest, outcomes[count:] = outcomes[count:], []
    return rest
