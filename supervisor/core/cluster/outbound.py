"""What this node has for others. One parcel at a time is on its way to each, which keeps the order.

Nothing here trusts the stream to keep anything. Whenever either side connects anew, all mail that has no
outcome yet is sent again, and the other side drops what it has had.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from ....protocols import parcels
from ....protocols.addresses import ANY_NODE
from ....protocols.cluster import Cluster
from ....protocols.envelope import NO_REPLY, Envelope, Outcome, payload_bytes
from ....protocols.frames import Item, pack
from ....protocols.parcels import BRIDGE, Parcel
from ...journal.format import Ending
from ..office import Office
from ..outpost import MAX_AWAY, Outpost
from .directory import Directory

FORGOTTEN = "outcome_unknown"
"""The reason with which a node answers a repeat of a message whose outcome it no longer has."""

_PARCEL_MESSAGES = 2000
_PARCEL_BYTES = 2**19
_NO_DEAD_LETTER = ("cancelled", FORGOTTEN)


@dataclass(slots=True)
class Courier:
    next: Parcel
    on_its_way: Parcel | None = None


class Outbound:
    def __init__(self, office: Office, cluster: Cluster, directory: Directory) -> None:
        self._office = office
        self._turn = office.turn
        self._cluster = cluster
        self._directory = directory
        self._couriers: dict[str, Courier] = {}
        self._empty = Parcel(cluster.node)
        self.on_told: Callable[[list[Outcome]], None]
        self.on_stray: Callable[[str], None]

    def next_parcel(self, node: str) -> Parcel:
        if node not in self._couriers:
            self._couriers[node] = Courier(Parcel(self._cluster.node))
        return self._couriers[node].next

    @property
    def is_busy(self) -> bool:
        """Mail counts even for a node that is away, which may come back while this one is."""
        return any(
            (courier.on_its_way or courier.next != self._empty)
            if self._directory.is_up(node)
            else (courier.on_its_way and courier.on_its_way.mail)
            for node, courier in self._couriers.items()
        )

    def recall(self, box: Outpost, envelope: Envelope) -> None:
        """Ask whoever may have a cancelled message to stop it."""
        if box.node == ANY_NODE:
            nodes = [peer.card.node for peer in self._directory.members(box.remote_name) if peer.is_up]
        else:
            nodes = [box.node] if box.node in self._directory.peers else []
        for node in nodes:
            if len(cancels := self.next_parcel(node).cancels) < 2 * MAX_AWAY:
                cancels.append(envelope.id)

    # Sending

    def gather(self) -> None:
        """Take what this turn has to say to callers on other nodes."""
        turn = self._turn
        for identity in [identity for identity in turn.outcomes if identity.startswith(BRIDGE)]:
            node, outcomes = identity.removeprefix(BRIDGE), turn.outcomes.pop(identity)
            if node == self._cluster.node:
                self.on_told(outcomes)
            else:
                self.next_parcel(node).outcomes += outcomes
        if any(isinstance(frame, Item) for _, frame in turn.held):
            held, turn.held = turn.held, []
            for identity, frame in held:
                if isinstance(frame, Item) and identity.startswith(BRIDGE):
                    self.next_parcel(identity.removeprefix(BRIDGE)).items.append(frame)
                else:
                    turn.held.append((identity, frame))

    def ship(self, session: str) -> None:
        for box in self._office.outposts.values():
            if box.in_lanes and box.node in self._directory.peers:
                self.next_parcel(box.node)
        for node, courier in self._couriers.items():
            if courier.on_its_way is None:
                self._load(node, courier.next)
                if courier.next != self._empty:
                    parcel = courier.on_its_way = courier.next
                    courier.next = Parcel(self._cluster.node, outcomes=_cut_rest(parcel.outcomes))
                    self._turn.held.append((BRIDGE, parcels.Ship(session, node, pack(parcel))))

    def _load(self, node: str, parcel: Parcel) -> None:
        if (peer := self._directory.peers.get(node)) is None:
            return
        outposts, size = self._office.outposts, 0
        for box in [box for box in outposts.values() if box.node == node and box.in_lanes]:
            offer = peer.card.offers.get(box.remote_name)
            while size < _PARCEL_BYTES and len(parcel.mail) < _PARCEL_MESSAGES:
                room = _PARCEL_MESSAGES - len(parcel.mail)
                if not (mail := box.send_off(offer.mailbox_size if offer else MAX_AWAY, room)):
                    break
                parcel.mail += mail
                size += payload_bytes(mail)
                outposts[box.name] = outposts.pop(box.name)  # the others go first next time
        if parcel.mail:
            parcel.wait_s, parcel.seen_at = self._cluster.wait_s, peer.seen_at

    def shipped(self, node: str, *, is_stored: bool) -> None:
        courier = self._couriers[node]
        assert courier.on_its_way
        if is_stored:
            self.on_told(courier.on_its_way.outcomes)
            courier.on_its_way = None
        elif node in self._directory.peers:
            self._begin_again(node, courier)
        else:  # it was forgotten, so nobody is left to tell
            self.on_told(courier.on_its_way.outcomes + courier.next.outcomes)
            del self._couriers[node]

    def start_over(self) -> None:
        """After our own connection broke, nothing that was on its way is known to have got there."""
        for node, courier in self._couriers.items():
            self._begin_again(node, courier)

    def _begin_again(self, node: str, courier: Courier) -> None:
        if lost := courier.on_its_way:
            for part in ("cancels", "outcomes", "refusals", "items", "took"):
                getattr(courier.next, part)[:0] = getattr(lost, part)
            courier.on_its_way = None
        self.send_again(node)

    def send_again(self, node: str) -> None:
        for box in self._office.outposts.values():
            if box.node == node:
                box.rewind(list(box.away.values()))

    # Hearing back

    def find(self, message_id: str, node: str) -> tuple[Outpost, Envelope] | None:
        """The message with this id, if that node is one to say what became of it."""
        envelope = self._office.pending.get(message_id)
        if envelope is None or envelope.id != message_id:
            return None
        box = self._office.home_of(envelope)
        return (box, envelope) if isinstance(box, Outpost) and box.node in (node, ANY_NODE) else None

    def settle(self, parcel: Parcel) -> None:
        office, handled = self._office, Ending("", "handled", [], self._turn.wall, [], {})
        for outcome in parcel.outcomes:
            if not (found := self.find(outcome.id, parcel.sender)):
                self.on_stray(outcome.id)
                continue
            box, envelope = found
            box.withdraw(envelope)
            if failure := outcome.failure:
                office.finish(envelope, "cancelled" if failure.reason in _NO_DEAD_LETTER else "dead", failure)
                continue
            if outcome.reply != NO_REPLY:
                handled.replies[len(handled.serials)] = outcome.reply
            handled.serials.append(envelope.serial)
            office.changed[box] = None
            outcome.id = envelope.asked_id
            office.close(envelope, outcome)
        if handled.serials:
            office.journal.end(handled)
        for refusal in parcel.refusals:
            if refusal.failure and (found := self.find(refusal.id, parcel.sender)):
                found[0].withdraw(found[1])
                office.turn_away(found[1], refusal.failure)


def _cut_rest(outcomes: list[Outcome]) -> list[Outcome]:
    """Leave a parcel's worth in the list, and return the others."""
    sizes = itertools.accumulate(len(outcome.reply) for outcome in outcomes)
    count = next((place + 1 for place, size in enumerate(sizes) if size > _PARCEL_BYTES), len(outcomes))
    rest, outcomes[count:] = outcomes[count:], []
    return rest
