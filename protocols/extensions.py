"""The standard-library values that msgpack lacks, each as an extension type.

The journal stores these codes, so they never change meaning.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo


class Extension(NamedTuple):
    code: int
    type: type
    flatten: Callable[[Any], Any]
    restore: Callable[[Any], Any]


def _flatten_clock(value: datetime | time) -> list[Any]:
    zone: str | timedelta | None = value.utcoffset()
    if isinstance(value.tzinfo, ZoneInfo) and value.tzinfo.key:
        zone = value.tzinfo.key
    return [value.replace(tzinfo=None).isoformat(), zone, value.fold]


def _zone(zone: str | timedelta | None) -> tzinfo | None:
    if zone is None:
        return None
    return ZoneInfo(zone) if isinstance(zone, str) else timezone(zone)


def _restore_clock(cls: type[datetime] | type[time]) -> Callable[[Any], Any]:
    return lambda flat: cls.fromisoformat(flat[0]).replace(tzinfo=_zone(flat[1]), fold=flat[2])


def _flatten_int(value: int) -> bytes:
    return value.to_bytes(value.bit_length() // 8 + 1, signed=True)


# A subclass comes before its base: datetime before date, Path before PurePosixPath.
EXTENSIONS = (
    Extension(64, tuple, list, tuple),
    Extension(65, set, list, set),
    Extension(66, frozenset, list, frozenset),
    Extension(67, deque, lambda v: [list(v), v.maxlen], lambda flat: deque(*flat)),
    Extension(68, int, _flatten_int, lambda flat: int.from_bytes(flat, signed=True)),
    Extension(69, datetime, _flatten_clock, _restore_clock(datetime)),
    Extension(70, date, date.isoformat, date.fromisoformat),
    Extension(71, time, _flatten_clock, _restore_clock(time)),
    Extension(72, timedelta, lambda v: [v.days, v.seconds, v.microseconds], lambda flat: timedelta(*flat)),
    Extension(73, Decimal, str, Decimal),
    Extension(74, Fraction, lambda v: [v.numerator, v.denominator], lambda flat: Fraction(*flat)),
    Extension(75, complex, lambda v: [v.real, v.imag], lambda flat: complex(*flat)),
    Extension(76, UUID, lambda v: v.bytes, lambda flat: UUID(bytes=flat)),
    Extension(77, Path, str, Path),
    Extension(78, PurePosixPath, str, PurePosixPath),
)
BY_CODE = {extension.code: extension for extension in EXTENSIONS}
BY_TYPE = {extension.type: extension for extension in EXTENSIONS}

INSTANCE_CODE = 79
"""A model, dataclass or enum with the name of its class, for values that have no annotation to follow."""
