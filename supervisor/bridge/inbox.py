"""A node's inbox: batches in the order they were sent, each cut into pieces that the server will carry."""

from __future__ import annotations

import asyncio
import json
import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from nats.js import api, errors

from ...protocols import cluster_frames
from ...protocols.frames import Frame
from .streams import NatsStreams

_PIECE = "Bulkheads-Piece"
_MAX_PIECE_BYTES = 2**19
_MAX_UNSTORED = 16
_NO_INBOX_PAUSE_S = 0.5


async def ship(streams: NatsStreams, node: str, body: bytes) -> bool:
    """False if that node has no inbox now."""
    size = min(streams.client.max_payload, _MAX_PIECE_BYTES) - cluster_frames.HEADER_BYTES
    stream, subject = streams.names("inbox", node)
    batch, count = os.urandom(6).hex(), -(-len(body) // size)
    try:
        for place in range(count):
            piece, headers = body[place * size : (place + 1) * size], {_PIECE: f"{batch} {place} {count}"}
            await streams.publish(f"{subject}.{streams.cluster.node}", piece, headers)
            await streams.ring(stream)
    except errors.NoStreamResponseError:
        await asyncio.sleep(_NO_INBOX_PAUSE_S)
        return False
    return True


@dataclass
class _Assembly:
    batch: str
    pieces: list[bytes] = field(default_factory=list)
    places: list[int] = field(default_factory=list)
    """Where the stream still has them."""
    held_bytes: int = 0


class Inbox:
    def __init__(self, streams: NatsStreams, tell: Callable[[Frame], None]) -> None:
        self._streams = streams
        self._tell = tell
        self._stream, self._subject = streams.names("inbox", streams.cluster.node)
        self._assemblies: dict[str, _Assembly] = {}
        """By subject, and so by sender."""
        self._unstored: deque[list[int]] = deque()
        self._is_empty = asyncio.Event()
        self._room = asyncio.Semaphore(_MAX_UNSTORED)

    async def read(self) -> None:
        async for message in self._streams.follow(self._stream, f"{self._subject}.*"):
            if message:
                await self._add(message.subject or "", message)
            else:
                self._is_empty.set()

    async def catch_up(self) -> None:
        """Return once all that the stream has now has been told. The first look may have begun earlier."""
        for _ in range(2):
            self._is_empty.clear()
            await self._is_empty.wait()

    async def _add(self, sender: str, message: api.RawStreamMsg) -> None:
        assert message.seq
        batch, number, count = [*(message.headers or {}).get(_PIECE, "").split(), "", "0", "1"][:3]
        if number == "0":
            if broken := self._assemblies.get(sender):  # its sender broke off, and sends the mail again
                await self._delete(broken.places)
            self._assemblies[sender] = _Assembly(batch)
        assembly = self._assemblies.get(sender)
        if assembly is None or (assembly.batch, str(len(assembly.pieces))) != (batch, number):
            await self._delete([message.seq])
            return
        assembly.pieces.append(message.data or b"")
        assembly.places.append(message.seq)
        assembly.held_bytes += len(assembly.pieces[-1])
        if str(len(assembly.pieces)) == count:
            del self._assemblies[sender]
            await self._room.acquire()
            self._unstored.append(assembly.places)
            self._tell(cluster_frames.Arrived(b"".join(assembly.pieces)))
        elif sum(a.held_bytes for a in self._assemblies.values()) > self._streams.cluster.stream_mb * 2**19:
            for assembly in self._assemblies.values():  # or the stream would fill before any is whole
                await self._delete(assembly.places)
                assembly.places, assembly.held_bytes = [], 0

    async def stored(self, count: int) -> None:
        for places in [self._unstored.popleft() for _ in range(count)]:
            await self._delete(places)
            self._room.release()

    async def _delete(self, places: list[int]) -> None:
        """The client's `delete_msg` would also have the server write over each one."""
        for place in places:
            subject = f"{api.DEFAULT_PREFIX}.STREAM.MSG.DELETE.{self._stream}"
            request = json.dumps({"seq": place, "no_erase": True}).encode()
            await self._streams.client.request(subject, request, self._streams.timeout_s)
