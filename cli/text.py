"""Make other people's text harmless to a terminal."""

from __future__ import annotations

import re

# C0 and C1 controls, bidi controls, Unicode's line breaks, and lone surrogates, which cannot be written.
_INVISIBLE = r"\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff"
UNSAFE_IN_LINE = re.compile(rf"[\x00-\x1f{_INVISIBLE}]")
UNSAFE_IN_BLOCK = re.compile(rf"[\x00-\x08\x0b-\x1f{_INVISIBLE}]")


def safe(text: object, *, multiline: bool = False) -> str:
    """Text with its control characters spelled out. With `multiline`, line feeds and tabs stay."""
    pattern = UNSAFE_IN_BLOCK if multiline else UNSAFE_IN_LINE
    return pattern.sub(lambda found: ascii(found[0])[1:-1], str(text))
