"""Share each mailbox's room among the handles that send to it.

A handle sends only against credit, and the credits for one mailbox never add up to more than its room. Credit
grows with use. What a handle has left unused for a while is recalled when another has to wait, and counts
until the handle has returned it, or has had ample time to.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from ....protocols import frames
from ..tick import Tick
from .mailbox import Mailbox

OPEN_ROOM = (100_000, 256 * 2**20)
"""For a name that has no mailbox."""

_FIRST_SHARE = 100
_GROWTH = 4
_UNUSED_S = 0.02
_RETURN_S = 1.0


@dataclass(eq=False, slots=True)
class Credit:
    origin: str
    name: str
    messages: int = 0
    size: int = 0
    used_messages: int = 0
    used_size: int = 0
    need: int | None = None
    """The size of the message that its handle waits to send."""
    renewed_at: float = 0.0
    is_recalled: bool = False
    pools: list[CreditPool] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class CreditPool:
    """The credits against one mailbox's room, or against its room for delayed mail."""

    box: Mailbox
    is_later: bool
    messages: int = 0
    size: int = 0
    holders: dict[Credit, None] = field(default_factory=dict)
    waiting: dict[Credit, None] = field(default_factory=dict)

    @property
    def room(self) -> tuple[int, int]:
        return self.box.room_for_later if self.is_later else self.box.room

    @property
    def free(self) -> tuple[int, int]:
        messages, size = self.room
        return messages - self.messages, size - self.size


class Credits:
    """`boxes_of` gives the mailboxes that a name fills. `news` has what each handle is yet to be told."""

    def __init__(self, tick: Tick, boxes_of: Callable[[str], list[Mailbox]]) -> None:
        self._tick = tick
        self._boxes_of = boxes_of
        self._credits: defaultdict[str, dict[str, Credit]] = defaultdict(dict)
        self._pools: dict[tuple[str, bool], CreditPool] = {}
        self._due: dict[Credit, None] = {}
        self._returned: list[Credit] = []
        self.news: defaultdict[str, dict[str, tuple[int, int] | None]] = defaultdict(dict)

    def note_use(self, origin: str, name: str, messages: int, size: int, need: int | None = None) -> None:
        """Of mail that has arrived, or with `need`, of a handle that waits. `renew` answers."""
        if (credit := self._credits[origin].get(name)) is None:
            credit = self._credits[origin][name] = Credit(origin, name)
        credit.used_messages += messages
        credit.used_size += size
        if need is not None:
            credit.need = max(need, credit.need or 0)
        self._due[credit] = None

    def note_return(self, origin: str, name: str) -> None:
        if (credit := self._credits[origin].get(name)) and credit.is_recalled:
            self._returned.append(credit)

    def renew(self) -> None:
        """Once the mail that has arrived is in its mailboxes."""
        for credit in self._due:
            messages, size = credit.messages - credit.used_messages, credit.size - credit.used_size
            self._hold(credit, max(messages, 0), max(size, 0))
        while self._returned:
            self._write_off(credit := self._returned.pop())
            if credit.need is None:
                self._due.pop(credit, None)
        due, self._due = self._due, {}
        for credit in due:
            if credit.is_recalled:
                credit.used_messages = credit.used_size = 0
            else:
                self._renew(credit)

    def review(self, box: Mailbox) -> None:
        """Its room may have changed."""
        for is_later in (False, True):
            if pool := self._pools.get((box.name, is_later)):
                pool.box = box
                self._review(pool)

    def recall_unknown(self, box: Mailbox, origins: list[str]) -> None:
        """Handles may hold credit from before this mailbox had its name, or its size."""
        if any(new < old for new, old in zip(box.room, OPEN_ROOM, strict=True)):
            for origin in origins:
                for name in (box.name, frames.LATER_ROOM + box.name):
                    if credit := self._credits[origin].get(name):
                        self._recall(credit)
                    else:
                        self.news[origin][name] = None
        self.review(box)

    def forget(self, origin: str) -> None:
        for credit in self._credits.pop(origin, {}).values():
            pools = credit.pools
            self._due.pop(credit, None)
            self._tick.steady_timers.drop(("recall", credit))
            credit.need = None
            self._attach(credit, [])
            for pool in pools:
                self._review(pool)
        self.news.pop(origin, None)

    def _review(self, pool: CreditPool) -> None:
        if min(pool.room) <= 0:  # handlers' output has taken what was promised
            for credit in pool.holders if pool.messages else ():
                self._recall(credit)
            return
        while pool.waiting:
            if min(pool.free) <= 0:
                self._recall_unused(pool)
                return
            if (first := next(iter(pool.waiting))) in self._due:
                return  # what it has used is yet to be counted
            self._renew(first)
            pool.waiting.pop(first, None)  # a topic's may wait for another mailbox too

    def _recall_unused(self, pool: CreditPool) -> None:
        now = self._tick.now
        for credit in pool.holders:
            if now - credit.renewed_at >= _UNUSED_S:
                self._recall(credit)
        self._tick.steady_timers.set(("credit", pool), now + _UNUSED_S, partial(self._review, pool))

    def _recall(self, credit: Credit) -> None:
        """A handle that has this news asks again if it waits."""
        if (credit.messages or credit.size) and not credit.is_recalled:
            credit.is_recalled, credit.need, self.news[credit.origin][credit.name] = True, None, None
            for pool in credit.pools:
                pool.waiting.pop(credit, None)
            self._tick.steady_timers.set(
                ("recall", credit), self._tick.now + _RETURN_S, partial(self._write_off, credit)
            )

    def _write_off(self, credit: Credit) -> None:
        self._tick.steady_timers.drop(("recall", credit))
        self._hold(credit, 0, 0)
        credit.is_recalled, credit.used_messages, credit.used_size = False, 0, 0
        if credit.need is not None:
            self._due[credit] = None
        for pool in credit.pools:
            self._tick.steady_timers.set(("credit", pool), self._tick.now, partial(self._review, pool))

    def _renew(self, credit: Credit) -> None:
        is_later, held = credit.name.startswith(frames.LATER_ROOM), (credit.messages, credit.size)
        boxes = self._boxes_of(credit.name.removeprefix(frames.LATER_ROOM))
        pools = [self._pool(box, is_later) for box in boxes]
        self._hold(credit, 0, 0)
        if pools != credit.pools:
            self._attach(credit, pools)
        messages, size = (
            self._share(credit, held) if pools else (OPEN_ROOM[0], max(OPEN_ROOM[1], credit.need or 0))
        )
        self._hold(credit, messages, size)
        credit.used_messages, credit.used_size, credit.renewed_at = 0, 0, self._tick.now
        if credit.need is not None and messages and size >= credit.need:
            credit.need = None
        for pool in pools:
            if credit.need is None:
                pool.waiting.pop(credit, None)
            elif credit not in pool.waiting and (min(pool.free) <= 0 or pool.waiting):
                pool.waiting[credit] = None
            if pool.waiting and min(pool.room) > 0:
                self._tick.steady_timers.set(("credit", pool), self._tick.now, partial(self._review, pool))
        self.news[credit.origin][credit.name] = messages, size
        if not pools:
            self._credits[credit.origin].pop(credit.name, None)

    def _share(self, credit: Credit, held: tuple[int, int]) -> tuple[int, int]:
        """Never less than it holds, since its handle may have spent that already."""
        pools, shares = credit.pools, []
        if any(min(pool.room) <= 0 for pool in pools):
            return 0, 0
        if any(pool.waiting and next(iter(pool.waiting)) is not credit for pool in pools):
            return held
        free = [min(parts) for parts in zip(*(pool.free for pool in pools), strict=True)]
        whole = [min(parts) for parts in zip(*(pool.box.capacity for pool in pools), strict=True)]
        for has, left, capacity, used in zip(
            held, free, whole, (credit.used_messages, credit.used_size), strict=True
        ):
            shares.append(max(has, min(max(capacity // _FIRST_SHARE, _GROWTH * used, 1), (left + 1) // 2)))
        if credit.need is None:
            return shares[0], shares[1]
        # Any message fits a mailbox that has some room.
        return (shares[0], max(shares[1], credit.need)) if min(free) > 0 else (0, 0)

    def _hold(self, credit: Credit, messages: int, size: int) -> None:
        for pool in credit.pools:
            pool.messages += messages - credit.messages
            pool.size += size - credit.size
        credit.messages, credit.size = messages, size

    def _pool(self, box: Mailbox, is_later: bool) -> CreditPool:
        if (pool := self._pools.get((box.name, is_later))) is None:
            pool = self._pools[box.name, is_later] = CreditPool(box, is_later)
        pool.box = box
        return pool

    def _attach(self, credit: Credit, pools: list[CreditPool]) -> None:
        self._hold(credit, 0, 0)
        for pool in credit.pools:
            if pool not in pools:
                del pool.holders[credit]
                pool.waiting.pop(credit, None)
                if not pool.holders:
                    del self._pools[pool.box.name, pool.is_later]
        credit.pools = pools
        for pool in pools:
            pool.holders[credit] = None
