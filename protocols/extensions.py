"""The well-known values that msgpack lacks, each as an extension type. Every receiver gets them as they were.

The journal stores these codes, so they never change meaning.
"""

from __future__ import annotations

import re
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import MappingProxyType
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

from . import arrays, zones


class Extension(NamedTuple):
    code: int
    type: type
    flatten: Callable[[Any], Any]
    restore: Callable[[Any], Any]


def _flatten_clock(value: datetime | time) -> list[Any]:
    """The two usual kinds of zone have a short form: the key of a `ZoneInfo`, or a nameless offset."""
    zone: Any = value.tzinfo
    if type(zone) is ZoneInfo and zone.key:
        zone = zone.key
    elif type(zone) is timezone and len(zones.flatten(zone)) == 2:
        zone = value.utcoffset()
    text = (datetime if isinstance(value, datetime) else time).isoformat(value.replace(tzinfo=None))  # type: ignore[arg-type]
    # A zone's rules may differ where it arrives, as the local zone's do. The offset keeps the instant.
    return [text, zone, value.fold, *([value.utcoffset()] if isinstance(zone, tzinfo) else [])]


def _restore_clock(cls: type[datetime] | type[time]) -> Callable[[Any], Any]:
    def restore(flat: list[Any]) -> Any:
        text, zone, fold, *offset = flat
        if isinstance(zone, str | timedelta):
            zone = ZoneInfo(zone) if isinstance(zone, str) else timezone(zone)
        value = cls.fromisoformat(text).replace(tzinfo=zone, fold=fold)
        return value.replace(tzinfo=timezone(*offset)) if offset and [value.utcoffset()] != offset else value

    return restore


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
    Extension(77, type(Path()), str, Path),
    Extension(78, PurePosixPath, str, PurePosixPath),
    Extension(82, Counter, dict, Counter),
    Extension(83, OrderedDict, dict, OrderedDict),
    Extension(84, MappingProxyType, dict, MappingProxyType),
    Extension(85, PureWindowsPath, str, PureWindowsPath),
    Extension(86, re.Pattern, lambda v: [v.pattern, v.flags], lambda flat: re.compile(*flat)),
)
ZONE = Extension(87, tzinfo, zones.flatten, zones.restore)
ARRAY = Extension(88, object, arrays.flatten, arrays.restore)
BY_CODE = {extension.code: extension for extension in (*EXTENSIONS, ZONE, ARRAY)}
BY_TYPE = {extension.type: extension for extension in EXTENSIONS}

INSTANCE_CODE = 80
"""A value with the name of its class: a `Header`, a zero byte, and its packed parts."""
EMBEDDED_CODE = 81
"""A value that was encoded earlier."""
FORMAT_2_INSTANCE_CODE = 79
"""What journals of format 2 hold in steps and arguments: the path of a class, and plain data."""
