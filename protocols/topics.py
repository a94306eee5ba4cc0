"""Topic names and patterns: words joined by dots, where `*` is one word and a last `**` is the rest."""

from __future__ import annotations

import re
from collections.abc import Iterable

SYSTEM_PREFIX = "system."

_WORD = r"[^.*\s]+"
_TOPIC = re.compile(rf"{_WORD}(\.{_WORD})*")
_PATTERN = re.compile(rf"(({_WORD}|\*)\.)*({_WORD}|\*\*?)")


def is_topic(text: str) -> bool:
    return len(text) <= 255 and text.isprintable() and _TOPIC.fullmatch(text) is not None


def is_pattern(text: str) -> bool:
    return len(text) <= 255 and text.isprintable() and _PATTERN.fullmatch(text) is not None


def matches(pattern: str, topic: str) -> bool:
    """The node's own topics match only patterns that begin with `system.`, so `**` is safe to use."""
    if topic.startswith(SYSTEM_PREFIX) and not pattern.startswith(SYSTEM_PREFIX):
        return False
    wanted, words = pattern.split("."), topic.split(".")
    if wanted[-1] == "**" and len(words) >= len(wanted):
        wanted[-1:] = ["*"] * (len(words) - len(wanted) + 1)
    return len(wanted) == len(words) and all(w in ("*", word) for w, word in zip(wanted, words, strict=True))


def matches_any(patterns: Iterable[str], topic: str) -> bool:
    return any(matches(pattern, topic) for pattern in patterns)
