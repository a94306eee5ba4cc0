"""The mailboxes of a keyed child: one for each key that has mail or a process, under one shared bound."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable

from ....protocols.envelope import Envelope
from ....protocols.specs import Child
from ...journal.spill import SpilledRun
from .mailbox import Mailbox, Suspicion, Used


class KeyedMailbox(Mailbox):
    """It stands in the tree, and holds no mail itself."""

    def __init__(self, spec: Child, fetch: Callable[[SpilledRun], list[Envelope]]) -> None:
        super().__init__(spec, fetch)
        self.keys: dict[KeyMailbox, None] = {}
        self.idle: dict[KeyMailbox, None] = {}
        """Those that are awake and have no work, least recently used first."""
        self.leaving: dict[KeyMailbox, None] = {}
        """Those that are being put to sleep."""
        self.queue: dict[KeyMailbox, None] = OrderedDict()
        self.suspect_keys: dict[KeyMailbox, None] = OrderedDict()
        """Both wait to wake."""
        self.next_turn_at = 0.0
        self.open = False
        """Its supervisor has started it, so keys may wake."""
        self.generation: int | None = None
        """The code that its keys wake on, while a reload is adding it."""
        self.last_started: str | None = None
        """A key that is known to start, for a reload to try its code on."""
        self.crashes = 0
        self._used: Used = 0, 0, 0, 0

    @property
    def used(self) -> Used:
        return self._used

    @property
    def members(self) -> Iterable[Mailbox]:
        return [self, *self.keys]

    @property
    def waiting(self) -> int:
        return len(self.queue) + len(self.suspect_keys)

    def add(self, name: str) -> KeyMailbox:
        box = KeyMailbox(self, name, self._fetch)
        self.keys[box] = None
        return box

    def clear(self) -> None:
        self.keys, self._used = {}, (0, 0, 0, 0)
        self.queue.clear()
        self.suspect_keys.clear()

    def recount(self, box: KeyMailbox) -> bool:
        """Bring the total up to date with one key. False if it was."""
        before, box.counted = box.counted, box.used
        a, b, c, d = (
            total + new - old for total, new, old in zip(self._used, box.counted, before, strict=True)
        )
        self._used = a, b, c, d
        return box.counted != before


class KeyMailbox(Mailbox):
    def __init__(
        self, keyed_box: KeyedMailbox, name: str, fetch: Callable[[SpilledRun], list[Envelope]]
    ) -> None:
        super().__init__(keyed_box.spec, fetch, keyed_box.encoded_spec)
        self.name = name
        self.child = self.keyed_box = keyed_box
        self.is_stopped, self.paused, self.versions = (
            keyed_box.is_stopped,
            keyed_box.paused,
            keyed_box.versions,
        )
        self.unstored = keyed_box.unstored
        self.counted: Used = 0, 0, 0, 0
        self.failed_starts = 0
        self.suspicion: Suspicion | None = None
        self.once_asleep: list[Callable[[], None]] = []
