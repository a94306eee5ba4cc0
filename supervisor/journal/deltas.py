"""The difference between two byte strings, at the speed of comparing them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate

Delta = list[bytes | tuple[int, int]]
"""The new string in parts: bytes of its own, or the start and end of a stretch of the old one."""

_PROBE_BYTES = 256
"""Long enough that the field names which records share are not taken for a match."""
_NEAR_BYTES = 4096
_MOST_PARTS = 256
_MOST_WHOLE_SEARCHES = 4


def between(old: bytes, new: bytes, *, most_bytes: int) -> Delta | None:
    """None if it would hold more than so many new bytes, or very many parts."""
    delta: Delta = []
    view, at, old_at, searches = memoryview(new), 0, 0, _MOST_WHOLE_SEARCHES
    while at < len(new):
        for gap in _doubling(len(new) - at):
            if gap > most_bytes or len(delta) > _MOST_PARTS:
                return None
            probe, reach = new[at + gap : at + gap + _PROBE_BYTES], 2 * gap + _NEAR_BYTES
            if len(probe) < _PROBE_BYTES:
                return [*delta, new[at:]] if len(new) - at <= most_bytes else None
            found = old.find(probe, old_at, old_at + reach)
            if found < 0 and gap == _NEAR_BYTES and searches:  # much may have been deleted or moved
                found, searches = old.find(probe), searches - 1
            if found >= 0:
                break
        length = _common_length(old, found, view[at + gap :])
        delta += [new[at : at + gap], (found, found + length)]
        at, old_at, most_bytes = at + gap + length, found + length, most_bytes - gap
    return delta


def _doubling(most: int) -> Iterator[int]:
    gap = 0
    while gap < most:
        yield gap
        gap = 2 * gap or 16
    yield most


def _common_length(old: bytes, start: int, new: memoryview) -> int:
    length, step = 0, 2**16
    while step:
        if length + step <= len(new) and old.startswith(new[length : length + step], start + length):
            length += step
        else:
            step //= 2
    return length


def apply(first: bytes | memoryview, deltas: Iterable[Delta]) -> bytes:
    """Only the result is copied, so a long chain costs little more than a short one."""
    pieces = [memoryview(first)]
    for delta in deltas:
        old, ends, pieces = pieces, list(accumulate(map(len, pieces))), []
        for part in delta:
            if isinstance(part, bytes):
                pieces += [memoryview(part)] if part else []
                continue
            start, end = part
            low, high = bisect_right(ends, start), bisect_right(ends, end - 1)
            kept = old[low : high + 1]
            kept[-1] = kept[-1][: len(kept[-1]) - (ends[high] - end)]
            kept[0] = kept[0][start - (ends[low] - len(old[low])) :]
            pieces += kept
        if len(pieces) > 8 * _MOST_PARTS:
            pieces = [memoryview(b"".join(pieces))]
    return b"".join(pieces)
