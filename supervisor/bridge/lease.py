"""A node's hold on its name: a card in a key-value bucket, which it writes only over its own last one."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time

import msgspec
from nats.js import errors
from nats.js.kv import KeyValue

from ...protocols.frames import pack
from ...protocols.parcels import Card, unpack_card
from .dialling import Trouble
from .streams import Streams

CARDS = "node."
_LOOK_S = 0.1
_BUCKET_BYTES = 16 * 2**20


async def open_bucket(streams: Streams) -> KeyValue:
    name, replicas = f"{streams.cluster.name}_nodes", streams.cluster.stream_replicas
    try:
        return await streams.js.key_value(name)
    except errors.BucketNotFoundError:
        return await streams.js.create_key_value(bucket=name, replicas=replicas, max_bytes=_BUCKET_BYTES)


async def read_epoch(bucket: KeyValue) -> str:
    with contextlib.suppress(errors.KeyNotFoundError):
        return ((await bucket.get("epoch")).value or b"").hex()
    with contextlib.suppress(errors.KeyWrongLastSequenceError):
        await bucket.create("epoch", os.urandom(6))
    return ((await bucket.get("epoch")).value or b"").hex()


class Lease:
    def __init__(self, bucket: KeyValue, node: str, session: str) -> None:
        self._bucket = bucket
        self._key = CARDS + node
        self._session = session
        self._revision = 0
        self._has_left = False
        self._writing = asyncio.Lock()
        self._taken = Trouble(
            f"Another node is running as {node!r}. Give this one a name of its own, or stop that one.",
            "name_taken",
        )

    async def claim(self, card: Card, *, is_first: bool) -> None:
        """Take the name, unless its holder shows that it lives. No two clocks are compared."""
        holder, self._revision = await self._read()
        # At our first claim, an earlier node in our own state directory must be dead: we hold its lock.
        if holder and not (holder.left or holder.run == card.run or (is_first and holder.home == card.home)):
            deadline = time.monotonic() + holder.timeout_s
            while not holder.left and time.monotonic() < deadline:
                await asyncio.sleep(_LOOK_S)
                holder, revision = await self._read()
                if holder and revision != self._revision and not holder.left:
                    raise self._taken
                self._revision = revision
                if holder is None:
                    break
        await self.renew(card)

    async def renew(self, card: Card, *, left: bool = False) -> None:
        async with self._writing:
            self._has_left = left = left or self._has_left  # a last pulse must not bring it back
            data = pack(msgspec.structs.replace(card, session=self._session, seen_at=time.time(), left=left))
            try:
                if self._revision:
                    self._revision = await self._bucket.update(self._key, data, last=self._revision)
                else:
                    self._revision = await self._bucket.create(self._key, data)
            except errors.KeyWrongLastSequenceError:
                raise self._taken from None

    async def _read(self) -> tuple[Card | None, int]:
        try:
            entry = await self._bucket.get(self._key)
        except errors.KeyNotFoundError:
            return None, 0
        return unpack_card(entry.value or b""), entry.revision or 0
