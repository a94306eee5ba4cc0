"""This node's place in a cluster: what the bridge says each turn, and what it is told in return."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from ...protocols import cluster_frames, frames
from ...protocols.addresses import ANY_NODE, child_of
from ...protocols.cluster import Cluster
from ...protocols.cluster_frames import BRIDGE, ExposedChild, NodeInfo, PeerBatch
from ...protocols.envelope import Failure
from ...protocols.records import Down
from ..core.mail.messages import MessageTable
from ..tree import Tree
from . import inbound
from .claims import Claims
from .names import Names
from .outbound import Outbound
from .peers import Peers
from .pools import Pools
from .remote_mailboxes import RemoteMailboxes

_MAX_DOWNS = 1000


class ClusterMember:
    def __init__(self, messages: MessageTable, tree: Tree, cluster: Cluster, card: NodeInfo) -> None:
        self._messages = messages
        self._turn = messages.turn
        self._tree = tree
        self._card = card
        self.cluster = cluster
        self.name = cluster.node
        self.directory = Peers(messages)
        self.outbound = Outbound(messages, cluster, self.directory)
        self.pools = Pools(messages, tree, cluster, self.directory, self.outbound)
        self.claims = Claims(messages, self.pools.told)
        self.names = Names(messages, tree, cluster)
        self.remote_boxes = RemoteMailboxes(
            messages, cluster, self.directory, self.pools, lambda: bool(self.session)
        )
        self.directory.on_down, self.directory.on_new_session = self._lose, self.outbound.send_again
        self.outbound.on_told, self.outbound.on_stray = self.pools.told, self.pools.note_done_elsewhere
        self.on_down: Callable[[str, Down], None]
        self.news: list[cluster_frames.FromBridge] = []
        self.session = ""
        self.has_joined = False
        self.trouble: str | None = "It has not reached NATS yet."
        self._causes: set[str] = set()
        self._owes_word = True
        self._seen_at: float | None = None
        self._turn.steady_timers.set("pulse", self._turn.now + cluster._beat_s, self._pulse)

    # Each turn

    def take_news(self) -> None:
        news, self.news, stored = self.news, [], 0
        for note in news:
            match note:
                case cluster_frames.Arrived():
                    stored += self._open(note.body)
                case cluster_frames.SentToPeer():
                    self.outbound.shipped(note.node, is_stored=note.is_stored)
                case cluster_frames.JobsBorrowed():
                    self.pools.borrow(note)
                case cluster_frames.Enqueued():
                    self.pools.enqueued(note)
                case cluster_frames.Missing():
                    self.pools.queue_again(note)
                case cluster_frames.Verdicts():
                    self.claims.settle(note.won)
                case cluster_frames.Seen():
                    self.directory.see(note.card, is_fresh=True)
                case cluster_frames.Erased() if note.node in self.directory.peers:
                    self._erase(note.node)
                case cluster_frames.Joined():
                    stored = 0
                    self._join(note)
                case cluster_frames.Disconnected():
                    self._part(note)
        if stored and self.session:
            self._turn.held.append((BRIDGE, cluster_frames.InboxStored(self.session, stored)))

    def dispatch(self) -> None:
        """Last in a turn. What it says is held, like all else, until the journal has committed."""
        if self.session:
            self.pools.fill(self.session)
            self.claims.ask(self.session)
        self.outbound.gather()
        if self.session:
            self.pools.review(self.session)
            self.outbound.ship(self.session)

    @property
    def is_busy(self) -> bool:
        return bool(self.session) and (self.outbound.is_busy or self.pools.is_busy or bool(self.claims.held))

    def _open(self, body: bytes) -> bool:
        """False if the stream is to keep it. A node that is stopping takes answers, but no more mail."""
        messages, batch = self._messages, cluster_frames.unpack_batch(body)
        if batch is None:
            self._turn.log(logging.WARNING, "Something that is not from a node was in this node's inbox.")
            return not self._tree.ending
        if batch.mail and not self._tree.ending:
            refusals = self.outbound.next_batch(batch.sender).refusals
            if repeats := inbound.admit(messages, self.cluster, batch, refusals):
                messages.journal.commit(self._turn.wall)  # their outcomes are read from the journal
                inbound.answer_repeats(messages, repeats, batch.sender)
        for message_id in batch.cancels:
            messages.streams.cancel(message_id)
        for item in batch.items:
            if found := self.outbound.find(item.id, batch.sender):
                messages.streams.relay(found[1], item, partial(self._say_taken, batch, item))
        for took in batch.took:
            messages.streams.took(took)
        self.outbound.settle(batch)
        for down in batch.downs:
            self.on_down(batch.sender, down)
        return not self._tree.ending

    def _say_taken(self, batch: PeerBatch, item: frames.Item) -> None:
        self.outbound.next_batch(batch.sender).took.append(frames.ItemAck(item.id, item.run, item.number))

    # Joining and parting

    def card(self) -> NodeInfo:
        cluster, offers = self.cluster, {}
        for name in (*cluster.expose, *cluster.pools):
            if box := self._messages.boxes.get(name):
                is_pooled = self.pools.own_box(name) is not None
                spec = box.spec
                offers[name] = ExposedChild(
                    spec.mailbox_size, tuple(spec.subscribe), name in cluster.expose, is_pooled
                )
        return msgspec.structs.replace(self._card, offers=offers)

    def _join(self, joined: cluster_frames.Joined) -> None:
        self.session, self.has_joined, self.trouble = joined.session, True, None
        # Only a connection that lasts ends a trouble, or one that breaks at once would flood the log.
        self._turn.steady_timers.set("calm", self._turn.now + self.cluster.timeout_s, self._causes.clear)
        if self._owes_word:
            self._owes_word = False
            self._messages.events.emit("joined", "", f"This node has joined its cluster as {self.name!r}.")
        for card in joined.cards:
            self.directory.see(card, is_fresh=False)
        self.outbound.start_over()
        self.pools.start_over(joined)
        self.claims.start_over()

    def _part(self, parted: cluster_frames.Disconnected) -> None:
        self._seen_at = self._turn.wall if self.session else self._seen_at
        self.session, self.trouble = "", parted.why
        self._turn.steady_timers.drop("calm")
        if parted.cause not in self._causes:
            self._owes_word = True
            self._causes.add(parted.cause)
            text = f"{parted.why} Local actors keep working, and mail for other nodes waits."
            self._messages.events.emit("cut_off", "", text, level=logging.ERROR)

    def _pulse(self) -> None:
        turn = self._turn
        turn.steady_timers.set("pulse", turn.now + self.cluster._beat_s, self._pulse)
        turn.frames.append((BRIDGE, cluster_frames.BridgeHeartbeat(self.card(), self.pools.tickets)))
        self.remote_boxes.review()

    def tell_down(self, down: Down) -> None:
        if child_of(down.name) in self.cluster.expose and not self._tree.ending:
            for node in filter(self.directory.is_up, self.directory.peers):
                if len(downs := self.outbound.next_batch(node).downs) < _MAX_DOWNS:
                    downs.append(down)

    def _lose(self, node: str) -> None:
        self.on_down(node, Down("", "node_down"))
        self._messages.streams.leave_all((BRIDGE + node).__eq__)
        self.remote_boxes.expire_sent_to(node)

    # For operators

    def remote_status(self, name: str) -> dict[str, Any]:
        """The fields of a `Status` for a name that is elsewhere."""
        box = self.remote_boxes.get(child_of(self.names.resolve(name)))
        state = "running" if box.is_reachable() else "stopped"
        fields = {"name": name, "kind": "remote", "parent": None, "state": state, "queued": box.size}
        return fields | {"restart": "permanent", "restarts": 0}

    def forget(self, node: str) -> Failure | None:
        if node == self.name or self.directory.is_up(node):
            return Failure("running", f"Node {node!r} is up. Stop it first.")
        if node not in {status["name"] for status in self.statuses()}:
            return Failure("not_found", f"Nothing was forgotten: {self.directory.no_such(node)}")
        if not self.session:
            return Failure("not_found", f"This node is cut off, so it cannot tell the others. {self.trouble}")
        self._erase(node)
        self._turn.held.append((BRIDGE, cluster_frames.Erase(node)))
        return None

    def _erase(self, node: str) -> None:
        self.directory.erase(node)
        for box in self.remote_boxes.of(node):
            self._messages.empty(box, Failure("unreachable", f"node {node!r} was forgotten"))

    def statuses(self) -> list[dict[str, Any]]:
        """The fields of each `NodeStatus`."""
        waiting: dict[str, int] = {}
        for box in self._messages.remote_boxes.values():
            if box.size:
                waiting[box.node] = waiting.get(box.node, 0) + box.size
        state, seen_at = ("up", self._turn.wall) if self.session else ("down", self._seen_at)
        found = [_status(self.name, state, seen_at, self.card().offers, waiting.pop(ANY_NODE, 0))]
        found[0]["here"] = True
        for node, peer in sorted(self.directory.peers.items()):
            state = "up" if peer.is_up else "left" if peer.card.left else "down"
            found.append(_status(node, state, peer.seen_at, peer.card.offers, waiting.pop(node, 0)))
        return found + [_status(node, "unknown", None, {}, count) for node, count in sorted(waiting.items())]


def _status(
    node: str, state: str, at: float | None, offers: dict[str, ExposedChild], waiting: int
) -> dict[str, Any]:
    return {
        "name": node,
        "state": state,
        "last_seen_at": at,
        "expose": [name for name, offer in offers.items() if offer.exposed],
        "pools": [name for name, offer in offers.items() if offer.pooled],
        "waiting": waiting,
    }
