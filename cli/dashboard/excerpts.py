"""Other people's values as text of a bounded size. The page never parses it, so no number is rounded."""

from __future__ import annotations

import contextlib
from typing import Any

from bulkheads import InvalidMessage, MessageInfo

from ...protocols.arrays import as_lists, format_of
from ..display import headline
from ..jsonio import parse_json, to_json
from ..text import safe

MAX_CHARS = 32_000
_MAX_DEPTH = 40
_CONTAINERS: tuple[Any, ...] = (dict, list, tuple, set, frozenset)


def line(text: str | None, limit: int = 300) -> str:
    """The start of a report, on one line."""
    start = " ".join(headline((text or "")[: limit * 4]).split())
    return safe(start if len(start) <= limit else start[:limit] + "…")


def report(text: str | None, limit: int = MAX_CHARS) -> str:
    """A long report loses its middle, since a traceback's cause is at its end."""
    text, half = text or "", limit // 2
    if len(text) > limit:
        text = f"{text[:half]}\n[{len(text) - 2 * half:,} characters are left out]\n{text[-half:]}"
    return safe(text, multiline=True)


def excerpt(value: Any, limit: int = MAX_CHARS, indent: int | None = 2) -> dict[str, Any]:
    """A value as `--json` prints it. It is `exact` if reading the text gives the value back."""
    trimmer = _Trimmer(limit)
    text = to_json(trimmer.trim(value, 0), indent)
    is_cut, is_exact = trimmer.has_cut or len(text) > limit, False
    with contextlib.suppress(InvalidMessage):
        is_exact = not is_cut and not trimmer.has_array and parse_json(text) == value
    return {"text": text[:limit], "cut": is_cut, "exact": is_exact}


class _Trimmer:
    """Copies no more of a value than could be shown, so that a huge one costs no more than a long one."""

    def __init__(self, room: int) -> None:
        self._room = room
        self.has_cut = self.has_array = False

    def trim(self, value: Any, depth: int) -> Any:
        self._room -= 1
        if format_of(value.__class__):
            value, self.has_array = as_lists(value, max(self._room, 0) + 1), True
        if isinstance(value, str | bytes):
            kept = value[: max(self._room, 0)]
            self._room -= len(kept)
            self.has_cut |= len(kept) < len(value)
            return kept
        if isinstance(value, int) and value.bit_length() > 4 * MAX_CHARS:
            self.has_cut = True
            return f"[an integer of {value.bit_length():,} bits]"
        if not isinstance(value, _CONTAINERS):
            return value
        items = []
        for item in value.items() if isinstance(value, dict) else value:
            if self._room <= 0 or depth > _MAX_DEPTH:
                self.has_cut = True
                break
            if isinstance(value, dict):
                items.append((self.trim(item[0], depth + 1), self.trim(item[1], depth + 1)))
            else:
                items.append(self.trim(item, depth + 1))
        return next(base for base in _CONTAINERS if isinstance(value, base))(items)


def progress_of(info: MessageInfo) -> dict[str, Any] | None:
    return vars(info.progress) | {"note": line(info.progress.note)} if info.progress else None
