"""A map's items and results as bytes. The node splits and joins them without decoding any."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec
from msgspec import Raw, Struct

from .envelope import Outcome

MAX_ITEMS = 100_000


class EncodedResult(Struct, gc=False):
    """A `Result` whose value is as its handler encoded it."""

    correlation_id: str
    ok: bool
    value: Raw
    reason: str | None
    error: str | None


def result_of(outcome: Outcome) -> EncodedResult:
    if failure := outcome.failure:
        return EncodedResult(outcome.id, False, Raw(outcome.reply), failure.reason, failure.report)
    return EncodedResult(outcome.id, True, Raw(outcome.reply), None, None)


def pack_items(items: Iterable[bytes]) -> bytes:
    return msgspec.msgpack.encode(list(map(Raw, items)))


def unpack_items(data: bytes, count: int | None) -> list[bytes] | None:
    """None unless it is a list of so many."""
    try:
        items = _unpack_raw(data) if count is not None and count <= MAX_ITEMS else None
    except (msgspec.DecodeError, RecursionError):
        return None
    return list(map(bytes, items)) if items is not None and len(items) == count else None


_unpack_raw = msgspec.msgpack.Decoder(list[Raw]).decode
unpack_results = msgspec.msgpack.Decoder(list[EncodedResult]).decode
unpack_outcomes = msgspec.msgpack.Decoder(list[Outcome]).decode
