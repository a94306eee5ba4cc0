"""One connection to NATS. Any doubt ends it, and the next begins from what the journal says."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Callable, Coroutine
from typing import Any

from nats.aio.msg import Msg
from nats.js import errors
from nats.js.kv import KeyValue

from ...protocols import parcels
from ...protocols.frames import Frame
from . import dialling, inbox, lease
from .queues import WorkQueue
from .streams import Streams


class Session:
    def __init__(self, join: parcels.Join, tell: Callable[[Frame], None]) -> None:
        self._join = join
        self._tell = tell
        self._id = os.urandom(6).hex()
        self._queues: dict[str, WorkQueue] = {}
        self._pulse: asyncio.Queue[parcels.Pulse] = asyncio.Queue(1)
        self._tasks: asyncio.TaskGroup | None = None
        """Set while the session takes requests."""
        self.has_joined = False

    async def run(self) -> None:
        """It ends only by raising `Trouble`."""
        client, broken = await dialling.dial(self._join.cluster)
        self._streams = Streams(client, self._join.cluster)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(_raise(broken))
                await self._enter(tasks)
        except Exception as error:
            raise dialling.explain(error) from None
        finally:
            self._tasks = None
            await dialling.hang_up(client)

    async def _enter(self, tasks: asyncio.TaskGroup) -> None:
        streams, join = self._streams, self._join
        self._bucket = await lease.open_bucket(streams)
        await streams.make("inbox", join.cluster.node)  # before the card, which tells others to send
        self._lease = lease.Lease(self._bucket, join.cluster.node, self._id)
        await self._lease.claim(join.card, is_first=not join.has_joined)
        self._inbox = inbox.Inbox(streams, self._id, self._tell)
        await self._inbox.open()
        watcher, entries = await self._bucket.watch(f"{lease.CARDS}*"), list[KeyValue.Entry]()
        while entry := await self._next_entry(watcher):
            entries.append(entry)
        cards = list(filter(None, map(self._card_in, entries)))
        epoch = await lease.read_epoch(self._bucket)
        self._tell(parcels.Joined(self._id, epoch, streams.client.max_payload - parcels.HEADER_BYTES, cards))
        for entry in entries:
            self._tell_if_erased(entry)
        self._tasks, self.has_joined = tasks, True
        for work in (self._inbox.read(), self._follow(watcher), self._renew()):
            tasks.create_task(work)

    def _card_in(self, entry: KeyValue.Entry) -> parcels.Card | None:
        card = parcels.unpack_card(entry.value or b"")
        return card if card and card.node != self._join.cluster.node else None

    async def _next_entry(self, watcher: KeyValue.KeyWatcher) -> KeyValue.Entry | None:
        """Our own renewals come by too, so a long silence shows that the watch is broken."""
        async with asyncio.timeout(self._streams.timeout_s + self._join.cluster.timeout_s):
            entry: KeyValue.Entry | None = await anext(watcher)
        return entry

    async def _follow(self, watcher: KeyValue.KeyWatcher) -> None:
        while True:
            if entry := await self._next_entry(watcher):
                self._tell_if_erased(entry)
                if card := self._card_in(entry):
                    self._tell(parcels.Seen(card))

    def _tell_if_erased(self, entry: KeyValue.Entry) -> None:
        if entry.operation:
            self._tell(parcels.Erased(entry.key.removeprefix(lease.CARDS)))

    async def _renew(self) -> None:
        while pulse := await self._pulse.get():
            await self._answer(pulse.tickets, Msg.Ack.Progress)
            await self._lease.renew(pulse.card)
            self._tell(parcels.Alive())

    def hear(self, note: parcels.ToBridge) -> None:
        if self._tasks is None or getattr(note, "session", self._id) != self._id:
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
            case parcels.Take():
                queue = self._queue(note.pool)
                queue.want(note.count)
                queue.reader = queue.reader or self._start(queue.read())
            case parcels.Settle():
                self._start(self._answer(note.tickets, Msg.Ack.Ack if note.done else Msg.Ack.Nak))
            case parcels.Erase():
                self._start(self._erase(note.node))

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None] | None:
        assert self._tasks
        try:
            return self._tasks.create_task(work)
        except RuntimeError:  # the session is ending
            work.close()
            return None

    def _queue(self, pool: str) -> WorkQueue:
        if pool not in self._queues:
            self._queues[pool] = WorkQueue(self._streams, pool, self._tell)
        return self._queues[pool]

    async def _ship(self, note: parcels.Ship) -> None:
        await inbox.ship(self._streams, note.node, note.body)
        self._tell(parcels.Shipped(note.node))

    async def _answer(self, tickets: list[str], word: bytes) -> None:
        for ticket in tickets:
            await self._streams.client.publish(ticket, word)

    async def _erase(self, node: str) -> None:
        with contextlib.suppress(errors.NotFoundError):
            await self._bucket.get(lease.CARDS + node)
            await self._bucket.purge(lease.CARDS + node)
            await self._streams.js.delete_stream(self._streams.names("inbox", node)[0])

    async def leave(self, for_good: bool) -> None:
        if self._tasks:
            if for_good:
                await self._lease.renew(self._join.card, left=True)
            await self._streams.client.flush()


async def _raise(broken: asyncio.Future[Exception]) -> None:
    raise await broken
