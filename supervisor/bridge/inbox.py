"""A node's inbox: parcels in the order they were sent, each cut into pieces that the server will carry."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import nats.errors
from nats.aio.msg import Msg
from nats.js import api, errors

from ...protocols import parcels
from ...protocols.cluster import MAX_WAIT_S
from ...protocols.frames import Frame
from .dialling import Trouble
from .streams import Streams

_PIECE = "Bulkheads-Piece"
_MAX_PIECE_BYTES = 2**20
_MAX_UNSTORED = 16


async def ship(streams: Streams, node: str, body: bytes) -> None:
    size = min(streams.client.max_payload, _MAX_PIECE_BYTES) - parcels.HEADER_BYTES
    subject = f"{streams.names('inbox', node)[1]}.{streams.cluster.node}"
    parcel, count = os.urandom(6).hex(), -(-len(body) // size)
    for place in range(count):
        piece = body[place * size : (place + 1) * size]
        await streams.publish(subject, piece, {_PIECE: f"{parcel} {place} {count}"})


@dataclass
class _Assembly:
    parcel: str
    pieces: list[bytes] = field(default_factory=list)
    tickets: list[str] = field(default_factory=list)
    held_bytes: int = 0


class Inbox:
    def __init__(self, streams: Streams, session: str, tell: Callable[[Frame], None]) -> None:
        self._streams = streams
        self._session = session
        self._tell = tell
        self._assemblies: dict[str, _Assembly] = {}
        """By subject, and so by sender."""
        self._unstored: deque[list[str]] = deque()
        self._room = asyncio.Semaphore(_MAX_UNSTORED)
        self._missing = 0

    async def open(self) -> None:
        """A new consumer starts at the first unacknowledged piece, and shuts out whoever had the last."""
        js, node = self._streams.js, self._streams.cluster.node
        stream, _ = self._streams.names("inbox", node)
        await self._streams.make("inbox", node, resize=True)
        for old in await js.consumers_info(stream):
            with contextlib.suppress(errors.NotFoundError):
                await js.delete_consumer(stream, old.name)
        config = api.ConsumerConfig(durable_name=self._session, ack_wait=MAX_WAIT_S, max_ack_pending=-1)
        await js.add_consumer(stream, config)
        self._subscription = await js.pull_subscribe_bind(self._session, stream)

    async def read(self) -> None:
        expected = 1
        while True:
            try:
                (message,) = await self._subscription.fetch(1, timeout=self._streams.timeout_s)
            except nats.errors.TimeoutError:
                await self._check(expected - 1)
                continue
            if message.metadata.sequence.consumer != expected:
                raise Trouble("The connection to NATS dropped a message.", "unreachable")
            expected += 1
            await self._add(message)

    async def _check(self, received: int) -> None:
        """The last message has no next one to show that it was lost. Two looks, as one may be on its way."""
        delivered = (await self._subscription.consumer_info()).delivered
        missing = received + 1 if delivered and delivered.consumer_seq > received else 0
        if missing and missing == self._missing:
            raise Trouble("The connection to NATS dropped a message.", "unreachable")
        self._missing = missing

    async def _add(self, message: Msg) -> None:
        parcel, place, count = [*(message.headers or {}).get(_PIECE, "").split(), "", "0", "1"][:3]
        if place == "0":
            await self._drop(message.subject)  # its sender broke off, and sends the mail again
            self._assemblies[message.subject] = _Assembly(parcel)
        assembly = self._assemblies.get(message.subject)
        if assembly is None or (assembly.parcel, str(len(assembly.pieces))) != (parcel, place):
            await self._acknowledge([message.reply])
            return
        assembly.pieces.append(message.data)
        assembly.tickets.append(message.reply)
        assembly.held_bytes += len(message.data)
        if str(len(assembly.pieces)) == count:
            del self._assemblies[message.subject]
            await self._room.acquire()
            self._unstored.append(assembly.tickets)
            self._tell(parcels.Arrived(b"".join(assembly.pieces)))
        elif sum(a.held_bytes for a in self._assemblies.values()) > self._streams.cluster.stream_mb * 2**19:
            for assembly in self._assemblies.values():  # or the stream would fill before any is whole
                await self._acknowledge(assembly.tickets)
                assembly.tickets, assembly.held_bytes = [], 0

    async def _drop(self, subject: str) -> None:
        if assembly := self._assemblies.pop(subject, None):
            await self._acknowledge(assembly.tickets)

    async def stored(self, count: int) -> None:
        for tickets in [self._unstored.popleft() for _ in range(count)]:
            self._room.release()
            await self._acknowledge(tickets)

    async def _acknowledge(self, tickets: list[str]) -> None:
        for ticket in tickets:
            await self._streams.client.publish(ticket, Msg.Ack.Ack)
