"""One connection to NATS. Any doubt ends it, and the next begins from what the journal says."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from nats.aio.msg import Msg
from nats.js import errors

from ...protocols import parcels
from ...protocols.frames import Frame
from . import dialling, inbox
from .claims import ClaimStream
from .lease import Lease
from .queues import WorkQueue
from .streams import Streams

_UNWIND_S = 0.05


class Session:
    def __init__(self, join: parcels.Join, tell: Callable[[Frame], None]) -> None:
        self._join = join
        self._tell_node = tell
        self._id = os.urandom(6).hex()
        self._queues: dict[str, WorkQueue] = {}
        self._pulse: asyncio.Queue[parcels.Pulse] = asyncio.Queue(1)
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_over = False
        self.has_joined = False

    async def run(self) -> None:
        """It ends only by raising `Trouble`."""
        client, self._broken = await dialling.dial(self._join.cluster)
        self._streams = Streams(client, self._join.cluster)
        self._claims = ClaimStream(self._streams)
        self._start(self._enter())
        error = await self._broken
        self._is_over = True
        while self._tasks:  # again and again, since the client swallows a cancellation in places
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks, timeout=_UNWIND_S)
        await dialling.hang_up(client)
        raise dialling.explain(error)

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
        await streams.make("inbox", join.cluster.node, resize=True)  # before the card tells others to send
        await lease.claim(join.card, is_first=not join.has_joined)
        news, known = lease.follow(), list[parcels.Seen | parcels.Erased]()
        while note := await anext(news):
            known.append(note)
        cards = [note.card for note in known if isinstance(note, parcels.Seen)]
        max_bytes = streams.client.max_payload - parcels.HEADER_BYTES
        self._tell(parcels.Joined(self._id, await lease.epoch(), max_bytes, cards))
        for note in known:
            if isinstance(note, parcels.Erased):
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
            await self._lease.renew(pulse.card)
            self._tell(parcels.Alive())

    def hear(self, note: parcels.ToBridge) -> None:
        if self._is_over or not self.has_joined or getattr(note, "session", self._id) != self._id:
            return
        match note:
            case parcels.Pulse() if self._pulse.empty():
                self._pulse.put_nowait(note)
            case parcels.Ship():
                self._start(self._ship(note))
            case parcels.Stored():
                self._start(self._inbox.stored(note.count))
            case parcels.Enqueue():
                self._start(self._queue(note.pool).put(note.jobs))
            case parcels.Verify():
                self._start(self._verify(note))
            case parcels.MakeClaims():
                self._start(self._claim(note.claims))
            case parcels.Take():
                queue = self._queue(note.pool)
                queue.want(note.count)
                queue.reader = queue.reader or self._start(queue.read())
            case parcels.Settle():
                self._start(self._answer(note.tickets, Msg.Ack.Ack if note.done else Msg.Ack.Nak))
            case parcels.Erase():
                self._start(self._erase(note.node))

    def _queue(self, pool: str) -> WorkQueue:
        if pool not in self._queues:
            self._queues[pool] = WorkQueue(self._streams, pool, self._tell)
        return self._queues[pool]

    async def _ship(self, note: parcels.Ship) -> None:
        self._tell(parcels.Shipped(note.node, await inbox.ship(self._streams, note.node, note.body)))

    async def _verify(self, note: parcels.Verify) -> None:
        """A job that is done leaves the queue only once its outcome is in this node's inbox."""
        if missing := await self._queue(note.pool).missing(note.jobs):
            await self._inbox.catch_up()
            self._tell(parcels.Missing(note.pool, missing))

    async def _claim(self, claims: list[parcels.Claim]) -> None:
        self._tell(parcels.Verdicts(await self._claims.decide(claims)))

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
                await self._lease.renew(self._join.card, left=True)
            await self._streams.client.flush()
