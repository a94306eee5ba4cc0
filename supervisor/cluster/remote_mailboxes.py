"""The mailboxes for other nodes: when each is made and dropped, and how long its mail may wait."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable
from functools import partial

from ...protocols import cluster_frames
from ...protocols.addresses import ANY_NODE
from ...protocols.cluster import Cluster
from ...protocols.envelope import Failure
from ..core.mail.messages import MessageTable
from ..core.mail.remote_mailbox import RemoteMailbox
from .peers import Peers
from .pools import Pools

_JOINING_S = 3.0
"""How long a call waits for a node that has never been seen, in case it is starting too."""
_DEAD_LETTERS_AT_ONCE = 5000


class RemoteMailboxes:
    def __init__(
        self,
        messages: MessageTable,
        cluster: Cluster,
        peers: Peers,
        pools: Pools,
        is_joined: Callable[[], bool],
    ) -> None:
        self._messages = messages
        self._mailboxes = messages.mailboxes
        self._tick = messages.tick
        self._cluster = cluster
        self._peers = peers
        self._pools = pools
        self._is_joined = is_joined
        self._strangers: set[str] = set()
        """Remote mailboxes that lead nowhere, of which the log has told."""
        self._tick.steady_timers.set(
            "patience", self._tick.now + 2 * cluster.timeout_s, self._give_up_on_overdue
        )

    def get(self, name: str) -> RemoteMailbox:
        if (box := self._mailboxes.remote.get(name)) is None:
            box = self._mailboxes.remote[name] = RemoteMailbox(name, self._messages.fetch)
            box.is_reachable = partial(self._is_reachable, box)
        return box

    def _is_reachable(self, box: RemoteMailbox) -> bool:
        if box.node != ANY_NODE:
            return self._peers.is_up(box.node)
        members = self._peers.members(box.remote_name)
        return bool(
            self._is_joined() and (self._pools.own_box(box.remote_name) or any(p.is_up for p in members))
        )

    def of(self, node: str) -> list[RemoteMailbox]:
        return [box for box in self._mailboxes.remote.values() if box.node == node]

    def review(self) -> None:
        """Drop those that are not in use, and see to those that lead nowhere."""
        for box in list(self._mailboxes.remote.values()):
            if not (box.size or box.producers):
                del self._mailboxes.remote[box.name]
                self._strangers.discard(box.name)
            elif self._is_joined() and (why := self._why_nowhere(box)):
                self._review_stranger(box, why)

    def expire_sent_to(self, node: str) -> None:
        """That node is down, so it will not say that the time has run out."""
        for box in self.of(node):
            for envelope in list(box.away.values()):
                if envelope.headers and 0 < envelope.headers.expires_at <= self._tick.wall:
                    self._messages.expire(box, envelope)

    def _why_nowhere(self, box: RemoteMailbox) -> str | None:
        if box.node == ANY_NODE:
            pool = box.remote_name
            return None if self._pools.exists(pool) else f"no node lists {pool!r} in its pools."
        return None if box.node in self._peers.peers else self._peers.no_such(box.node)

    def _review_stranger(self, box: RemoteMailbox, why: str) -> None:
        """A caller is told of a name that nobody has. A send waits, since that node may be yet to start."""
        messages, long_ago = self._messages, self._tick.wall - _JOINING_S
        for envelope in [e for e in box if e.reply_to and e.sent_at < long_ago]:
            box.withdraw(envelope)
            messages.reject(envelope, Failure("unknown_actor", why))
        if box.name not in self._strangers and (box.waiting_since() or long_ago) < long_ago:
            self._strangers.add(box.name)
            self._tick.log(logging.WARNING, f"Mail for {box.name!r} waits, since {why}")

    def _give_up_on_overdue(self) -> None:
        tick, wait_s, next_s = self._tick, self._cluster.wait_s, min(self._cluster.wait_s / 4, 60)
        for box in list(self._mailboxes.remote.values()):
            peer = self._peers.peers.get(box.node)
            if peer and (peer.is_up or peer.seen_at + wait_s >= tick.wall):
                continue
            box.next_lane()  # brings spilled mail up
            overdue = (e for e in box if cluster_frames.is_overdue(e, 0, wait_s, tick.wall))
            what = "no node finished it" if box.node == ANY_NODE else f"node {box.node!r} was not seen"
            failure = Failure("unreachable", f"{what} for {wait_s:g} s, which is the cluster's wait_s")
            for envelope in list(itertools.islice(overdue, _DEAD_LETTERS_AT_ONCE)):
                box.withdraw(envelope)
                self._messages.dead_letter(envelope, failure)
                next_s = 0.05
        tick.steady_timers.set("patience", tick.now + next_s, self._give_up_on_overdue)
