"""What a handle has sent and the node has not confirmed, and how much more it may send. No I/O.

Batches are numbered, and kept until confirmed, so they can be sent again to a new supervisor process.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from ...protocols import runs
from ...protocols.envelope import Envelope
from ...protocols.frames import SendBatch, room_name

BATCH_MESSAGES = 1024
BATCH_BYTES = 256 * 1024
MAX_ALLOWANCES = 10_000


@dataclass(slots=True)
class Allowance:
    """Running totals for one recipient. A message may go if it takes neither past its limit."""

    messages: int = 0
    size: int = 0
    message_limit: int = 0
    size_limit: int = 0
    confirmed: tuple[int, int] = (0, 0)
    need: int | None = None
    """The size of the message for which the node has been asked for room, until it gives that."""
    starved: bool = False
    """The node has said that there is no room, and will say when there is."""
    hopeful_at: float = 0.0
    """When a sender that waits last found it other than starved."""
    line: list[object] = field(default_factory=list)
    """The threads that wait for room, in order. Another may pass them only if it leaves room for them all."""
    line_size: int = 0

    def fits(self, size: int) -> bool:
        return self.messages < self.message_limit and self.size + size <= self.size_limit

    def fits_behind_line(self, size: int) -> bool:
        return self.messages + len(self.line) < self.message_limit and self.fits(self.line_size + size)


@dataclass(slots=True)
class Batch:
    number: int
    mail: list[Envelope]
    confirm: bool
    wants: dict[str, int]
    spooled: int
    returned: list[str] = field(default_factory=list)

    def as_frame(self, *, in_runs: bool) -> SendBatch:
        mail: Any = runs.gather(self.mail) if in_runs and len(self.mail) >= runs.SHORTEST else self.mail
        return SendBatch(self.number, mail, self.confirm, self.wants, self.spooled, self.returned)


class Outbox:
    def __init__(self) -> None:
        self.allowances: dict[str, Allowance] = {}
        self.buffer: list[Envelope] = []
        self.buffer_size = 0
        self.wants: dict[str, int] = {}
        self.returned: list[str] = []
        self.spooled = self.spooled_confirmed = 0
        """Numbers in the handle's spool."""
        self.number = 0
        """Of the last batch made."""
        self.settled = 0
        """Every batch up to this one is confirmed or replaced."""
        self.awaited = 0
        """Of the last batch that asked to be confirmed. While it is out, messages gather for the next."""
        self.unconfirmed: deque[tuple[Batch, dict[str, tuple[int, int]]]] = deque()
        self.taken = self.confirmed = 0
        """Counts of messages, which unlike the numbers of batches stay true through a refusal."""
        self.dropped = 0
        """Calls that were taken back, and are not yet counted as confirmed."""
        self._dropped_until = 0

    @property
    def idle(self) -> bool:
        return self.awaited <= self.settled

    def allowance(self, name: str) -> Allowance:
        if len(self.allowances) >= MAX_ALLOWANCES and name not in self.allowances:
            self.allowances = {
                key: kept
                for key, kept in self.allowances.items()
                if kept.need is not None or kept.line or kept.messages > kept.confirmed[0]
            }
        return self.allowances.setdefault(name, Allowance())

    def make_batch(self, confirm: bool = True) -> Batch:
        mail, allowances = self.buffer, self.allowances
        batch, taken = (
            Batch(self.number + 1, mail, confirm, self.wants, self.spooled, self.returned),
            self.taken + len(mail),
        )
        names = {room_name(e) if e.headers else e.recipient for e in mail}
        entry = batch, {name: (allowances[name].messages, allowances[name].size) for name in names}
        # No call comes between these, so no KeyboardInterrupt does.
        self.number, self.taken = batch.number, taken
        self.awaited = batch.number if confirm else self.awaited
        self.buffer, self.buffer_size, self.wants, self.returned = [], 0, {}, []
        self.unconfirmed.append(entry)
        return batch

    def confirm(self, number: int) -> None:
        while self.unconfirmed and self.unconfirmed[0][0].number <= number:
            batch, totals = self.unconfirmed.popleft()
            self.settled, self.spooled_confirmed = batch.number, batch.spooled
            self.confirmed += len(batch.mail)
            if self.dropped and batch.number >= self._dropped_until:
                self.confirmed, self.dropped = self.confirmed + self.dropped, 0
            for name, total in totals.items():
                if allowance := self.allowances.get(name):
                    allowance.confirmed = total

    def want(self, name: str, size: int) -> bool:
        """True if the node is yet to be asked for that much."""
        allowance = self.allowance(name)
        if allowance.need is not None and allowance.need >= size:
            return False
        allowance.need = self.wants[name] = size
        return True

    def grant(self, room: dict[str, tuple[int, int] | None]) -> None:
        for name, credit in room.items():
            if credit is None:
                self.returned.append(name)
            if allowance := self.allowances.get(name):
                messages, size = credit or (0, 0)
                allowance.message_limit = allowance.confirmed[0] + messages
                allowance.size_limit = allowance.confirmed[1] + size
                if credit is None or (messages and size >= (allowance.need or 0)):
                    allowance.need = None
                allowance.starved = allowance.need is not None

    def drop_credit(self) -> None:
        """It was another supervisor process's to give. Whoever waits asks again."""
        self.grant(dict.fromkeys(self.allowances))
        self.returned = []

    def withdraw_calls(self) -> list[Envelope]:
        """After a refusal: drop the unconfirmed calls, and give the sends numbers that were never used.

        The node may still hold a later batch from before. Skipping the old numbers makes it drop that.
        """
        calls: list[Envelope] = []
        old, self.unconfirmed, self.settled = self.unconfirmed, deque(), self.number
        for batch, totals in old:
            calls += [envelope for envelope in batch.mail if envelope.reply_to]
            self.number += 1
            sends = [envelope for envelope in batch.mail if not envelope.reply_to]
            if sends or not self.unconfirmed:
                self.unconfirmed.append((Batch(self.number, sends, True, batch.wants, batch.spooled), totals))
            else:
                self.number -= 1
                self.unconfirmed[-1][0].wants |= batch.wants
                self.unconfirmed[-1][1].update(totals)
        self._write_off(len(calls))
        self.awaited = self.number
        return calls

    def _write_off(self, calls: int) -> None:
        """Count these only with the sends around them, or a flush could take a later call for its send."""
        self.dropped, self._dropped_until = self.dropped + calls, self.number
        if not any(batch.mail for batch, _ in self.unconfirmed):
            self.confirmed, self.dropped = self.confirmed + self.dropped, 0

    def suspend(self) -> None:
        """Keep the sends for the next node. Drop all credit, and the calls, which have raised."""
        if self.buffer:
            self.make_batch()
        calls = 0
        for batch, _ in self.unconfirmed:
            sends = [envelope for envelope in batch.mail if not envelope.reply_to]
            calls, batch.mail = calls + len(batch.mail) - len(sends), sends
        self._write_off(calls)
        self.drop_credit()

    @property
    def has_calls(self) -> bool:
        """Among what is not confirmed."""
        return any(
            e.reply_to for mail in (self.buffer, *(batch.mail for batch, _ in self.unconfirmed)) for e in mail
        )

    def abandon(self) -> None:
        """Let go of all mail, while still counting it as unconfirmed."""
        self.taken += len(self.buffer)
        self.allowances, self.buffer = {}, []
        self.unconfirmed.clear()
