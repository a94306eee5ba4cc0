"""Make a stored change of `state` in place where the step made it so, since a handler may hold its parts.

A place is the keys, indexes and field names that lead to a container from the top of the state.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Iterable
from typing import Any

from ..protocols.models import is_model

Place = tuple[str, ...]
Moves = list[tuple[Place, Place | None]]
"""Each container that is not the one that was in its place, and where it was before, if anywhere."""

WHOLE = ""
"""Stands for a state that has no fields, such as a list."""

_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_BESIDE_FIELDS = ("__pydantic_extra__", "__pydantic_fields_set__")


def view(state: Any, keys: Iterable[str]) -> dict[str, Any]:
    """Those of its fields that it has."""
    holder, keys = _holder(state), list(keys)
    if keys == [WHOLE]:
        return {WHOLE: state}
    if isinstance(holder, dict):
        return {key: holder[key] for key in keys if key in holder}
    return {key: getattr(holder, key) for key in keys if hasattr(holder, key)}


def adopt(state: Any, made: dict[str, Any], keys: Iterable[str]) -> bool:
    """Give it those fields. False if it cannot take them, as when it is frozen."""
    holder, now = _holder(state), view(state, keys)
    try:
        for key in keys:
            if key in made and key in now and now[key] is made[key]:
                continue
            if key == WHOLE or not (key in made or isinstance(holder, dict)):
                return False
            if not isinstance(holder, dict):
                setattr(holder, key, made[key])
            elif key in made:
                holder[key] = made[key]
            else:
                holder.pop(key, None)
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def containers(top: Any) -> dict[Place, Any]:
    """Each comes before those that it holds."""
    found, waiting = {}, list[tuple[Place, Any]]([((), top)])
    while waiting:
        place, value = waiting.pop()
        if (parts := _parts(value)) is not None:
            found[place] = value
            waiting += [((*place, repr(key)), part) for key, part in parts if type(part) not in _SCALARS]
    return found


def moves(before: dict[Place, Any], top: Any) -> Moves:
    places = {id(value): place for place, value in before.items()}
    after = containers(top).items()
    return [
        (place, places.get(id(value))) for place, value in after if place and before.get(place) is not value
    ]


def rebuild(old: Any, new: Any, moved: Moves) -> Any:
    """What `new` holds, in the containers of `old`. It equals `new` even if `moved` no longer fits."""
    olds, sources, used = containers(old), dict(moved), set()
    stand_ins: dict[int, Any] = {}
    for place, value in reversed(containers(new).items()):
        for key, part in _parts(value) or ():
            if id(part) in stand_ins:
                _put(value, key, stand_ins[id(part)][0])
        source = sources.get(place, place)
        kept = None if source is None else olds.get(source)
        if id(kept) not in used and _can_hold(kept, value):
            used.add(id(kept))
            _refill(kept, value)
            stand_ins[id(value)] = kept, value  # held, so that its id is not reused
    return stand_ins.get(id(new), [new])[0]


def _holder(state: Any) -> Any:
    return state.root if getattr(state, "__pydantic_root_model__", False) else state


def _parts(value: Any) -> list[tuple[Any, Any]] | None:
    """None for what cannot be refilled. They are copied at once, since a thread may be changing them."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | deque):
        return list(enumerate(list(value)))
    if isinstance(value, set):
        return []
    if is_model(value):
        return list(vars(value).items())
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None


def _put(holder: Any, key: Any, part: Any) -> None:
    if isinstance(holder, dict | list | deque):
        holder[key] = part
    else:
        object.__setattr__(holder, key, part)


def _can_hold(kept: Any, value: Any) -> bool:
    """A frozen record may be a class's default, which all its instances share."""
    if type(kept) is not type(value):
        return type(value) is dict and isinstance(kept, dict)
    if is_model(kept):
        return not kept.model_config.get("frozen")
    return not getattr(getattr(kept, "__dataclass_params__", None), "frozen", False)


def _refill(kept: Any, value: Any) -> None:
    """It is emptied only if its keys change, since the handler may be in a loop over it."""
    if isinstance(kept, list):
        kept[:] = value
    elif isinstance(kept, set):
        if kept != value:
            kept.clear()
            kept |= value
    elif isinstance(kept, deque) and len(kept) != len(value):
        kept.clear()
        kept.extend(value)
    else:
        if isinstance(kept, dict) and list(kept) != list(value):
            kept.clear()
        for key, part in _parts(value) or ():
            _put(kept, key, part)
        for name in _BESIDE_FIELDS if is_model(kept) else ():
            _put(kept, name, getattr(value, name))
