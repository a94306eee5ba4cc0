"""Finding a word in values, and showing a line of them. No I/O."""

import contextlib
import re
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any
from uuid import UUID

import msgspec

LINE_CHARS = 160
_BEFORE_CHARS = 40
_NUMBER = re.compile(r"-?[0-9]{1,20}(\.[0-9]{1,20})?")


class Word:
    """It is found inside any text, in any case. A number must be equal."""

    def __init__(self, text: str) -> None:
        self._pattern = re.compile(re.escape(text), re.IGNORECASE)
        self._number = (float if "." in text else int)(text) if _NUMBER.fullmatch(text) else None
        # Each character's cases as UTF-8, of which `bytes.lower` folds only ASCII's.
        forms = [
            {form.encode(errors="surrogatepass").lower() for form in (c, c.lower(), c.upper())} for c in text
        ]
        self._bytes = re.compile(b"".join(_any_of(each) for each in forms))
        self._needle = text.lower().encode() if text.isascii() else None
        self._encoded: list[bytes] = []
        with contextlib.suppress(ValueError):
            self._encoded.append(UUID(text).bytes)
        if self._number is not None:
            for number in (float(self._number), int(self._number)):
                with contextlib.suppress(OverflowError):
                    self._encoded.append(msgspec.msgpack.encode(number))

    def may_be_in(self, encoded: bytes) -> bool:
        """Without decoding, and so at the speed of memory."""
        lowered = encoded.lower()
        is_text = self._bytes.search(lowered) if self._needle is None else self._needle in lowered
        return bool(is_text) or any(form in encoded for form in self._encoded)

    def line_in(self, value: Any) -> str | None:
        """The text around the first place where a value has it."""
        for label, part in _parts(value):
            if isinstance(part, int | float):
                if part == self._number and not isinstance(part, bool):
                    return one_line(f"{label}{part}")
            elif found := self._pattern.search(text := _text_of(part)):
                start = max(0, found.start() - _BEFORE_CHARS)
                return one_line(f"{label}{'…' * bool(start)}{text[start : start + 4 * LINE_CHARS]}")
        return None


def _any_of(forms: set[bytes]) -> bytes:
    return re.escape(forms.pop()) if len(forms) == 1 else b"(?:%s)" % b"|".join(map(re.escape, forms))


def _parts(value: Any, *, keys: bool = True) -> Iterator[tuple[str, Any]]:
    """Each value that has no parts, in order, with the key that it is under."""
    stack = [iter([("", value)])]
    while stack:
        label, part = next(stack[-1], ("", stack))
        if part is stack:
            stack.pop()
        elif isinstance(part, Mapping):
            items = ((f"{_text_of(key):.40}: ", inner) for key, inner in part.items())
            stack += [(("", key) for key in part)] * keys + [items]
        elif isinstance(part, list | tuple | set | frozenset | deque):
            stack.append(zip(_first_only(label), part, strict=False))
        elif part is not None:
            yield label, part


def _first_only(label: str) -> Iterator[str]:
    yield label
    yield from iter(str, None)


def _text_of(part: Any) -> str:
    if isinstance(part, int) and part.bit_length() > 1000:
        return f"[{part.bit_length():,} bits]"
    return part.decode(errors="replace") if isinstance(part, bytes) else str(part)


def one_line(text: str) -> str:
    start = " ".join(text[: 4 * LINE_CHARS].split())
    return start if len(start) <= LINE_CHARS else f"{start[:LINE_CHARS]}…"


def preview(value: Any) -> str:
    """The first line's worth of what a value holds."""
    shown, size = [], 0
    for label, part in _parts(value, keys=False):
        text = f"[{len(part):,} bytes]" if isinstance(part, bytes) else _text_of(part)[: 4 * LINE_CHARS]
        shown.append(label + text)
        if (size := size + len(shown[-1]) + 2) > LINE_CHARS:
            break
    return one_line(", ".join(shown))
