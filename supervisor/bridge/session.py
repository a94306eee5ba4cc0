"""One connection to NATS. Any doubt ends it, and the next begins from what the journal says."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from nats.aio.msg import Msg
from nats.js import errors

from ...protocols import cluster_frames
from ...protocols.frames import Frame
from . import connect, inbox
from .claims import ClaimStream
from .lease import Lease
from .queues import WorkQueue
from .streams import NatsStreams

_UNWIND_S = 0.05


class Session:
    def __init__(self, join: cluster_frames.Join, tell: Callable[[Frame], None]) -> None:
        self._join = join
        self._tell_node = tell
        self._id = os.urandom(6).hex()
        self._queues: dict[str, WorkQueue] = {}
        self._pulse: asyncio.Queue[cluster_frames.BridgeHeartbeat] = asyncio.Queue(1)
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_over = False
        self.has_joined = False

    async def run(self) -> None:
        """It ends only by raising `ConnectError`."""
        client, self._broken = await connect.dial(self._join.cluster)
        self._streams = NatsStreams(client, self._join.cluster)
        self._claims = ClaimStream(self._streams)
        self._start(self._enter())
        error = await self._broken
        self._is_over = True
        while self._tasks:  # again and again, since the client swallows a cancellation in places
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=_UNWIND_S)
        await connect.hang_up(client)
        raise connect.explain(error)

    def _tell(self, note: Frame) -> None:
        if not self._is_over:
            self._tell_node(note)

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Exception) and not self._broken.done():
            self._broken.set_result(error)

    async def _enter(self) -> None:
        streams, join = self._streams, self._join
        self._lease = lease = await Lease.open(streams, self._id)
        await streams.make(
            "inbox", join.cluster.node, resize=True
        )  # before the `NodeInfo` tells others to send
        await lease.claim(join.node_info, is_first=not join.has_joined)
        news, known = lease.follow(), list[cluster_frames.Seen | cluster_frames.Erased]()
        while note := await anext(news):
            known.append(note)
        node_infos = [note.node_info for note in known if isinstance(note, cluster_frames.Seen)]
        max_bytes = streams.client.max_payload - cluster_frames.HEADER_BYTES
        self._tell(cluster_frames.Joined(self._id, await lease.epoch(), max_bytes, node_infos))
        for note in known:
            if isinstance(note, cluster_frames.Erased):
                self._tell(note)
        self._inbox = inbox.Inbox(streams, self._tell)
        self.has_joined = True
        for work in (self._inbox.read(), self._pass_on(news), self._renew()):
            self._start(work)

    async def _pass_on(self, news: AsyncIterator[Frame | None]) -> None:
        async for note in news:
            if note:
                self._tell(note)

    async def _renew(self) -> None:
        while pulse := await self._pulse.get():
            await self._answer(pulse.tickets, Msg.Ack.Progress)
            await self._lease.renew(pulse.node_info)
            self._tell(cluster_frames.Alive())

    def hear(self, note: cluster_frames.ToBridge) -> None:
        if self._is_over or not self.has_joined or getattr(note, "session", self._id) != self._id:
            return
        match note:
            case cluster_frames.BridgeHeartbeat() if self._pulse.empty():
                self._pulse.put_nowait(note)
            case cluster_frames.SendToPeer():
                self._start(self._ship(note))
            case cluster_frames.InboxStored():
                self._start(self._inbox.stored(note.count))
            case cluster_frames.Enqueue():
                self._start(self._queue(note.pool).put(note.jobs))
            case cluster_frames.Verify():
                self._start(self._verify(note))
            case cluster_frames.MakeClaims():
                self._start(self._claim(note.claims))
            case cluster_frames.Take():
                queue = self._queue(note.pool)
                queue.want(note.count)
                queue.reader = queue.reader or self._start(queue.read())
            case cluster_frames.Settle():
                self._start(self._answer(note.tickets, Msg.Ack.Ack if note.done else Msg.Ack.Nak))
            case cluster_frames.Erase():
                self._start(self._erase(note.node))

    def _queue(self, pool: str) -> WorkQueue:
        if pool not in self._queues:
            self._queues[pool] = WorkQueue(self._streams, pool, self._tell)
        return self._queues[pool]

    async def _ship(self, note: cluster_frames.SendToPeer) -> None:
        self._tell(
            cluster_frames.SentToPeer(note.node, await inbox.ship(self._streams, note.node, note.body))
        )

    async def _verify(self, note: cluster_frames.Verify) -> None:
        """A job that is done leaves the queue only once its outcome is in this node's inbox."""
        if missing := await self._queue(note.pool).missing(note.jobs):
            await self._inbox.catch_up()
            self._tell(cluster_frames.Missing(note.pool, missing))

    async def _claim(self, claims: list[cluster_frames.JobClaim]) -> None:
        self._tell(cluster_frames.Verdicts(await self._claims.decide(claims)))

    async def _answer(self, tickets: list[str], word: bytes) -> None:
        for ticket in tickets:
            await self._streams.client.publish(ticket, word)

    async def _erase(self, node: str) -> None:
        with contextlib.suppress(errors.NotFoundError):
            await self._lease.erase(node)
            await self._streams.js.delete_stream(self._streams.names("inbox", node)[0])

    async def leave(self, for_good: bool) -> None:
        if self.has_joined and not self._is_over:
            if for_good:
                await self._lease.renew(self._join.node_info, left=True)
            await self._streams.client.flush()
