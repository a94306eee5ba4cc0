"""A long backlog waits in the journal alone. Memory keeps only its serials, until its turn is near."""

from __future__ import annotations

from array import array
from bisect import bisect
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from ...protocols.addresses import node_of
from ...protocols.envelope import Envelope
from .blobs import LARGE_BYTES

LANE_IN_MEMORY = 100_000
BYTES_IN_MEMORY = 32 * 2**20
"""Plain sends are spilled once they would pass either. Of calls and the like, only large payloads go."""
RUN = 1024
RUN_BYTES = 4 * 2**20


@dataclass(eq=False, slots=True)
class SpilledRun:
    """Stored messages that follow one another in one lane."""

    recipient: str
    priority: int
    sent_at: float
    serials: array[int] = field(default_factory=lambda: array("q"))
    payload_bytes: int = 0

    @property
    def is_full(self) -> bool:
        return len(self.serials) >= RUN or self.payload_bytes >= RUN_BYTES


def can_spill(envelope: Envelope) -> bool:
    return bool(envelope.serial and envelope.payload and not envelope.headers and not envelope.reply_to)


def can_leave_payload(envelope: Envelope) -> bool:
    """It has a file of its own, which nothing reads but a delivery to this node's actor or a dead letter."""
    headers = envelope.headers
    return (
        len(envelope.payload) >= LARGE_BYTES
        and bool(envelope.serial)
        and node_of(envelope.recipient) is None
        and not (headers and (headers.published or headers.sets_timer or headers.pooled))
    )


def place_of(item: Envelope | SpilledRun) -> int:
    """Where it stands in the order that senders chose."""
    return (
        item.serials[0]
        if isinstance(item, SpilledRun)
        else (item.headers and item.headers.place) or item.serial
    )


def shelve_backlog(mail: Iterable[Envelope], wanted: Container[int | str]) -> list[Envelope | SpilledRun]:
    """Stored mail in its senders' order, with long lanes spilled. `wanted` serials and ids never are."""
    kept: dict[tuple[str, int], list[Envelope]] = {}
    rest: dict[tuple[str, int], tuple[array[int], array[int], array[float]]] = {}
    kept_bytes = Counter[str]()
    for envelope in mail:
        lane = envelope.recipient, envelope.priority
        ahead, size = kept.setdefault(lane, []), kept_bytes[envelope.recipient] + len(envelope.payload)
        if (
            (len(ahead) < LANE_IN_MEMORY and size <= BYTES_IN_MEMORY)
            or not can_spill(envelope)
            or envelope.serial in wanted
            or envelope.id in wanted
        ):
            ahead.append(envelope)
            kept_bytes[envelope.recipient] = size
        else:
            serials, sizes, times = rest.get(lane) or rest.setdefault(
                lane, (array("q"), array("q"), array("d"))
            )
            times.append(envelope.sent_at)
            serials.append(envelope.serial)
            sizes.append(len(envelope.payload))
    items: list[Envelope | SpilledRun] = [envelope for ahead in kept.values() for envelope in ahead]
    for lane, (serials, sizes, times) in rest.items():
        between = {bisect(serials, place_of(envelope)) for envelope in kept[lane]}
        by_bytes = {total // RUN_BYTES: place for place, total in enumerate(accumulate(sizes), 1)}
        cuts = sorted({*range(0, len(serials), RUN), *between, *by_bytes.values()})
        items += [SpilledRun(*lane, times[a], serials[a:b], sum(sizes[a:b])) for a, b in pairwise(cuts)]
    return sorted(items, key=place_of)
