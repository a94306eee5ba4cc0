"""One message's wait for room in its recipient's mailbox, by a thread or by a task."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Callable
from typing import TypeVar

from ...protocols import frames
from ...protocols.envelope import Envelope
from ...protocols.errors import CallTimeout, MailboxFull, NodeDown
from . import spool
from .connection import Connection
from .outbox import BATCH_BYTES, BATCH_MESSAGES, Allowance
from .outgoing import Outgoing
from .waiting import SHORTEST_WAIT_S

T = TypeVar("T")

MAILBOX_WAIT_S = 10.0
_LOOK_EVERY_S = 0.05


class RoomWait:
    def __init__(
        self,
        connection: Connection,
        outgoing: Outgoing,
        envelope: Envelope,
        timeout_s: float | None,
        is_send: bool,
    ) -> None:
        self.name, self._size = frames.room_name(envelope), frames.room_bytes(envelope)
        self._connection = connection
        self._outgoing = outgoing
        self._recipient = envelope.recipient
        self._rate_key = envelope.headers.rate_key if envelope.headers else ""
        self.rate_room = frames.rate_room(envelope) if self._rate_key else ""
        self._timeout_s = None if timeout_s is None else max(timeout_s, SHORTEST_WAIT_S)
        self._given_s = timeout_s
        self._is_send = is_send
        self._began = connection.clock.monotonic()

    def find(self, waits: bool, overfills: bool) -> Allowance | None:
        """For the holder of the lock. None if there is no room and it is not to wait."""
        if own := self._room_in_spool():
            return own
        changed, outbox = self._connection.changed, self._outgoing.outbox
        if self._connection.down:
            self._connection.check_up()
        if overfills:
            return outbox.allowance(self.name)
        if not waits:
            return None
        while self._is_crowded():  # not in the line, where it would hold up other keys
            changed.wait(_LOOK_EVERY_S)
        waited = outbox.allowance(self.name)
        waited.line.append(self)
        waited.line_size += self._size
        try:
            while (allowance := self._look(waited.line[0] is self)) is None:
                changed.wait(_LOOK_EVERY_S)
            return allowance
        finally:
            waited.line.remove(self)
            waited.line_size -= self._size
            if waited.line:
                changed.notify_all()

    async def offer(self, attempt: Callable[[], T], line: asyncio.Lock) -> T:
        """Tasks stand in `line`, since thousands may wait, and each grant of room would wake them all."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._timeout_s), line:
                return await self._offer_first(attempt)
        return await self._offer_first(attempt)  # `_look` now says why it is late

    async def _offer_first(self, attempt: Callable[[], T]) -> T:
        while True:
            if await self._connection.changed.auntil(self._look, _LOOK_EVERY_S) and (sent := attempt()):
                return sent

    def _look(self, is_first: bool = True) -> Allowance | None:
        connection, outgoing = self._connection, self._outgoing
        if own := self._room_in_spool():
            return own
        allowance = outgoing.outbox.allowance(self.name)
        if connection.down:
            raise NodeDown(connection.down)
        if outgoing.refusal:
            raise outgoing.storage_full()
        if is_first and self._is_crowded():
            return None
        # A callback overfills, since only its own thread could hear of room.
        if (is_first and allowance.fits(self._size)) or connection.transport.in_callback:
            return allowance
        if is_first and connection.connected and outgoing.outbox.want(self.name, self._size):
            outgoing.send_batch()
        now = connection.clock.monotonic()
        if not (connection.connected and allowance.starved):
            allowance.hopeful_at = now
        late = self._timeout_s is not None and now - self._began >= self._timeout_s
        if late and not allowance.starved:
            raise CallTimeout(f"The node did not answer within {self._given_s:.3g} s. Nothing was sent.")
        if late or now - max(self._began, allowance.hopeful_at) >= MAILBOX_WAIT_S:
            raise self._no_room(now - self._began)
        return None

    def _is_crowded(self) -> bool:
        connection = self._connection
        if self.rate_room not in self._outgoing.crowded or not connection.connected:
            return False
        if (waited_s := connection.clock.monotonic() - self._began) >= min(
            self._timeout_s or math.inf, MAILBOX_WAIT_S
        ):
            raise MailboxFull(
                f"The rate_key {self._rate_key!r} has had its share of the mailbox of {self._recipient!r} "
                f"for {waited_s:.3g} s, so nothing was sent. Send more slowly, or raise mailbox_size."
            )
        return not connection.transport.in_callback

    def _room_in_spool(self) -> Allowance | None:
        """While no node runs, the client gives itself credit for sends, a little at a time."""
        connection, outgoing = self._connection, self._outgoing
        if not (self._is_send and outgoing.spool and connection.is_offline):
            return None
        if not outgoing.spool.has_room():
            raise NodeDown(
                f"{connection.down or connection.ended or 'The node is down.'} Sends are kept for it up to "
                f"{spool.MAX_BYTES >> 20} MB or {spool.MAX_FILES:,} files, and there is no room for more."
            )
        allowance = outgoing.outbox.allowance(self.name)
        allowance.message_limit = allowance.messages + BATCH_MESSAGES
        allowance.size_limit = allowance.size + self._size + BATCH_BYTES
        return allowance

    def _no_room(self, waited_s: float) -> MailboxFull:
        if self.name.startswith(frames.LATER_ROOM):
            room, mend = " among its delayed and parked messages", "Cancel some of those"
        else:
            room, mend = "", "Send more slowly, add replicas"
        return MailboxFull(
            f"{self._recipient!r} had no room{room} for {waited_s:.3g} s, so nothing was sent. "
            f"{mend}, or raise mailbox_size or mailbox_mb."
        )
