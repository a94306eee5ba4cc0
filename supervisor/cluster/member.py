"""This node's place in a cluster: what the bridge says each tick, and what it is told in return."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import msgspec

from ...protocols import cluster_frames, frames
from ...protocols.addresses import ANY_NODE, AT, child_of, node_of, on_node
from ...protocols.cluster import Cluster
from ...protocols.cluster_frames import BRIDGE, ExposedChild, NodeInfo, PeerBatch
from ...protocols.envelope import Envelope, Failure
from ...protocols.records import Down
from ..core.cluster_link import ClusterLink
from ..core.mail.cancellations import Cancellations
from ..core.mail.mailbox import Mailbox
from ..core.mail.messages import MessageTable
from ..core.mail.remote_mailbox import RemoteMailbox
from ..core.processes.watches import Watches
from ..journal.schema import RetryState
from ..tree import Tree
from . import inbound
from .claims import Claims
from .outbound import Outbound
from .peers import Peers
from .pools import Pools
from .remote_mailboxes import RemoteMailboxes
from .tickets import Tickets

_MAX_DOWNS = 1000


class ClusterMember(ClusterLink):
    name: str

    def __init__(
        self,
        cluster: Cluster,
        node_info: NodeInfo,
        messages: MessageTable,
        tree: Tree,
        cancellations: Cancellations,
        watches: Watches,
    ) -> None:
        self._messages = messages
        self._mailboxes = messages.mailboxes
        self._tick = messages.tick
        self._tree = tree
        self._node_info = node_info
        self._cancellations = cancellations
        self._watches = watches
        self.cluster = cluster
        self.name = cluster.node
        self._homes = {on_node(address, None): address.partition(AT)[2] for address in cluster.remote}
        self._tickets = tickets = Tickets()
        self._peers = peers = Peers(messages, self._lose, self._send_again)
        self._outbound = Outbound(messages, cluster, peers, tickets)
        self._pools = Pools(messages, tree, cluster, peers, self._outbound, tickets)
        self._claims = Claims(messages, tickets.note_told)
        self._remote_boxes = RemoteMailboxes(
            messages, cluster, peers, self._pools, lambda: bool(self.session)
        )
        self._news: list[cluster_frames.FromBridge] = []
        self.session = ""
        self.has_joined = False
        self.trouble: str | None = "It has not reached NATS yet."
        self._causes: set[str] = set()
        self._owes_word = True
        self._seen_at: float | None = None
        self._tick.steady_timers.set("pulse", self._tick.now + cluster._beat_s, self._pulse)

    # Names

    def locate(self, name: str) -> str:
        child = child_of(name)
        if child in self._homes and child not in self._mailboxes:
            name = on_node(name, self._homes[child])
        return on_node(name, None) if node_of(name) == self.cluster.node else name

    def resolve(self, name: str) -> str:
        box = self._mailboxes.get(name)
        is_pooled = name in self.cluster.pools and not (box and box.spec.keyed)
        return on_node(name, ANY_NODE) if is_pooled else self.locate(name)

    def is_elsewhere(self, name: str) -> bool:
        return not self._tree.view(name) and node_of(self.resolve(name)) is not None

    def readdress(self, mail: list[Envelope]) -> None:
        name = address = None
        for envelope in mail:
            if envelope.recipient != name:  # mail comes in runs
                name, address = envelope.recipient, self.resolve(envelope.recipient)
            if address and not (envelope.headers and envelope.headers.published):
                envelope.recipient = address

    def mailbox_for(self, name: str) -> RemoteMailbox:
        return self._remote_boxes.get(name)

    def audience(self, topic: str, subscribers_here: Callable[[str], list[str]]) -> list[str]:
        """The topic "topic@node" is for that node alone."""
        topic, at, node = topic.partition(AT)
        here = subscribers_here(topic) if not at or node == self.name else []
        if at:
            return here + self._peers.subscribers(topic, node)
        return [*map(self.resolve, here), *self._peers.subscribers(topic)]

    def why_no_node(self, node: str) -> str | None:
        return None if node == self.name or node in self._peers.peers else self._peers.no_such(node)

    # Messages

    def hold_for_claims(self, box: Mailbox, done: list[Envelope], results: frames.Results) -> set[str]:
        return self._claims.hold(box, done, results) if results.output else set()

    @property
    def unclaimed(self) -> Iterable[Envelope]:
        return (envelope for envelope, _ in self._claims.waiting.values())

    @property
    def awaits_claims(self) -> bool:
        return bool(self.session and self._claims.waiting)

    def recall(self, box: RemoteMailbox, envelope: Envelope) -> None:
        self._outbound.recall(box, envelope)

    def restore_finished(self, envelope: Envelope, stored: bytes) -> None:
        self._claims.restore(envelope, stored)

    def restore_borrowed(self, envelope: Envelope) -> None:
        self._pools.end_loan(envelope)

    def restore_sent(self, box: RemoteMailbox, envelope: Envelope, progress: RetryState) -> None:
        self._pools.restore(box, envelope, progress)

    # Each tick

    def hear(self, news: list[cluster_frames.FromBridge]) -> None:
        self._news += news

    @property
    def has_news(self) -> bool:
        return bool(self._news)

    def take_news(self) -> None:
        news, self._news, stored = self._news, [], 0
        for note in news:
            match note:
                case cluster_frames.Arrived():
                    stored += self._open(note.body)
                case cluster_frames.SentToPeer():
                    self._outbound.shipped(note.node, is_stored=note.is_stored)
                case cluster_frames.JobsBorrowed():
                    self._pools.borrow(note)
                case cluster_frames.Enqueued():
                    self._pools.enqueued(note)
                case cluster_frames.Missing():
                    self._pools.queue_again(note)
                case cluster_frames.Verdicts():
                    self._claims.settle(note.won)
                case cluster_frames.Seen():
                    self._peers.see(note.node_info, is_fresh=True)
                case cluster_frames.Erased() if note.node in self._peers.peers:
                    self._erase(note.node)
                case cluster_frames.Joined():
                    stored = 0
                    self._join(note)
                case cluster_frames.Disconnected():
                    self._part(note)
        if stored and self.session:
            self._tick.held_frames.append((BRIDGE, cluster_frames.InboxStored(self.session, stored)))

    def dispatch(self) -> None:
        if self.session:
            self._pools.fill(self.session)
            self._claims.ask(self.session)
        self._outbound.gather()
        if self.session:
            self._pools.review(self.session)
            self._outbound.ship(self.session)

    @property
    def is_busy(self) -> bool:
        return bool(self.session) and (
            self._outbound.is_busy or self._pools.is_busy or bool(self._claims.waiting)
        )

    def _open(self, body: bytes) -> bool:
        """False if the stream is to keep it. A node that is stopping takes answers, but no more mail."""
        messages, batch = self._messages, cluster_frames.unpack_batch(body)
        if batch is None:
            self._tick.log(logging.WARNING, "Something that is not from a node was in this node's inbox.")
            return not self._tree.ending
        if batch.mail and not self._tree.ending:
            refusals = self._outbound.next_batch(batch.sender).refusals
            if repeats := inbound.admit(messages, self.cluster, batch, refusals):
                messages.journal.commit(self._tick.wall)  # their outcomes are read from the journal
                inbound.answer_repeats(messages, repeats, batch.sender)
        for message_id in batch.cancels:
            self._cancellations.cancel(message_id)
        for item in batch.items:
            if found := self._outbound.find(item.id, batch.sender):
                messages.streams.relay(found[1], item, partial(self._say_taken, batch, item))
        for took in batch.took:
            messages.streams.took(took)
        self._outbound.settle(batch)
        for down in batch.downs:
            self._watches.on_remote_down(batch.sender, down)
        return not self._tree.ending

    def _say_taken(self, batch: PeerBatch, item: frames.Item) -> None:
        self._outbound.next_batch(batch.sender).took.append(frames.ItemAck(item.id, item.run, item.number))

    # Joining and parting

    def node_info(self) -> NodeInfo:
        cluster, offers = self.cluster, {}
        for name in (*cluster.expose, *cluster.pools):
            if box := self._mailboxes.get(name):
                is_pooled = self._pools.own_box(name) is not None
                spec = box.spec
                offers[name] = ExposedChild(
                    spec.mailbox_size, tuple(spec.subscribe), name in cluster.expose, is_pooled
                )
        return msgspec.structs.replace(self._node_info, offers=offers)

    def _join(self, joined: cluster_frames.Joined) -> None:
        self.session, self.has_joined, self.trouble = joined.session, True, None
        # Only a connection that lasts ends a trouble, or one that breaks at once would flood the log.
        self._tick.steady_timers.set("calm", self._tick.now + self.cluster.timeout_s, self._causes.clear)
        if self._owes_word:
            self._owes_word = False
            self._messages.events.emit("joined", "", f"This node has joined its cluster as {self.name!r}.")
        for node_info in joined.node_infos:
            self._peers.see(node_info, is_fresh=False)
        self._outbound.start_over()
        self._pools.start_over(joined)
        self._claims.start_over()

    def _part(self, parted: cluster_frames.Disconnected) -> None:
        self._seen_at = self._tick.wall if self.session else self._seen_at
        self.session, self.trouble = "", parted.why
        self._tick.steady_timers.drop("calm")
        if parted.cause not in self._causes:
            self._owes_word = True
            self._causes.add(parted.cause)
            text = f"{parted.why} Local actors keep working, and mail for other nodes waits."
            self._messages.events.emit("cut_off", "", text, level=logging.ERROR)

    def _pulse(self) -> None:
        tick = self._tick
        tick.steady_timers.set("pulse", tick.now + self.cluster._beat_s, self._pulse)
        tickets = [tickets[-1] for tickets in self._tickets.open.values()]
        tick.frames.append((BRIDGE, cluster_frames.BridgeHeartbeat(self.node_info(), tickets)))
        self._remote_boxes.review()

    def tell_down(self, down: Down) -> None:
        if child_of(down.name) in self.cluster.expose and not self._tree.ending:
            for node in filter(self._peers.is_up, self._peers.peers):
                if len(downs := self._outbound.next_batch(node).downs) < _MAX_DOWNS:
                    downs.append(down)

    def _send_again(self, node: str) -> None:
        self._outbound.send_again(node)

    def _lose(self, node: str) -> None:
        self._watches.on_remote_down(node, Down("", "node_down"))
        self._cancellations.leave_streams((BRIDGE + node).__eq__)
        self._remote_boxes.expire_sent_to(node)

    # For operators

    def remote_status(self, name: str) -> dict[str, Any] | None:
        if not self.is_elsewhere(name):
            return None
        box = self._remote_boxes.get(child_of(self.resolve(name)))
        state = "running" if box.is_reachable() else "stopped"
        fields = {"name": name, "kind": "remote", "parent": None, "state": state, "queued": box.size}
        return fields | {"restart": "permanent", "restarts": 0}

    def forget(self, node: str) -> Failure | None:
        if node == self.name or self._peers.is_up(node):
            return Failure("running", f"Node {node!r} is up. Stop it first.")
        if node not in {status["name"] for status in self.statuses()}:
            return Failure("not_found", f"Nothing was forgotten: {self._peers.no_such(node)}")
        if not self.session:
            return Failure("not_found", f"This node is cut off, so it cannot tell the others. {self.trouble}")
        self._erase(node)
        self._tick.held_frames.append((BRIDGE, cluster_frames.Erase(node)))
        return None

    def _erase(self, node: str) -> None:
        self._peers.erase(node)
        for box in self._remote_boxes.of(node):
            self._messages.empty(box, Failure("unreachable", f"node {node!r} was forgotten"))

    def statuses(self) -> list[dict[str, Any]]:
        waiting: dict[str, int] = {}
        for box in self._mailboxes.remote.values():
            if box.size:
                waiting[box.node] = waiting.get(box.node, 0) + box.size
        state, seen_at = ("up", self._tick.wall) if self.session else ("down", self._seen_at)
        found = [_status(self.name, state, seen_at, self.node_info().offers, waiting.pop(ANY_NODE, 0))]
        found[0]["here"] = True
        for node, peer in sorted(self._peers.peers.items()):
            state = "up" if peer.is_up else "left" if peer.node_info.left else "down"
            found.append(_status(node, state, peer.seen_at, peer.node_info.offers, waiting.pop(node, 0)))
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
