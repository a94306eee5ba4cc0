"""Read the text of a `bulkheads.toml` into specs."""

from __future__ import annotations

import codecs
import dataclasses
import re
import tomllib
from typing import Any

from .errors import InvalidSpec, suggest
from .specs import Child, Settings, Spec, Supervisor


def _keys(cls: type) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


def decode_text(data: bytes) -> str:
    """Text as editors save it: UTF-8 with or without a byte-order mark, or UTF-16 with one."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    return data.decode("utf-8-sig")


def parse_config(data: bytes) -> tuple[Supervisor, Settings]:
    try:
        table = tomllib.loads(decode_text(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidSpec(f"line {line} is not UTF-8. Save the file as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        if b"\0" in data[:2]:
            raise InvalidSpec("this may be UTF-16 with no byte-order mark. Save the file as UTF-8.") from None
        raise InvalidSpec(f"this is not valid TOML: {error}{_line_of(error, data)}") from None
    _refuse_unknown_keys(table, "the top level", _keys(Supervisor) + _keys(Settings))
    settings = Settings(**{key: table.pop(key) for key in _keys(Settings) if key in table})
    return _supervisor(table, "the top level"), settings


def _line_of(error: Exception, data: bytes) -> str:
    """The line at fault, escaped, since the cause may be a character that cannot be seen."""
    found, lines = re.search(r"at line (\d+)", str(error)), decode_text(data).split("\n")
    return f": {lines[int(found[1]) - 1]!a:.120}" if found and int(found[1]) <= len(lines) else ""


def _supervisor(table: dict[str, Any], place: str) -> Supervisor:
    _require(table, place, "name", '"app"')
    entries = table.pop("children", [])
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise InvalidSpec(f"{place}: children must be a list of tables. Begin each with [[children]].")
    children = [_entry(entry, number, table["name"]) for number, entry in enumerate(entries, 1)]
    return Supervisor(**table, children=children)


def _entry(table: dict[str, Any], number: int, parent: object) -> Spec:
    place = f"child {table['name']!r}" if "name" in table else f"child {number} of {parent!r}"
    if "children" in table:
        if "actor" in table:
            raise InvalidSpec(f"{place} has both actor and children. Only a supervisor has children.")
        _refuse_unknown_keys(table, place, _keys(Supervisor))
        return _supervisor(table, place)
    _refuse_unknown_keys(table, place, _keys(Child))
    _require(table, place, "name", '"counter"')
    _require(table, place, "actor", '"module:Class"')
    return Child(**table)


def _refuse_unknown_keys(table: dict[str, Any], place: str, valid: list[str]) -> None:
    """A misspelt key comes before a misplaced one, which it may explain. Its value may be a secret."""
    known = {*_keys(Settings), *_keys(Supervisor), *_keys(Child)}
    for key in sorted((key for key in table if key not in valid), key=known.__contains__):
        if key == "cluster":
            raise InvalidSpec(
                f"{place}: cluster is not a setting here. Give it a table of its own, [cluster]."
            )
        if key in _keys(Settings):
            mend = "It belongs at the top of the file, above the first [[children]]."
        elif key in _keys(Supervisor):
            mend = "It belongs to a supervisor: the top of the file, or an entry with children."
        elif key in _keys(Child):
            mend = "It belongs to a child, under its [[children]]."
        else:
            mend = suggest(key, [*valid, "children"] if "children" not in valid else valid)
        raise InvalidSpec(f"{place}: {key!r} is not a setting here. {mend}")


def _require(table: dict[str, Any], place: str, key: str, example: str) -> None:
    if key not in table:
        raise InvalidSpec(f"{place} has no {key}. Add a line such as {key} = {example}.")
