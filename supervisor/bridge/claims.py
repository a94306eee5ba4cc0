"""The stream that says which run of a pool's job counts: a subject for each job, which only one can write."""

from __future__ import annotations

import asyncio

from nats.js import api, errors

from ...protocols import cluster_frames
from .streams import NatsStreams

_MAX_CLAIMS = 500_000
_MAX_BYTES = 64 * 2**20
_AT_ONCE = 256
_TAKEN = 10071


class ClaimStream:
    def __init__(self, streams: NatsStreams) -> None:
        self._streams = streams
        self._stream, self._subject = f"{streams.cluster.name}_claims", f"{streams.cluster.name}.claim"
        self._making = asyncio.Lock()
        self._is_made = False

    async def decide(self, claims: list[cluster_frames.JobClaim]) -> dict[str, bool]:
        async with self._making:
            if not self._is_made:
                await self._make()
        verdicts: dict[str, bool] = {}
        for start in range(0, len(claims), _AT_ONCE):
            some = claims[start : start + _AT_ONCE]
            async with asyncio.TaskGroup() as group:
                tasks = {claim.id: group.create_task(self._claim(claim)) for claim in some}
            verdicts |= {message_id: task.result() for message_id, task in tasks.items()}
        return verdicts

    async def _make(self) -> None:
        js, cluster = self._streams.js, self._streams.cluster
        try:
            await js.stream_info(self._stream)
        except errors.NotFoundError:
            config = api.StreamConfig(
                name=self._stream, subjects=[f"{self._subject}.*"], max_msgs=_MAX_CLAIMS
            )
            config.max_bytes, config.num_replicas = (
                min(cluster.stream_mb * 2**20, _MAX_BYTES),
                cluster.stream_replicas,
            )
            await js.add_stream(config)
        self._is_made = True

    async def _claim(self, claim: cluster_frames.JobClaim) -> bool:
        subject, run = f"{self._subject}.{claim.job}", claim.run.encode()
        try:
            await self._streams.publish(subject, run, {api.Header.EXPECTED_LAST_SUBJECT_SEQUENCE.value: "0"})
        except errors.APIError as error:
            if error.err_code != _TAKEN:
                raise
            return (await self._streams.js.get_last_msg(self._stream, subject)).data == run
        return True
