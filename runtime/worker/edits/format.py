"""Edits as the journal stores them, and the parts of a state that they lead to."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any, Literal
from uuid import UUID

from msgspec import Struct

from ....protocols import codec
from ....protocols.errors import InvalidMessage
from ....protocols.instances import FLAT, private_of
from ....protocols.paths import fields_of, is_equal, is_model, is_record_class

ABSENT: Any = object()


class Place(Struct, array_like=True, omit_defaults=True):
    """One step of a path: a field, a key or an index."""

    key: bytes
    size: int = 0
    """Of the list or dict that it was in."""
    position: int | None = None
    """Of a key in its dict, if it was there before."""
    mark: int | None = None
    """Of the text in a list's item, by which the item is known if the list has changed."""


class Edit(Struct, array_like=True, omit_defaults=True):
    """
    | Action | `values` |
    |---|---|
    | set, delete | the new value, or none |
    | add | the number before and after, or what was added to text or a tuple |
    | ensure | the empty container to put there, unless there is one |
    | renew | none: the container is replaced by a shallow copy, which later edits change |
    | splice | the items that replace those with `marks`, from `start`, or at the end if that is None |
    | members | a list of those added to a set, and a list of those removed |
    | reorder | a list of the keys that moved to the end |
    | given | whether a model's field counts as set, where the other edits would leave that wrong |
    """

    action: Literal["set", "delete", "add", "ensure", "renew", "splice", "members", "reorder", "given"]
    path: list[Place]
    container: tuple[int, int]
    """A number for the object that was edited, and one for this place of it, since it may be held in two."""
    values: list[bytes] = []
    marks: list[int] = []
    """Of what it replaced. With none, an `ensure` or a `renew` builds on whatever is there."""
    start: int | None = None


class Origin(Struct, array_like=True):
    """Where an object that was put in the state came from. The handler may hold it, and change it later."""

    put_in: int
    """Its ordinal among those that the edits put in."""
    source: Literal["taken_out", "state", "captures"]
    keys: bytes
    """The path to it from there."""


class Edits(Struct, array_like=True):
    """What was found at one look."""

    id: bytes
    edits: list[Edit]
    origins: list[Origin]
    version: int
    """The state's schema version."""
    found: dict[bytes, tuple[int, int]]
    """Two checksums of each field that they are in, as their attempt began: as stored, and as loaded."""


def parts_of(value: Any) -> Any:
    """A shallow copy of a container, as a dict, list or set. None for what is no container."""
    if isinstance(value, dict):
        return dict(value.items())
    if isinstance(value, list | tuple | deque):
        return list(value)
    if isinstance(value, set):
        return set(value)
    if type(value) in FLAT or (fields := fields_of(value)) is None:
        return None
    return fields | private_of(value, fields)


def part_of(holder: Any, key: Any) -> Any:
    if isinstance(holder, dict):
        return holder.get(key, ABSENT)
    if isinstance(holder, list | tuple | deque):
        return holder[key] if isinstance(key, int) and key < len(holder) else ABSENT
    return parts.get(key, ABSENT) if isinstance(parts := parts_of(holder), dict) else ABSENT


def keys_by_id(parts: Any) -> dict[int, Any]:
    """The key or index of each of these parts."""
    held, keys = (parts.values(), parts) if isinstance(parts, dict) else (parts, count())
    return dict(zip(map(id, held), keys, strict=False))


def put(holder: Any, key: Any, value: Any) -> None:
    """With none of a record's own code, which ran when the change was first made."""
    if isinstance(holder, dict | list | deque):
        holder[key] = value
    elif not is_model(holder):
        object.__setattr__(holder, key, value)
    elif key in holder.__private_attributes__:
        holder.__pydantic_private__[key] = value
    elif key.startswith("_") and key not in (holder.__pydantic_extra__ or ()):
        vars(holder)[key] = value
    else:
        (vars(holder) if key in type(holder).__pydantic_fields__ else holder.__pydantic_extra__)[key] = value
        holder.__pydantic_fields_set__.add(key)


def remove(holder: Any, key: Any) -> None:
    own = (getattr(holder, name, None) for name in ("__dict__", "__pydantic_extra__", "__pydantic_private__"))
    for table in [holder] if isinstance(holder, dict) else filter(None, own):
        table.pop(key, None)


def refill(container: Any, like: Any) -> None:
    """Give it the parts of another of its class."""
    parts = parts_of(like)
    if isinstance(container, list | deque | set):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(parts)
        return
    own = parts_of(container)
    # A dict is emptied only if its keys change, since the handler may be in a loop over it.
    is_emptied = isinstance(container, dict) and not is_same(list(own), list(parts))
    for key in own if is_emptied else own.keys() - parts.keys():
        remove(container, key)
    for key, part in parts.items():
        put(container, key, part)
    if is_model(container):
        object.__setattr__(container, "__pydantic_fields_set__", set(like.__pydantic_fields_set__))


def is_same(first: Any, second: Any) -> bool:
    """Equal values can differ: 1 and True, one time in two zones, or two dicts in their order."""
    if first is second or type(first) is not type(second):
        return first is second
    if type(first) in (str, bytes, int):
        return bool(first == second)
    if is_model(first) and first.__pydantic_fields_set__ != second.__pydantic_fields_set__:
        return False
    mine, other = parts_of(first), parts_of(second)
    if isinstance(mine, dict):
        mine, other = [*mine, *mine.values()], [*other, *other.values()]
    if isinstance(mine, list):
        return len(mine) == len(other) and all(map(is_same, mine, other))
    return is_equal(first, second) and mark_of(first) == mark_of(second)


def mark_of(value: Any, parts_before: Callable[[Any], Any] = parts_of) -> int:
    """A checksum of a value and all that it holds. Sums, since a set's order differs between processes."""
    if value is ABSENT:
        return 0
    if (parts := parts_before(value)) is None:
        return _checksum([value])
    if isinstance(parts, set):
        return -_checksum(parts)
    pairs = parts.items() if isinstance(parts, dict) else enumerate(parts)
    return -_checksum([key, mark_of(part, parts_before)] for key, part in pairs)


def text_mark_of(parts: Any) -> int:
    return _checksum(part for part in _values(parts or ()) if isinstance(part, str | UUID))


def is_container(value: Any) -> bool:
    cls = type(value)
    return cls not in FLAT and (issubclass(cls, dict | list | tuple | deque | set) or is_record_class(cls))


def _values(parts: Any) -> Iterable[Any]:
    return parts.values() if isinstance(parts, dict) else parts


def _checksum(values: Iterable[Any]) -> int:
    """A sum, since a set's order differs from one process to the next."""
    total = 1
    for value in values:
        try:
            total += zlib.crc32(codec.encode(value))
        except InvalidMessage:
            total += 1
    return total
