"""The mailbox of a child on another node, or of a pool that spans nodes.

Its mail stays pending here, and so in this node's journal, until the other side says how it ended.
"""

from __future__ import annotations

from collections.abc import Callable

from ....protocols.addresses import AT
from ....protocols.envelope import Envelope, payload_bytes
from ....protocols.specs import Child
from ...journal.spill import SpilledRun
from .mailbox import Mailbox

MAX_SENT = 10_000
_MAX_AWAY_BYTES = 64 * 2**20
_HIGH = 2
_SPEC = Child("outpost", "bulkheads:Actor")


class RemoteMailbox(Mailbox):
    def __init__(self, name: str, fetch: Callable[[SpilledRun], list[Envelope]]) -> None:
        super().__init__(_SPEC, fetch, b"-")
        self.name = name
        self.remote_name, _, self.node = name.partition(AT)
        self.is_reachable: Callable[[], bool] = lambda: False
        self.away: dict[str, Envelope] = {}
        """What has been sent, in that order. It is set aside, and so still takes room."""
        self._away_bytes = 0

    def is_out(self, envelope: Envelope) -> bool:
        return envelope.id in self.away and self.is_reachable()

    def send_off(self, window: int, count: int) -> list[Envelope]:
        """The next mail to send. A window that is full of ordinary mail still lets pressing mail by."""
        if (lane := self.next_lane()) is None:
            return []
        slack = 2 if lane[0].priority >= _HIGH else 1
        room = min(window, MAX_SENT) * slack - len(self.away)
        if room <= 0 or self._away_bytes >= _MAX_AWAY_BYTES * slack:
            return []
        mail = self.take(lane, min(room, count))
        self.put_away(mail)
        return mail

    def put_away(self, mail: list[Envelope]) -> None:
        for envelope in mail:
            self.put_aside(envelope)
            self.away[envelope.id] = envelope
        self._away_bytes += payload_bytes(mail)

    def rewind(self, mail: list[Envelope]) -> None:
        """See that this mail, which is away, is sent again before any other."""
        for envelope in mail:
            self.withdraw(envelope)
        self.put_back(mail)

    def withdraw(self, envelope: Envelope) -> None:
        if self.away.pop(envelope.id, None):
            self._away_bytes -= len(envelope.payload)
        super().withdraw(envelope)
