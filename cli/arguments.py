"""An approval's details, laid out so that no argument can hide behind another."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .jsonio import to_json

_LINE_CHARS = 100
_MAX_DEPTH = 8


class Argument(NamedTuple):
    name: str
    text: str
    is_block: bool


def arguments_of(details: Any) -> list[Argument]:
    """Those that fit on a line come first, as JSON. A longer text is itself, without JSON's escapes."""
    is_table = isinstance(details, dict) and details
    given = details.items() if is_table else [] if details is None else [("", details)]
    found = [argument for name, value in given for argument in _parts(str(name), value, 0)]
    return sorted(found, key=lambda argument: argument.is_block)


def _parts(name: str, value: Any, depth: int) -> Iterator[Argument]:
    line = to_json(value)
    if isinstance(value, str) and ("\n" in value or len(line) > _LINE_CHARS):
        yield Argument(name, value, True)
    elif len(line) <= _LINE_CHARS and "\\n" not in line:
        yield Argument(name, line, False)
    elif isinstance(value, dict) and depth < _MAX_DEPTH:
        for key, part in value.items():
            yield from _parts(f"{name}.{key}", part, depth + 1)
    elif isinstance(value, list | tuple) and "\\n" in line and depth < _MAX_DEPTH:
        for place, part in enumerate(value):
            yield from _parts(f"{name}[{place}]", part, depth + 1)
    else:
        yield Argument(name, to_json(value, 2), True)
