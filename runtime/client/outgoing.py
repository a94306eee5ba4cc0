"""A client's mail, from the moment that there is room for it until the node confirms it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from pathlib import Path

from ...protocols import frames
from ...protocols.envelope import SANDBOXED, Envelope, count_ids, for_kind
from ...protocols.errors import CallTimeout, NodeDown, StorageFull
from .connection import Connection
from .outbox import BATCH_BYTES, Allowance, Outbox
from .spool import Spool, sync

_RESEND_S = 0.25


class Outgoing:
    """Only the flushes and the properties take the connection's lock. The rest are for its holder."""

    def __init__(self, connection: Connection, origin: str, sender: str, spool: Spool | None) -> None:
        self.origin = origin
        self.outbox = Outbox()
        self.spool = spool
        self.refusal: str | None = None
        """Why the node cannot store anything, for as long as that lasts."""
        self.crowded: set[str] = set()
        """The rate keys that have had their share of a mailbox."""
        self.resend_at: float | None = None
        self._connection = connection
        self._transport = connection.transport
        self._sender = sender
        self._ids = count_ids(origin)
        self._makes_runs = not origin.startswith(SANDBOXED)  # the node reads all that a sandbox sends
        self._refusals = 0
        self._former_keys: dict[str, tuple[str, float]] = {}

    def take(self, envelope: Envelope, is_send: bool, waits: bool, granted: Allowance | None = None) -> bool:
        """Put the envelope in the buffer. False if there is no room for it yet, and none was `granted`."""
        outbox = self.outbox
        if envelope.headers:
            name, size = frames.room_name(envelope), frames.room_bytes(envelope)
            if self.crowded and granted is None and frames.rate_room(envelope) in self.crowded:
                return False
        else:
            name, size = envelope.recipient, len(envelope.payload)
        allowance = granted or outbox.allowances.get(name)
        if allowance is None or (
            granted is None
            and (
                allowance.messages >= allowance.message_limit
                or allowance.size + size > allowance.size_limit
                or (allowance.line and waits and not allowance.fits_behind_line(size))
                or (not is_send and self._connection.down)
            )
        ):
            return False
        if self.refusal:
            raise self.storage_full()
        if not envelope.id:
            envelope.id = next(self._ids)
        elif self._former_keys and envelope.headers and envelope.headers.keyed:
            kind, until = self._former_keys.get(former := for_kind(envelope.id, envelope.kind), ("", 0))
            if kind in ("", envelope.kind) and envelope.sent_at < until:
                envelope.id = former
        envelope.sender = envelope.sender or self._sender
        envelope.trace_id = envelope.trace_id or envelope.id
        if is_send and self.spool:
            outbox.spooled = self.spool.append(envelope)
        allowance.messages += 1
        allowance.size += size
        outbox.buffer.append(envelope)
        outbox.buffer_size += size
        return True

    def send_if_due(self) -> None:
        outbox = self.outbox
        if (
            outbox.awaited <= outbox.settled
            or len(outbox.buffer) >= self._transport.batch_messages
            or outbox.buffer_size >= BATCH_BYTES
        ):
            self.send_batch()

    def send_batch(self, *, direct: bool = False) -> None:
        try:
            batch = self.outbox.make_batch(confirm=not direct)
            if self._connection.connected:
                self._transport.send(batch.as_frame(in_runs=self._makes_runs), direct)
        except BaseException:
            # Ctrl-C can land between numbering a batch and sending it, and the node waits for every number.
            self.resend_at = 0.0
            self._transport.wake()
            raise

    def send_call(self, envelope: Envelope, is_direct: bool) -> int:
        """Send on the caller's own socket if it can, and return the number that its reply will confirm."""
        outbox = self.outbox
        if not (is_direct and self._connection.connected) or outbox.unconfirmed or len(outbox.buffer) > 1:
            envelope.reply_to = self.origin
            self.send_if_due()
            return 0
        envelope.reply_to = self.origin + frames.DIRECT
        self.send_batch(direct=True)
        return outbox.number

    def tell(self, frame: frames.Frame) -> None:
        """Send a frame after all the mail that came before it."""
        if self._connection.down:
            self._connection.check_up()
        if self.outbox.buffer:
            self.send_batch()
        self._connection.send(frame)

    # Waiting until mail is stored

    def flush(self, timeout_s: float | None = None, *, patient: bool = False) -> None:
        """Return once all that was sent before is stored: in the journal, or with no node, in the spool.

        If `patient`, wait out a full disk too.
        """
        self._connection.check_may_wait()
        if not self._connection.changed.until(self._begin_flush(patient), timeout_s):
            raise _unstored(timeout_s)
        sync(self._unsynced())

    async def aflush(self, timeout_s: float | None = None, *, patient: bool = False) -> None:
        if not await self._connection.changed.auntil(self._begin_flush(patient), timeout_s):
            raise _unstored(timeout_s)
        if unsynced := self._unsynced():
            await asyncio.to_thread(sync, unsynced)

    def _unsynced(self) -> list[Path]:
        with self._connection.lock:
            return self.spool.paths() if self.spool and not self._connection.connected else []

    def _begin_flush(self, patient: bool) -> Callable[[], bool]:
        connection, outbox = self._connection, self.outbox
        with connection.lock:
            if outbox.buffer or (outbox.unconfirmed and outbox.awaited < outbox.number):
                self.send_batch()
            target, refusals = outbox.taken, self._refusals

        def is_stored() -> bool:
            if outbox.confirmed >= target or (connection.is_offline and self.is_spooled):
                return True
            if connection.down:
                raise NodeDown(connection.down)
            if self._refusals != refusals and not patient:
                raise self.storage_full()
            return False

        return is_stored

    @property
    def is_spooled(self) -> bool:
        """All that is not confirmed would outlive this client."""
        with self._connection.lock:
            return self.spool is not None and not self.outbox.has_calls

    @property
    def unconfirmed(self) -> int:
        with self._connection.lock:
            outbox = self.outbox
            return outbox.taken - outbox.confirmed - outbox.dropped + len(outbox.buffer)

    def storage_full(self) -> StorageFull:
        return StorageFull(
            f"The node cannot write its journal ({self.refusal}), so it accepts nothing for now. "
            "Make room on its disk. Sends that did not raise are kept, and stored once there is."
        )

    # What the node says

    def on_stored(self, stored: frames.Stored) -> None:
        outbox = self.outbox
        outbox.confirm(stored.number)
        outbox.grant(stored.room)
        for name, is_crowded in stored.crowded.items():
            (self.crowded.add if is_crowded else self.crowded.discard)(name)
        if outbox.returned:
            self.send_batch()
        if self.spool:
            self.spool.confirm(outbox.spooled_confirmed)
        if outbox.idle:
            self.refusal = None
            if outbox.buffer:
                self.send_batch()

    def on_refused(self, refused: frames.Refused) -> list[Envelope]:
        """Returns the calls, which are taken back. The sends are tried again."""
        self.outbox.confirm(refused.stored)
        if self.outbox.buffer:
            self.outbox.make_batch()
        self.refusal, self.resend_at = refused.why, self._connection.clock.monotonic() + _RESEND_S
        self._refusals += 1
        return self.outbox.withdraw_calls()

    def on_welcome(self, welcome: frames.Welcome) -> None:
        self._former_keys, self.crowded = welcome.former_keys, set()
        self.outbox.drop_credit()
        if self.outbox.buffer or self.outbox.wants or self.outbox.unconfirmed:
            self.outbox.make_batch()
        self.send_again()

    def send_again(self) -> None:
        self.resend_at = None
        self._transport.send(frames.Hello(frames.PROTOCOL, self.outbox.settled))
        for batch, _ in self.outbox.unconfirmed:
            self._transport.send(batch.as_frame(in_runs=self._makes_runs))

    def on_down(self, *, for_good: bool) -> None:
        """It leaves no credit, so the next send takes the slow path and looks at `down`."""
        self.refusal = None
        (self.outbox.abandon if for_good else self.outbox.suspend)()
        if for_good and self.spool:
            self.spool.close(self.outbox.spooled_confirmed)


def _unstored(timeout_s: float | None) -> CallTimeout:
    return CallTimeout(f"The node did not store what was sent within {timeout_s:.3g} s.")
