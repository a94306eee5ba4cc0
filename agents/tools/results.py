"""A tool's result or a task as a model reads it: its data, whole, and never a `repr`."""

from __future__ import annotations

import itertools
import json
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from typing import Any

import pydantic_core

from ...protocols import instances
from ..text import render, sendable

MAX_ITEMS = 1_000_000
_TOO_MANY = f"it gives over {MAX_ITEMS:,} items. Return fewer"


class Unreadable(TypeError):
    """A value has no form that a model could read."""


def as_text(value: Any) -> str:
    if isinstance(value, str | bytes):
        return render(value)
    return sendable(json.dumps(as_data(value), ensure_ascii=False, separators=(",", ":")))


def as_data(value: Any) -> Any:
    """As JSON would hold it."""
    try:
        return pydantic_core.to_jsonable_python(value, fallback=_plain)
    except (ValueError, pydantic_core.PydanticSerializationError) as error:
        raise Unreadable(f"it cannot be written as JSON ({error})") from None


def drain(value: Any, labelled: Callable[[Any], Any]) -> Any:
    """What a generator gives, or any other value as it is. A tool's work may be in its generator."""
    if isinstance(value, AsyncIterable) and not isinstance(value, Iterable):
        return _drain_async(value, labelled)
    # Each as it comes, since making the next may change it.
    return _items(map(as_data, map(labelled, value))) if isinstance(value, Iterator) else value


async def _drain_async(source: AsyncIterable[Any], labelled: Callable[[Any], Any]) -> list[Any]:
    items: list[Any] = []
    async for item in source:
        if len(items) == MAX_ITEMS:
            raise Unreadable(_TOO_MANY)
        items.append(as_data(labelled(item)))
    return items


def _items(source: Iterable[Any]) -> list[Any]:
    if len(items := list(itertools.islice(source, MAX_ITEMS + 1))) > MAX_ITEMS:
        raise Unreadable(_TOO_MANY)
    return items


def _plain(value: Any) -> Any:
    """For what pydantic does not know."""
    cls = type(value)
    if cls in instances.codecs:
        return instances.codecs[cls].encode(value)
    libraries = {base.__module__.partition(".")[0] for base in cls.__mro__}
    if "pandas" in libraries and (hasattr(value, "to_frame") or hasattr(value, "columns")):
        return _pandas_table(value if hasattr(value, "columns") else value.to_frame())
    if "polars" in libraries and hasattr(value, "to_dicts"):
        return value.to_dicts()
    if "pyarrow" in libraries and hasattr(value, "to_pylist"):
        return value.to_pylist()
    if "numpy" in libraries and hasattr(value, "dtype"):
        return value.astype(str).tolist() if value.dtype.kind in "mM" else value.tolist()
    if isinstance(value, Sequence) and (hasattr(cls, "_fields") or hasattr(cls, "keys")):
        return _row(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence | Set | ValuesView):
        return _items(value)
    raise Unreadable(f"the type {cls.__name__} is not data. Give text, plain data, a dataclass or a model")


def _row(row: Any) -> Any:
    """A database's. After a join, two columns may have one name."""
    pairs = list(zip(row._fields if hasattr(type(row), "_fields") else row.keys(), row, strict=True))
    return named if len(named := dict(pairs)) == len(pairs) else pairs


def _pandas_table(frame: Any) -> Any:
    """As columns and rows, since two columns may have one name."""
    is_numbered = frame.index.name is None and type(frame.index).__name__ == "RangeIndex"
    return frame.astype(object).where(frame.notna(), None).to_dict("split", index=not is_numbered)
