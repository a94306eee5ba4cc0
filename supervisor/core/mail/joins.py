"""Messages that wait for many others, in no process: maps, and handlers' messages that have asked to.

A join is stored among its owner's steps: one row for the ids, and one for the outcomes of each tick.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import msgspec

from ....protocols import frames, maps
from ....protocols.codec import MAX_PAYLOAD_BYTES
from ....protocols.envelope import HELD_JOIN, JOIN, NO_REPLY, Envelope, Failure, Outcome
from ...journal.writer import Journal
from ..tick import Tick
from .pending import PendingMessages

_ROW = "\tjoin\t"
_TOO_LARGE = Failure("too_large", "the results together are too large. Read this one with node.result(id).")
_unpack_ids = msgspec.msgpack.Decoder(list[str]).decode


@dataclass(eq=False, slots=True)
class Join:
    owner: Envelope
    step: str
    """Where a handler finds the outcomes. A map has none, and ends with them."""
    ids: list[str]
    missing: dict[str, None]
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    size: int = 0
    rows: int = 0


class Joins:
    def __init__(
        self,
        tick: Tick,
        journal: Journal,
        pending: PendingMessages,
        wake: Callable[[str], object],
        end_map: Callable[[Envelope, bytes], None],
    ) -> None:
        self._tick, self._journal, self._pending = tick, journal, pending
        self._wake, self._end_map = wake, end_map
        self._by_owner: dict[str, dict[str, Join]] = {}
        self._by_item: dict[str, tuple[Join, ...]] = {}
        """An idempotency key can put one message in several."""
        self._complete: list[Join] = []
        self.abandoned: list[str] = []
        """Maps whose handlers' messages have ended. Nothing can rejoin them, so they are cancelled."""

    def get(self, owner_id: str, step: str = "") -> Join | None:
        return self._by_owner.get(owner_id, {}).get(step)

    @property
    def maps(self) -> list[Envelope]:
        return [joins[""].owner for joins in self._by_owner.values() if "" in joins]

    @property
    def missing(self) -> list[str]:
        return list(self._by_item)

    def progress(self, owner_id: str) -> tuple[int, int] | None:
        """How many items have ended, of how many. A map that a handler waits for counts as its items."""
        if not (joins := list(self._by_owner.get(owner_id, {}).values())):
            return None
        joins = [(len(join.ids) == 1 and self.get(join.ids[0])) or join for join in joins]
        return sum(len(join.outcomes) for join in joins), sum(len(join.ids) for join in joins)

    def begin(self, owner: Envelope, step: str, ids: list[str]) -> None:
        """Before the items are posted, since some may end at once."""
        self._save(self._open(owner, step, ids), ids)

    def adopt(self, owner: Envelope, steps: dict[str, bytes | None]) -> None:
        """Take a message's joins out of its stored steps."""
        rows = (name.removeprefix(_ROW).split("\t", 1) for name in steps if name.startswith(_ROW))
        for step, number in sorted((step, int(number)) for number, step in rows):
            body = steps.pop(_row(step, number)) or b""
            join = self._by_owner[owner.id][step] if number else self._open(owner, step, _unpack_ids(body))
            join.rows = number + 1
            for outcome in maps.unpack_outcomes(body) if number else ():
                self._note(join, outcome)

    def collect(self) -> None:
        """Take what this tick has to say to joins, and finish those that lack nothing."""
        said = self._tick.outcomes
        while (outcomes := said.pop(JOIN, []) + said.pop(HELD_JOIN, [])) or self._complete:
            news: dict[Join, list[Outcome]] = {}
            for outcome in outcomes:
                for join in self._by_item.get(outcome.id, ()):
                    news.setdefault(join, []).append(self._note(join, outcome))
            for join, kept in news.items():
                if join.missing:
                    self._save(join, kept)
            while self._complete:
                self._finish(self._complete.pop())

    def _open(self, owner: Envelope, step: str, ids: list[str]) -> Join:
        if owner.id not in self._by_owner:
            self._pending.state(owner.id).afterwards.append(partial(self._drop_all, owner.id))
        join = self._by_owner.setdefault(owner.id, {})[step] = Join(owner, step, ids, dict.fromkeys(ids))
        for item in join.missing:
            self._by_item[item] = (*self._by_item.get(item, ()), join)
        self._complete += [join] * (not ids)
        return join

    def _note(self, join: Join, outcome: Outcome) -> Outcome:
        """Returns it as it is kept."""
        if outcome.id not in join.missing:
            return outcome
        size = len(outcome.reply) + (len(outcome.failure.report) if outcome.failure else 0)
        if join.size + size > MAX_PAYLOAD_BYTES and len(join.ids) > 1:
            outcome, size = Outcome(outcome.id, NO_REPLY, _TOO_LARGE), 0
        join.outcomes[outcome.id], join.size = outcome, join.size + size
        self._stop_waiting(join, outcome.id)
        self._complete += [join] * (not join.missing)
        return outcome

    def _stop_waiting(self, join: Join, item: str) -> None:
        del join.missing[item]
        if len(joins := self._by_item.pop(item)) > 1:
            self._by_item[item] = tuple(other for other in joins if other is not join)

    def _save(self, join: Join, value: object) -> None:
        if join.owner.serial:
            self._journal.save_step(join.owner.id, _row(join.step, join.rows), frames.pack(value))
            join.rows += 1

    def _finish(self, join: Join) -> None:
        if self.get(owner_id := join.owner.id, join.step) is not join:
            return None  # its owner has ended meanwhile
        self._drop(join)
        outcomes = [join.outcomes[item] for item in join.ids]
        if not join.step:
            return self._end_map(join.owner, frames.pack(list(map(maps.result_of, outcomes))))
        state = self._pending.state(owner_id)
        state.steps[join.step], state.has_new_step = frames.pack(outcomes), True
        self._journal.save_step(owner_id, join.step, state.steps[join.step])
        self._wake(frames.join_signal(owner_id, join.step))
        return None

    def _drop(self, join: Join) -> None:
        del self._by_owner[join.owner.id][join.step]
        for item in list(join.missing):
            self._stop_waiting(join, item)
        for number in range(join.rows):
            self._journal.drop_steps(join.owner.id, _row(join.step, number))

    def _drop_all(self, owner_id: str) -> None:
        for join in list(self._by_owner[owner_id].values()):
            self.abandoned += filter(self.get, join.missing if join.step else ())
            self._drop(join)
        del self._by_owner[owner_id]


def _row(step: str, number: int) -> str:
    return f"{_ROW}{number}\t{step}"
