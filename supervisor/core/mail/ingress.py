"""Batches from clients: each is taken once and in order, stored, and confirmed with new credit."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ....protocols import frames
from ....protocols.envelope import Envelope, headers_of, payload_bytes, recipient_of
from ....protocols.runs import Mail, Run, has_runs, opened
from ....runtime.client.spool import STORED_MARK
from . import callers
from .credits import Credits
from .mailbox import Mailbox
from .messages import MessageTable

_MAX_EARLY_BATCHES = 10_000
_GONE = 2**61
"""As a batch's number, it makes a repeat of any batch of that handle that is still on its way."""
_LOOK_FOR_SPOOLS_S = 0.25


class Spools(Protocol):
    """The files in which handles keep their sends until those are confirmed."""

    has_more: bool

    def abandoned(
        self, live: Container[str], *, but_live: bool
    ) -> Iterator[tuple[str, list[tuple[int, Envelope]], Callable[[bool], None]]]:
        """For each file of a handle that is gone: its origin, its numbered sends, and what is to be told
        whether they were stored."""


@dataclass(slots=True)
class ClientState:
    taken: int
    """The last batch that is stored."""
    staged: int
    spooled_taken: int
    spooled: int
    early: dict[int, frames.SendBatch] = field(default_factory=dict)
    """Batches that overtook an earlier one, which came on another socket."""


class Ingress:
    def __init__(self, messages: MessageTable, spools: Spools | None) -> None:
        self._messages = messages
        self._mailboxes = messages.mailboxes
        self._tick = messages.tick
        self._spools = spools
        self._credits = Credits(messages.tick, self._boxes_of)
        self.senders: dict[str, ClientState] = {}
        self._mail: list[Mail] = []
        self._staged_from: dict[str, ClientState] = {}
        self._confirm: dict[str, None] = {}
        """The handles that are owed a confirmation."""
        self._crowded: defaultdict[str, dict[str, bool]] = defaultdict(dict)
        self._look_at = 0.0
        self._has_new_handle = False

    def _sender(self, origin: str) -> ClientState:
        if (sender := self.senders.get(origin) or self._staged_from.get(origin)) is None:
            last_batch, spooled = map(self._messages.journal.last_batch, (origin, origin + STORED_MARK))
            sender = self.senders[origin] = ClientState(last_batch, last_batch, spooled, spooled)
        return sender

    def greet(self, origin: str, settled: int) -> None:
        self._has_new_handle |= origin not in self.senders  # it may be the successor of one that died
        sender = self._sender(origin)
        sender.taken, sender.staged = max(sender.taken, settled), max(sender.staged, settled)
        sender.early = {number: batch for number, batch in sender.early.items() if number > sender.staged}
        if batch := sender.early.pop(sender.staged + 1, None):
            self.stage(origin, batch)

    def forget(self, origin: str) -> None:
        self.senders.pop(origin, None)
        self._credits.forget(origin)

    def stage(self, origin: str, first: frames.SendBatch) -> None:
        sender = self._sender(origin)
        if first.number > sender.staged + 1:
            if len(sender.early) < _MAX_EARLY_BATCHES:
                sender.early[first.number] = first
            return
        batch: frames.SendBatch | None = first
        while batch:
            if batch.number > sender.staged:
                sender.staged, sender.spooled = batch.number, max(sender.spooled, batch.spooled)
                self._mail += batch.mail
                self._staged_from[origin] = sender
            if batch.confirm:
                self._confirm[origin] = None
                self._note_use(origin, batch)
            batch = sender.early.pop(sender.staged + 1, None) if sender.early else None

    def _note_use(self, origin: str, batch: frames.SendBatch) -> None:
        mail = [part for part in batch.mail if isinstance(part, Envelope)]
        for part in batch.mail if len(mail) < len(batch.mail) else ():
            if isinstance(part, Run):
                self._credits.note_use(origin, part.recipient, part.count, part.payload_bytes)
        has_headers = any(map(headers_of, mail))
        for name, group in itertools.groupby(mail, frames.room_name if has_headers else recipient_of):
            run = list(group)
            size = sum(map(frames.room_bytes, run)) if has_headers else payload_bytes(run)
            self._credits.note_use(origin, name, len(run), size)
        if has_headers and (crowded := self._messages.rates.crowded):
            for name in {frames.rate_room(e) for e in mail if e.headers and e.headers.rate_key}:
                if name in crowded:
                    crowded[name].add(origin)
                    self._crowded[origin][name] = True
        for name in batch.returned:
            self._credits.note_return(origin, name)
        for name, need in batch.wants.items():
            self._credits.note_use(origin, name, 0, 0, need)

    # Spools

    def expect_spools(self) -> None:
        """A sender may just have died, and what comes next must not overtake or miss its mail."""
        self._look_at = -math.inf

    @property
    def is_adopting(self) -> bool:
        return self._spools is not None and self._spools.has_more

    def _adopt_spools(self) -> list[Callable[[bool], None]]:
        """Stage the sends of handles that are gone, ahead of the batches of their successors."""
        is_due = self._tick.now >= self._look_at or self.is_adopting
        if self._spools is None or not (is_due or self._has_new_handle):
            return []
        self._has_new_handle, adopted, afterwards = False, list[Envelope](), []
        if is_due:
            self._look_at = self._tick.now + _LOOK_FOR_SPOOLS_S
        last_sent = {envelope.sender: place for place, envelope in enumerate(self._mail)}
        for origin, sends, tell in self._spools.abandoned(self.senders, but_live=not is_due):
            sender = self._staged_from[origin] = self._sender(origin)
            fresh = [envelope for number, envelope in sends if number > sender.spooled]
            # Behind its own batches of this tick, if it has any.
            (self._mail if fresh and fresh[0].sender in last_sent else adopted).extend(fresh)
            sender.staged, sender.early = _GONE, {}
            sender.spooled = max(sender.spooled, sends[-1][0] if sends else 0)
            afterwards.append(tell)
        self._mail[:0] = adopted
        return afterwards

    # Storing

    @property
    def has_staged(self) -> bool:
        return bool(self._staged_from)

    def store(self) -> None:
        """Commit the staged batches and route their mail, or refuse them all."""
        afterwards = self._adopt_spools()
        if not self._staged_from:
            return
        messages, staged_from, repeats = self._messages, self._staged_from, list[Envelope]()
        mail, stored = self._prepare(repeats)
        self._mail, self._staged_from = [], {}
        last_batches = {origin: sender.staged for origin, sender in staged_from.items()}
        last_batches |= {
            origin + STORED_MARK: sender.spooled for origin, sender in staged_from.items() if sender.spooled
        }
        if not messages.journal.accept(stored, last_batches, self._tick.wall, frees_room=bool(afterwards)):
            for origin, sender in staged_from.items():
                sender.staged, sender.spooled, sender.early = sender.taken, sender.spooled_taken, {}
                self._confirm.pop(origin, None)
                refused = frames.Refused(sender.taken, messages.journal.trouble or "")
                self._tick.confirmations.append((origin, refused))
            for tell in afterwards:
                tell(False)
            return
        for sender in staged_from.values():
            sender.taken, sender.spooled_taken = sender.staged, sender.spooled
        self._tick.once_synced += afterwards
        for kind, alike in itertools.groupby(mail, type):
            parts: list[Any] = list(alike)
            if kind is Envelope:
                messages.route(parts)
            for run in parts if kind is Run else ():
                messages.route_run(run)
        for repeat in repeats:
            messages.join_result(repeat)
            if repeat.reply_to:
                callers.join_call(messages, repeat)

    def _prepare(self, repeats: list[Envelope]) -> tuple[Sequence[Mail], Sequence[Mail]]:
        """The staged mail to route, and the part of it to store first."""
        messages, staged = self._messages, self._mail
        if not has_runs(staged):
            return messages.prepare(opened(staged), repeats)
        boxes = {part: messages.admit_run(part) for part in staged if isinstance(part, Run)}
        parts = [
            e
            for part in staged
            for e in (part.open() if isinstance(part, Run) and not boxes[part] else [part])
        ]
        mail, stored = messages.prepare([part for part in parts if isinstance(part, Envelope)], repeats)
        routed = {*map(id, mail), *map(id, boxes)}
        kept = {*map(id, stored), *(id(run) for run, box in boxes.items() if box and box.durable)}
        return [part for part in parts if id(part) in routed], [part for part in parts if id(part) in kept]

    # Room

    def review_room(self, box: Mailbox) -> None:
        self._credits.review(box)

    def correct_room(self, box: Mailbox) -> None:
        self._credits.recall_unknown(box, list(self.senders))

    def confirm(self) -> None:
        """Not while batches are staged, since credit counts from the last one that is confirmed."""
        credits = self._credits
        if self._staged_from:
            return
        credits.renew()
        while self._messages.rates.uncrowded:
            name, told = self._messages.rates.uncrowded.pop()
            for origin in told:
                self._crowded[origin][name], self._confirm[origin] = False, None
        for origin in self._confirm | credits.news if credits.news else self._confirm:
            crowded = self._crowded.pop(origin, {})
            if sender := self.senders.get(origin):
                stored = frames.Stored(sender.taken, credits.news.get(origin, {}), crowded)
                self._tick.confirmations.append((origin, stored))
        self._confirm.clear()
        credits.news.clear()

    def _boxes_of(self, name: str) -> list[Mailbox]:
        if name.startswith(frames.TOPIC_ROOM):
            return self._mailboxes.audience(name.removeprefix(frames.TOPIC_ROOM))
        box = self._mailboxes.box_for(self._mailboxes.cluster.resolve(name))
        return [box.child] if box else []
