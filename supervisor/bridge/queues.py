"""A pool's work queue: one stream, and for each priority a consumer that all its members share."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
from collections.abc import Callable

from nats.js import api, errors

from ...protocols import cluster_frames
from ...protocols.envelope import PRIORITY_NAMES
from ...protocols.frames import Frame
from .streams import NatsStreams

_MAX_LOANS = 256
_LOAN_BYTES = 16 * 2**20


class WorkQueue:
    def __init__(self, streams: NatsStreams, pool: str, tell: Callable[[Frame], None]) -> None:
        self._streams = streams
        self._pool = pool
        self._tell = tell
        self._stream, self._subject = streams.names("pool", pool)
        self._is_made = False
        self._wanted = 0
        self._requests = itertools.count()
        self._has_room = asyncio.Event()
        self.reader: asyncio.Task[None] | None = None

    async def _make(self) -> None:
        if not self._is_made:
            await self._streams.make("pool", self._pool)
            await self._catch_up_with_consumers()
            self._is_made = True

    async def _catch_up_with_consumers(self) -> None:
        """A server that is killed with this stream empty can number it from 1 again, and not its consumers.

        They would skip new work in silence. A purge up to their place moves the numbers on.
        """
        js, place = self._streams.js, 0
        for lane in PRIORITY_NAMES:
            with contextlib.suppress(errors.NotFoundError, errors.ServiceUnavailableError):
                delivered = (await js.consumer_info(self._stream, lane)).delivered
                place = max(place, delivered.stream_seq if delivered else 0)
        state = (await js.stream_info(self._stream)).state  # last, so that a sound stream is never behind
        if state.last_seq < place and not state.messages:
            await js.purge_stream(self._stream, seq=place + 1)

    async def put(self, jobs: list[cluster_frames.Job]) -> None:
        await self._make()
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._publish(job)) for job in jobs]
        await self._streams.ring(self._stream)
        self._tell(cluster_frames.Enqueued(self._pool, [task.result() for task in tasks]))

    async def _publish(self, job: cluster_frames.Job) -> int:
        subject = f"{self._subject}.{PRIORITY_NAMES[job.priority]}"
        return await self._streams.publish(subject, job.body, {api.Header.MSG_ID.value: job.key})

    async def missing(self, jobs: dict[str, tuple[str, int]]) -> list[str]:
        """A server syncs only now and then. After a power cut, a job's number may be another's."""
        await self._make()
        found = []
        for message_id, (key, place) in jobs.items():
            try:
                headers = (await self._streams.js.get_msg(self._stream, place)).headers or {}
            except errors.NotFoundError:
                headers = {}
            if headers.get(api.Header.MSG_ID.value) != key:
                found.append(message_id)
        return found

    def want(self, count: int) -> None:
        self._wanted = min(count, _MAX_LOANS)
        if count:
            self._has_room.set()
        else:
            self._has_room.clear()

    async def _prepare(self) -> None:
        streams = self._streams
        await self._make()
        for lane in PRIORITY_NAMES:
            config = api.ConsumerConfig(durable_name=lane, filter_subject=f"{self._subject}.{lane}")
            config.ack_wait, config.max_ack_pending = streams.cluster.timeout_s, -1
            try:
                found = (await streams.js.consumer_info(self._stream, lane)).config
            except errors.NotFoundError:
                found = None
            except errors.ServiceUnavailableError:  # it has no leader now, which need hold up no other lane
                continue
            if found is None or found.ack_wait != config.ack_wait:
                await streams.js.add_consumer(self._stream, config)

    async def read(self) -> None:
        client = self._streams.client
        await self._prepare()
        bell = await self._streams.bell(self._stream)
        self._inbox = client.new_inbox()
        self._answers = await client.subscribe(f"{self._inbox}.*")
        while await self._has_room.wait():
            if loans := await self._take():
                self.want(0)
                self._tell(cluster_frames.JobsBorrowed(self._pool, loans))
            else:
                await bell.wait()

    async def _take(self) -> list[cluster_frames.BorrowedJob]:
        """What is there now. The client's own `fetch` would wait on one lane while another had work."""
        loans: list[cluster_frames.BorrowedJob] = []
        wanted = self._wanted
        for lane in reversed(PRIORITY_NAMES):
            if (count := wanted - len(loans)) <= 0:
                break
            # A job that is larger than the request allows would stay at the head of its lane for ever.
            most = max(_LOAN_BYTES, self._streams.client.largest_payload + 2 * cluster_frames.HEADER_BYTES)
            request = json.dumps({"batch": count, "no_wait": True, "max_bytes": most}).encode()
            subject = f"{api.DEFAULT_PREFIX}.CONSUMER.MSG.NEXT.{self._stream}.{lane}"
            answer_to = f"{self._inbox}.{next(self._requests)}"
            await self._streams.client.publish(subject, request, answer_to)
            while len(loans) < wanted:
                message = await self._answers.next_msg(self._streams.timeout_s)
                if message.reply:
                    loans.append(
                        cluster_frames.BorrowedJob(
                            message.reply, message.metadata.num_delivered, message.data
                        )
                    )
                elif message.subject == answer_to:  # newer servers also send a status after a full batch
                    break
        return loans
