"""What a tool changes in the data of its framework's run, such as `deps`. A replay must change it too."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

from bulkheads import InvalidMessage

from ...protocols import codec
from ...runtime.usercode import loading
from .run import FrameworkRun

_WHOLE = ""


@dataclass
class StoredResult:
    """Steps store it, so it stays here, and new fields have defaults."""

    value: Any
    changes: dict[str, bytes]
    order: int
    """Among the calls of its message. Those that ran side by side may be replayed in any order."""


class RunData:
    """Make it before the call. `context` is the framework's object, or None."""

    def __init__(self, run: FrameworkRun, context: Any) -> None:
        self._run = run
        self._data: Any = getattr(context, "deps" if hasattr(context, "deps") else "context", None)
        self._before = self._encoded()

    def with_changes(self, value: Any) -> StoredResult:
        changes = {name: data for name, data in self._encoded().items() if self._before.get(name) != data}
        return StoredResult(value, changes, self._run.next_order())

    def replay(self, stored: StoredResult) -> Any:
        applied = self._run.applied
        for name, data in stored.changes.items() if self._data is not None else ():
            if applied.get((id(self._data), name), -1) < stored.order:
                applied[id(self._data), name] = stored.order
                self._put(name, codec.decode_classes(data, loading.resolve))
        return stored.value

    def _fields(self) -> dict[str, Any]:
        if isinstance(self._data, dict):
            return {key: value for key, value in self._data.items() if isinstance(key, str) and key}
        return (
            {_WHOLE: self._data}
            if isinstance(self._data, list | set)
            else getattr(self._data, "__dict__", {})
        )

    def _encoded(self) -> dict[str, bytes]:
        encoded = {}
        for name, value in list(self._fields().items()):
            with contextlib.suppress(InvalidMessage):  # a client or a connection
                encoded[name] = codec.encode(value, name)
        return encoded

    def _put(self, name: str, value: Any) -> None:
        """In place, since others may hold the same list."""
        old = self._fields().get(name)
        if isinstance(old, list) and isinstance(value, list):
            old[:] = value
        elif isinstance(old, dict | set) and type(old) is type(value):
            old.clear()
            old.update(value)
        else:
            (self._data if isinstance(self._data, dict) else vars(self._data))[name] = value
