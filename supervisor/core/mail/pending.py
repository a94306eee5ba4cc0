"""The messages that have been accepted and have not ended. Spilled mail joins them when it is loaded."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ....protocols.envelope import Envelope, id_of
from ....protocols.frames import ReportProgress
from ...journal.schema import RetryState
from ...journal.writer import Journal
from .mailbox import Suspicion
from .runs import PendingRuns
from .throttle import Spending

FINISHED_STEP = "\tfinished"
"""Holds the results of a pool's job until it is known whether they count."""


@dataclass(slots=True)
class MessageState:
    """What the node keeps beside a pending message. Most have none."""

    progress: RetryState | None = None
    steps: dict[str, bytes | None] = field(default_factory=dict)
    has_new_step: bool = False
    is_answering: bool = False
    """Its handler has asked a model in this attempt, and so may be interrupted."""
    is_lent: bool = False
    """It is this node's own job for a pool, and has come back through the work queue."""
    waiters: list[tuple[str, str]] = field(default_factory=list)
    """Sockets that wait for it beside its caller's, each with the id that it asked about."""
    calls: dict[str, None] = field(default_factory=dict)
    """The calls that its handler has made in this attempt, and still waits for."""
    made: set[str] = field(default_factory=set)
    """The calls that it has made in any attempt, and that have not ended. They are cancelled with it."""
    reported: ReportProgress | None = None
    next_try_at: float = 0.0
    suspicion: Suspicion | None = None
    rate_ticket: int = 0
    """Its place among the mail that waits for a rate limit."""
    spending: Spending | None = None
    afterwards: list[Callable[[], None]] = field(default_factory=list)

    @property
    def cancelled(self) -> bool:
        return bool(self.progress and self.progress.cancelled)

    @property
    def unfinished_step(self) -> str | None:
        """One that may not be repeated, and that has begun and has no result."""
        return next((name for name, result in self.steps.items() if result is None), None)


class PendingMessages:
    """A forwarded message's id is an alias of the message that carries it on.

    To ask for a message that is in a run opens that run, so the rest of the core sees only envelopes.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._by_id: dict[str, Envelope] = {}
        self._states: dict[str, MessageState] = {}
        self.runs = PendingRuns(self.add_plain)

    def __contains__(self, message_id: str) -> bool:
        return message_id in self._by_id or self.runs.open_for(message_id)

    def get(self, message_id: str) -> Envelope | None:
        return self._by_id[message_id] if message_id in self else None

    def items(self) -> Iterable[tuple[str, Envelope]]:
        """Each id and alias, with its message."""
        self.runs.open_all()
        return self._by_id.items()

    def add(self, envelope: Envelope) -> None:
        self._by_id[envelope.id] = self._by_id[envelope.asked_id] = envelope

    def add_plain(self, mail: list[Envelope]) -> list[Envelope]:
        """For messages without headers, and so without aliases."""
        self._by_id.update(zip(map(id_of, mail), mail, strict=True))
        return mail

    def add_alias(self, alias: str, envelope: Envelope) -> None:
        self._by_id[alias] = envelope

    def remove_alias(self, alias: str) -> None:
        self._by_id.pop(alias, None)

    def remove(self, message_id: str) -> MessageState | None:
        self._by_id.pop(message_id, None)
        return self._states.pop(message_id, None)

    def remove_plain(self, mail: list[Envelope]) -> bool:
        """Remove them all, unless one has a state."""
        if self._states and not self._states.keys().isdisjoint(map(id_of, mail)):
            return False
        for envelope in mail:
            self._by_id.pop(envelope.id, None)
        return True

    @property
    def has_states(self) -> bool:
        return bool(self._states)

    def find_state(self, message_id: str) -> MessageState | None:
        return self._states.get(message_id)

    def state(self, message_id: str) -> MessageState:
        """Made if it has none."""
        if (state := self._states.get(message_id)) is None:
            state = self._states[message_id] = MessageState()
        return state

    def forget_calls(self) -> None:
        """The handlers that made them are dead."""
        for state in self._states.values():
            state.calls.clear()

    def progress(self, envelope: Envelope) -> RetryState:
        state = self.state(envelope.id)
        state.progress = state.progress or RetryState(envelope.attempt)
        return state.progress

    def save_progress(self, envelope: Envelope) -> None:
        if envelope.serial:
            self._journal.save_progress(envelope.serial, self.progress(envelope))
        else:
            self._journal.save_last_batches()  # or its sender could send it again, to start afresh
