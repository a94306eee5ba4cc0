"""The streams of a cluster, and publishing to them without loss."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import itertools
import re
from collections.abc import AsyncIterator

from nats.aio.msg import Msg
from nats.js import api, errors

from ...protocols.cluster import MAX_WAIT_S, Cluster
from .connect import NatsClient

_FULL = 10077
_NO_MESSAGE = 10037
_FULL_PAUSE_S = 0.2
_TRIES_FOR_A_LEADER = 3
"""On several servers, a new stream takes a moment to answer."""
_LOOK_S = 0.5


class Notifier:
    """Says that a stream may have something new. A ring can be lost, so a wait also ends by itself."""

    def __init__(self) -> None:
        self._rung = asyncio.Event()

    async def hear(self, _: Msg) -> None:
        self._rung.set()

    async def wait(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_S):
                await self._rung.wait()
        self._rung.clear()


class NatsStreams:
    def __init__(self, client: NatsClient, cluster: Cluster) -> None:
        self.client = client
        self.cluster = cluster
        self.timeout_s = max(5.0, cluster.timeout_s / 2)
        self.js = client.jetstream(timeout=self.timeout_s)

    def names(self, kind: str, name: str) -> tuple[str, str]:
        """The stream of an "inbox" or a "pool", and the start of its subjects."""
        if not re.fullmatch("[A-Za-z0-9_-]{1,64}", name):  # a dot would split a subject
            name = "=" + hashlib.blake2b(name.encode(), digest_size=10).hexdigest()
        return f"{self.cluster.name}_{kind}_{name}", f"{self.cluster.name}.{kind}.{name}"

    async def make(self, kind: str, name: str, *, resize: bool = False) -> None:
        stream, subject = self.names(kind, name)
        config = api.StreamConfig(
            name=stream,
            subjects=[f"{subject}.*"],
            retention=api.RetentionPolicy.WORK_QUEUE,
            discard=api.DiscardPolicy.NEW,  # by default, a full stream drops its oldest mail in silence
            max_bytes=self.cluster.stream_mb * 2**20,
            max_age=MAX_WAIT_S,
            num_replicas=self.cluster.stream_replicas,
            duplicate_window=120,
        )
        try:
            found = (await self.js.stream_info(stream)).config
        except errors.NotFoundError:
            await self.js.add_stream(config)
            return
        if resize and (found.max_bytes, found.num_replicas) != (config.max_bytes, config.num_replicas):
            await self.js.update_stream(config)

    async def publish(self, subject: str, body: bytes, headers: dict[str, str]) -> int:
        """Return its sequence number once it is stored, waiting while the stream is full."""
        tries = itertools.count(1)
        while True:
            try:
                return (await self.js.publish(subject, body, headers=headers)).seq
            except errors.NoStreamResponseError:
                if next(tries) >= _TRIES_FOR_A_LEADER:
                    raise
            except errors.APIError as error:
                if error.err_code != _FULL:
                    raise
            await asyncio.sleep(_FULL_PAUSE_S)

    async def ring(self, stream: str) -> None:
        await self.client.publish(f"{self.cluster.name}.bell.{stream}")

    async def bell(self, stream: str) -> Notifier:
        await self.client.subscribe(f"{self.cluster.name}.bell.{stream}", cb=(bell := Notifier()).hear)
        return bell

    async def follow(self, stream: str, subjects: str) -> AsyncIterator[api.RawStreamMsg | None]:
        """Each message in order, and None whenever there is no more for now.

        This needs no consumer. One can skip messages in silence, and while one of several servers is down,
        it may be impossible to make or delete.
        """
        bell, place = await self.bell(stream), 1
        while True:
            try:
                message = await self.js.get_msg(stream, place, subjects, next=True)
            except errors.NotFoundError as error:
                if error.err_code != _NO_MESSAGE:
                    raise
                yield None
                await bell.wait()
            else:
                place = (message.seq or place) + 1
                yield message
