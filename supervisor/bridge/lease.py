"""A node's hold on its name: a `NodeInfo` in a key-value bucket, written only over its own last one."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator

import msgspec
from nats.js import errors
from nats.js.kv import KeyValue

from ...protocols.cluster_frames import Erased, NodeInfo, Seen, unpack_node_info
from ...protocols.frames import pack
from .connect import ConnectError
from .streams import NatsStreams

_CARDS = "node."
_LOOK_S = 0.1
_BUCKET_BYTES = 16 * 2**20


class Lease:
    def __init__(self, streams: NatsStreams, bucket: KeyValue, session: str) -> None:
        self._streams = streams
        self._bucket = bucket
        self._node = node = streams.cluster.node
        self._key = _CARDS + node
        self._stream = f"KV_{_bucket_name(streams)}"
        self._session = session
        self._revision = 0
        self._has_left = False
        self._writing = asyncio.Lock()
        self._taken = ConnectError(
            f"Another node is running as {node!r}. Give this one a name of its own, or stop that one.",
            "name_taken",
        )

    @classmethod
    async def open(cls, streams: NatsStreams, session: str) -> Lease:
        name, replicas = _bucket_name(streams), streams.cluster.stream_replicas
        try:
            bucket = await streams.js.key_value(name)
        except errors.BucketNotFoundError:
            bucket = await streams.js.create_key_value(
                bucket=name, replicas=replicas, max_bytes=_BUCKET_BYTES
            )
        return cls(streams, bucket, session)

    async def claim(self, node_info: NodeInfo, *, is_first: bool) -> None:
        """Take the name, unless its holder shows that it lives. No two clocks are compared."""
        holder, self._revision = await self._read()
        # At our first claim, an earlier node in our own state directory must be dead: we hold its lock.
        if holder and not (
            holder.left or holder.run == node_info.run or (is_first and holder.home == node_info.home)
        ):
            deadline = time.monotonic() + holder.timeout_s
            while not holder.left and time.monotonic() < deadline:
                await asyncio.sleep(_LOOK_S)
                holder, revision = await self._read()
                if holder and revision != self._revision and not holder.left:
                    raise self._taken
                self._revision = revision
                if holder is None:
                    break
        await self.renew(node_info)

    async def renew(self, node_info: NodeInfo, *, left: bool = False) -> None:
        async with self._writing:
            self._has_left = left = left or self._has_left  # a last pulse must not bring it back
            data = pack(
                msgspec.structs.replace(node_info, session=self._session, seen_at=time.time(), left=left)
            )
            try:
                if self._revision:
                    self._revision = await self._bucket.update(self._key, data, last=self._revision)
                else:
                    self._revision = await self._bucket.create(self._key, data)
            except errors.KeyWrongLastSequenceError:
                raise self._taken from None
        await self._streams.ring(self._stream)

    async def _read(self) -> tuple[NodeInfo | None, int]:
        try:
            entry = await self._bucket.get(self._key)
        except errors.KeyNotFoundError:
            return None, 0
        return unpack_node_info(entry.value or b""), entry.revision or 0

    async def erase(self, node: str) -> None:
        await self._bucket.get(_CARDS + node)  # this raises if there is none
        await self._bucket.purge(_CARDS + node)
        await self._streams.ring(self._stream)

    async def follow(self) -> AsyncIterator[Seen | Erased | None]:
        """The other nodes' cards as they are written, and None whenever there is no more for now."""
        prefix = f"$KV.{_bucket_name(self._streams)}.{_CARDS}"
        async for message in self._streams.follow(self._stream, f"{prefix}*"):
            if message is None:
                yield None
                continue
            node, node_info = (
                (message.subject or "").removeprefix(prefix),
                unpack_node_info(message.data or b""),
            )
            if node == self._node:
                if node_info and node_info.session != self._session:
                    raise self._taken  # at once, or two nodes would read one inbox
            elif node_info:
                yield Seen(node_info)
            elif not message.data:
                yield Erased(node)

    async def epoch(self) -> str:
        with contextlib.suppress(errors.KeyNotFoundError):
            return ((await self._bucket.get("epoch")).value or b"").hex()
        with contextlib.suppress(errors.KeyWrongLastSequenceError):
            await self._bucket.create("epoch", os.urandom(6))
        return ((await self._bucket.get("epoch")).value or b"").hex()


def _bucket_name(streams: NatsStreams) -> str:
    return f"{streams.cluster.name}_nodes"
