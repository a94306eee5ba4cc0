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


class ExtensionType(NamedTuple):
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
    ExtensionType(64, tuple, list, tuple),
    ExtensionType(65, set, list, set),
    ExtensionType(66, frozenset, list, frozenset),
    ExtensionType(67, deque, lambda v: [list(v), v.maxlen], lambda flat: deque(*flat)),
    ExtensionType(68, int, _flatten_int, lambda flat: int.from_bytes(flat, signed=True)),
    ExtensionType(69, datetime, _flatten_clock, _restore_clock(datetime)),
    ExtensionType(70, date, date.isoformat, date.fromisoformat),
    ExtensionType(71, time, _flatten_clock, _restore_clock(time)),
    ExtensionType(
        72, timedelta, lambda v: [v.days, v.seconds, v.microseconds], lambda flat: timedelta(*flat)
    ),
    ExtensionType(73, Decimal, str, Decimal),
    ExtensionType(74, Fraction, lambda v: [v.numerator, v.denominator], lambda flat: Fraction(*flat)),
    ExtensionType(75, complex, lambda v: [v.real, v.imag], lambda flat: complex(*flat)),
    ExtensionType(76, UUID, lambda v: v.bytes, lambda flat: UUID(bytes=flat)),
    ExtensionType(77, type(Path()), str, Path),
    ExtensionType(78, PurePosixPath, str, PurePosixPath),
    ExtensionType(82, Counter, dict, Counter),
    ExtensionType(83, OrderedDict, dict, OrderedDict),
    ExtensionType(84, MappingProxyType, dict, MappingProxyType),
    ExtensionType(85, PureWindowsPath, str, PureWindowsPath),
    ExtensionType(86, re.Pattern, lambda v: [v.pattern, v.flags], lambda flat: re.compile(*flat)),
)
ZONE = ExtensionType(87, tzinfo, zones.flatten, zones.restore)
ARRAY = ExtensionType(88, object, arrays.flatten, arrays.restore)
BY_CODE = {extension.code: extension for extension in (*EXTENSIONS, ZONE, ARRAY)}
BY_TYPE = {extension.type: extension for extension in EXTENSIONS}

INSTANCE_CODE = 80
"""A value with the name of its class: a `Header`, a zero byte, and its packed parts."""
EMBEDDED_CODE = 81
"""A value that was encoded earlier."""
FORMAT_2_INSTANCE_CODE = 79
"""What journals of format 2 hold in steps and arguments: the path of a class, and plain data."""
