"""The other nodes: what each offers, and whether it is up. It is journalled, so it holds while cut off."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec

from ...protocols import topics
from ...protocols.addresses import ANY_NODE, on_node
from ...protocols.cluster_frames import NodeInfo
from ...protocols.errors import suggest
from ...protocols.frames import pack
from ..core.mail.messages import MessageTable

_STATE = "$nodes"
"""No child can have this name."""


@dataclass(slots=True)
class Peer:
    node_info: NodeInfo
    seen_at: float
    """By our own clock, if we saw it happen."""
    is_up: bool = False


class Peers:
    def __init__(
        self, messages: MessageTable, on_down: Callable[[str], None], on_new_session: Callable[[str], None]
    ) -> None:
        self._messages = messages
        self._tick = messages.tick
        self._on_down = on_down
        self._on_new_session = on_new_session
        saved = messages.journal.state(_STATE)
        self.peers: dict[str, Peer] = msgspec.msgpack.decode(saved, type=dict[str, Peer]) if saved else {}
        for peer in self.peers.values():
            if peer.is_up:
                self._await_renewal(peer)

    def is_up(self, node: str) -> bool:
        return node in self.peers and self.peers[node].is_up

    def members(self, pool: str) -> list[Peer]:
        return [p for p in self.peers.values() if (offer := p.node_info.offers.get(pool)) and offer.pooled]

    def subscribers(self, topic: str, only_node: str | None = None) -> list[str]:
        return [
            on_node(name, ANY_NODE if offer.pooled and not only_node else node)
            for node, peer in self.peers.items()
            for name, offer in peer.node_info.offers.items()
            if only_node in (None, node) and (offer.exposed or not only_node)
            if topics.matches_any(offer.subscribe, topic)
        ]

    def no_such(self, node: str) -> str:
        mend = suggest(node, self.peers) if self.peers else "See `bulkheads nodes`."
        return f"no node named {node!r} has joined. {mend}"

    def see(self, node_info: NodeInfo, *, is_fresh: bool) -> None:
        """One that was read, rather than seen being written, is only as fresh as its own time says."""
        wall, peer = self._tick.wall, self.peers.get(node_info.node)
        old = peer.node_info if peer else None
        if node_info == old:
            return
        if peer is None:
            peer = self.peers[node_info.node] = Peer(node_info, 0.0)
        peer.node_info, peer.seen_at = node_info, wall if is_fresh else min(wall, node_info.seen_at)
        if node_info.left:
            self._lose(peer, "has stopped", logging.INFO)
        elif old and old.run != node_info.run:
            self._lose(peer, "has been started again", logging.WARNING)
        if not node_info.left and wall - peer.seen_at < node_info.timeout_s:
            self._await_renewal(peer)
            if not peer.is_up:
                peer.is_up = True
                self._messages.events.emit("node_up", f"@{node_info.node}", f"Node {node_info.node!r} is up.")
                self.save()
        if old is None or (old.session, old.offers) != (node_info.session, node_info.offers):
            self.save()
        if old is None or old.session != node_info.session:
            self._on_new_session(node_info.node)

    def erase(self, node: str) -> None:
        if peer := self.peers.get(node):
            self._lose(peer, "was forgotten", logging.INFO)
            del self.peers[node]
            self.save()

    def save(self) -> None:
        self._messages.journal.save_state(_STATE, pack(self.peers))

    def _await_renewal(self, peer: Peer) -> None:
        node_info = peer.node_info
        lose = partial(self._lose, peer, f"has not been heard for {node_info.timeout_s:g} s", logging.WARNING)
        self._tick.steady_timers.set(("peer", node_info.node), self._tick.now + node_info.timeout_s, lose)

    def _lose(self, peer: Peer, why: str, level: int) -> None:
        if peer.is_up:
            node, peer.is_up = peer.node_info.node, False
            self._messages.events.emit("node_down", f"@{node}", f"Node {node!r} {why}.", level=level)
            self.save()
            self._on_down(node)
