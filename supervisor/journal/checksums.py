"""Each stored value begins with a mark and its CRC-32, since SQLite does not notice a changed byte."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable
from typing import Any, TypeVar
from zlib import crc32

import msgspec

T = TypeVar("T")

_MARK = b"\xc1"
"""No msgpack begins with it, and so no value of format 2 does."""
_HEAD_BYTES = 5
_encode = msgspec.msgpack.Encoder().encode


class Damage(sqlite3.DatabaseError):
    pass


def add(data: bytes) -> bytes:
    return _MARK + crc32(data).to_bytes(4) + data


def verify(stored: Any) -> memoryview:
    """The value without its checksum."""
    if isinstance(stored, bytes) and stored.startswith(_MARK):
        data = memoryview(stored)[_HEAD_BYTES:]
        if crc32(data) == int.from_bytes(stored[1:_HEAD_BYTES]):
            return data
    raise Damage("a value does not match its checksum")


def verify_any(stored: Any) -> memoryview | bytes:
    """A value that format 2 may have written, without a checksum."""
    return stored if isinstance(stored, bytes) and not stored.startswith(_MARK) else verify(stored)


def pack(value: Any) -> bytes:
    return add(_encode(value))


def reader(kind: type[T]) -> Callable[[bytes], T]:
    decode = msgspec.msgpack.Decoder(kind).decode

    def unpack(stored: bytes) -> T:
        try:
            return decode(verify_any(stored))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Damage(str(error)) from None

    return unpack
