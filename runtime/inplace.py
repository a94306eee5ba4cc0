"""Make a stored change of `state` in place where the step made it so, since a handler may hold its parts.

A place is the keys, indexes and field names that lead to a container from the top of the state.
"""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Iterable
from typing import Any

from ..protocols.models import is_model

Place = tuple[str | int, ...]
Moves = list[tuple[Place, Place | None]]
"""Each container that is not the one that was in its place, and where it was before, if anywhere."""

_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})
_BESIDE_FIELDS = ("__pydantic_extra__", "__pydantic_fields_set__")


def containers(state: Any) -> dict[Place, Any]:
    """Each comes before those that it holds."""
    found, waiting = {}, list[tuple[Place, Any]]([((), state)])
    while waiting:
        place, value = waiting.pop()
        if (parts := _parts(value)) is not None:
            found[place] = value
            waiting += [((*place, key), part) for key, part in parts if type(part) not in _SCALARS]
    return found


def moves(before: dict[Place, Any], state: Any) -> Moves:
    places = {id(value): place for place, value in before.items()}
    after = containers(state).items()
    return [(place, places.get(id(value))) for place, value in after if before.get(place) is not value]


def rebuild(old: Any, new: Any, moved: Moves) -> Any:
    """What `new` holds, in the containers of `old`. It equals `new` even if `moved` no longer fits."""
    olds, news, sources, used = containers(old), containers(new), dict(moved), set()
    for place, value in reversed(news.items()):
        source = sources.get(place, place)
        kept = None if source is None else olds.get(source)
        if type(kept) is not type(value) or id(kept) in used or _is_frozen(kept):
            continue
        used.add(id(kept))
        _refill(kept, value)
        if not place:
            return kept
        holder = news[place[:-1]]
        (holder if isinstance(holder, dict | list | deque) else vars(holder))[place[-1]] = kept  # type: ignore[index]
    return new


def _parts(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """None for what cannot be refilled. They are copied first, since a thread may be changing them."""
    if isinstance(value, dict):
        return [(key, part) for key, part in list(value.items()) if _is_storable(key)]
    if isinstance(value, list | deque):
        return enumerate(list(value))
    if isinstance(value, set):
        return ()
    is_record = is_model(value) or (dataclasses.is_dataclass(value) and hasattr(value, "__dict__"))
    return list(vars(value).items()) if is_record else None


def _is_frozen(value: Any) -> bool:
    """Such a one may be a class's default, which all its instances share."""
    if is_model(value):
        return bool(value.model_config.get("frozen"))
    return dataclasses.is_dataclass(value) and bool(value.__dataclass_params__.frozen)  # type: ignore[union-attr]


def _is_storable(key: Any) -> bool:
    return type(key) is str or (type(key) is int and abs(key) < 2**63)


def _refill(kept: Any, value: Any) -> None:
    if not isinstance(kept, dict | set | list | deque):
        for name in _BESIDE_FIELDS if is_model(kept) else ():
            object.__setattr__(kept, name, getattr(value, name))
        kept, value = vars(kept), vars(value)
    kept.clear()
    (kept.extend if isinstance(kept, list | deque) else kept.update)(value)
