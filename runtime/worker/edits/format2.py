"""The changes to `state` that steps hold in journals of format 2: plain fields, before and after."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ....protocols import codec
from .format import ABSENT, is_container, parts_of, put, refill, remove
from .replay import StateConflict

Changes = dict[str, tuple[bytes, bytes]]

_WHOLE = ""
"""Stands for a state that has no fields, such as a list."""


def apply(root: dict[str, Any], changes: Changes, load: Callable[[bytes], Any], made: dict[str, Any]) -> None:
    """`made` has what earlier steps of this attempt left in each field."""
    plain = codec.plain(root["state"])
    fields = {_WHOLE: plain} if _WHOLE in changes else plain
    for key, pair in changes.items():
        before, after = (codec.decode(data) if data else ABSENT for data in pair)
        now = fields.get(key, ABSENT)
        # Steps that overlapped stored the same change. An equal one from elsewhere is a second change.
        if now == before or (key in made and made[key] == after == now):
            fields[key] = after
        elif type(before) is type(after) is type(now) is list and after[: len(before)] == before:
            fields[key] = now + after[len(before) :]
        else:
            raise StateConflict(f"state.{key}".rstrip(".") + ", which has changed since")
        made[key] = fields[key]
    new = load(codec.encode(fields.get(_WHOLE, {k: v for k, v in fields.items() if v is not ABSENT})))
    state = root["state"]
    if _WHOLE in changes or getattr(state, "__pydantic_root_model__", False):
        _adopt(root, "state", new)
        return
    for key in changes:
        _adopt(state, key, parts_of(new).get(key, ABSENT))


def _adopt(holder: Any, key: str, new: Any) -> None:
    """In place if it can be, since the handler may hold the field."""
    old = parts_of(holder).get(key)
    if new is ABSENT:
        remove(holder, key)
    elif isinstance(old, list | dict | set) and is_container(new) and isinstance(old, type(new)):
        refill(old, new)
    else:
        put(holder, key, new)
