"""The rules that a setting can be held to. Each returns the value to use, or says what is wrong."""

from __future__ import annotations

import math
import os
import re
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

from . import topics
from .errors import InvalidSpec, suggest

Check = Callable[[Any], Any]

_NAME = re.compile(r"[^\W][\w.:-]{0,127}")
_NODE = re.compile("[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_MAY_BE_SECRET = re.compile("^(env|sandbox|cluster|schedules)$|server|url|password|token")


class InvalidValue(Exception):
    """What is wrong with a value, as the end of a sentence that begins with its key."""


class Checked:
    """Holds each field to its rule in `_RULES`, and names the nearest key for an unknown one."""

    _RULES: ClassVar[dict[str, Check]]

    def __new__(cls, /, *args: Any, **settings: Any) -> Self:
        for key in settings:
            if key not in cls._RULES:
                owner = _label(cls, args[0] if args else settings.get("name"))
                # Without its value, since this may be a misspelling of a key that holds a secret.
                raise InvalidSpec(f"{owner}: {key!r} is not a setting. {suggest(key, cls._RULES)}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for key, rule in self._RULES.items():
            value = getattr(self, key)
            try:
                object.__setattr__(self, key, rule(value))
            except InvalidValue as wrong:
                shown = key if _MAY_BE_SECRET.search(key) else f"{key} = {value!r:.80}"
                raise self._refusal(f"{shown} {wrong}") from None
        if getattr(self, "significant", False) and getattr(self, "restart", None) == "permanent":
            raise self._refusal("significant = True needs restart = 'transient' or 'temporary'.")

    def _refusal(self, text: str) -> InvalidSpec:
        return InvalidSpec(f"{_label(type(self), getattr(self, 'name', None))}: {text}")


def _label(cls: type, name: object) -> str:
    return cls.__name__.lower() + (f" {name!r:.130}" if name not in (None, "") else "")


def nested(cls: type[Checked], example: str) -> Check:
    """A group of settings, as its class or as a table."""

    def check(value: Any) -> Checked:
        if not isinstance(value, cls | Mapping):
            raise InvalidValue(f"must be {cls.__name__}(...), or in TOML a table such as {{ {example} }}.")
        try:
            return cls(**{str(key): value[key] for key in value}) if isinstance(value, Mapping) else value
        except InvalidSpec as error:
            raise InvalidValue(f"is not valid: {str(error).partition(': ')[2]}") from None

    return check


def tables(cls: type[Checked], example: str) -> Check:
    def check(value: Any) -> tuple[Any, ...]:
        if not isinstance(value, list | tuple):
            raise InvalidValue(f"must be a list, such as [{{ {example} }}].")
        return tuple(map(nested(cls, example), value))

    return check


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise InvalidValue("must be text, in quotes.")
    return str.__str__(value)


def fraction(value: Any) -> float:
    if isinstance(value, bool) or not (isinstance(value, int | float) and 0 <= value <= 1):
        raise InvalidValue("must be a number from 0 to 1, such as 0.5.")
    return float(value)


def name(value: Any) -> str:
    if isinstance(value, str) and _NAME.fullmatch(value):
        return value
    # Many scripts write vowels as marks. Where a letter has one character for both, a name must use it.
    if isinstance(value, str) and _NAME.fullmatch(value[:1] + "".join(map(_unmarked, value[1:129]))):
        if not unicodedata.is_normalized("NFC", value):
            raise InvalidValue(
                "has an accent stored apart from its letter. Type it again, or save the file as NFC."
            )
        return value
    raise InvalidValue("must be 1 to 128 letters, digits or _ . : - and begin with a letter, a digit or _.")


def _unmarked(character: str) -> str:
    return "_" if unicodedata.category(character) in ("Mn", "Mc") else character


def node(value: Any) -> str:
    if not (isinstance(value, str) and _NODE.fullmatch(value)):
        raise InvalidValue(
            "must be 1 to 64 ASCII letters, digits, _ or -, and begin with a letter or a digit."
        )
    return value


def address(value: Any) -> str:
    """A child's name, here or on another node."""
    child, at, where = value.partition("@") if isinstance(value, str) else (value, "", "")
    return name(child) + at + (node(where) if at else "")


def flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise InvalidValue(f"must be true or false{_unquoted(value)}.")
    return value


def whole(low: int, high: int = 2**40) -> Check:
    def check(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, int):
            raise InvalidValue(f"must be a whole number, {low} or more{_unquoted(value)}.")
        if not low <= value <= high:
            raise InvalidValue(f"is out of range. The nearest valid value is {min(max(value, low), high)}.")
        return int(value)

    return check


def amount(*, zero: bool = False) -> Check:
    def check(value: Any) -> float:
        is_number = isinstance(value, int | float) and not isinstance(value, bool) and value < 1e12
        if not is_number or math.isnan(value) or value < 0 or (value == 0 and not zero):
            raise InvalidValue(
                f"must be a number, {'0 or more' if zero else 'above 0'} and under 1e12{_unquoted(value)}."
            )
        return int(value) if isinstance(value, int) else float(value)  # not a subclass, which no frame takes

    return check


def optional(check: Check) -> Check:
    return lambda value: None if value is None else check(value)


def one_of(*choices: str) -> Check:
    def check(value: Any) -> str:
        if not isinstance(value, str) or value.strip().lower() not in choices:
            raise InvalidValue(f"is not valid. {suggest(value, choices)}")
        return value.strip().lower()

    return check


def restart_limit(value: Any) -> int | str | None:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    if isinstance(value, str) and value.strip().lower() == "unlimited":
        return None
    if isinstance(value, str):
        raise InvalidValue("must be a whole number without quotes, or 'unlimited', or 'auto'.")
    return optional(whole(0))(value)  # type: ignore[no-any-return]


def arguments(value: Any) -> dict[str, Any]:
    if not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise InvalidValue("must map the names of the arguments of __init__ to their values.")
    return dict(value)


def environment(value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise InvalidValue("must map variable names to text.")
    for key, text in value.items():
        if not (isinstance(key, str) and key and "=" not in key and _is_os_text(key)):
            raise InvalidValue(f"has {key!r}, which cannot name a variable.")
        if not (isinstance(text, str) and _is_os_text(text)):
            raise InvalidValue(f"must give {key} as text, in quotes.")
    return dict(value)


def path(value: Any) -> str:
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not (isinstance(text, str) and text and "\0" not in text):
        raise InvalidValue("must be a path.")
    return text


def each(check: Check, example: str) -> Check:
    def check_all(value: Any) -> tuple[Any, ...]:
        if not isinstance(value, list | tuple):
            raise InvalidValue(f"must be a list, such as [{example!r}].")
        for item in value:
            try:
                check(item)
            except InvalidValue as wrong:
                raise InvalidValue(f"has an entry that {wrong}") from None
        return tuple(map(check, value))

    return check_all


def variable_pattern(value: Any) -> str:
    if not (isinstance(value, str) and re.fullmatch(r"[\w*.-]+", value)):
        raise InvalidValue(
            "must be the name of a variable, in which * stands for any text. Values go in the child's env."
        )
    return value


def patterns(value: Any) -> tuple[str, ...]:
    found = (value,) if isinstance(value, str) else value
    if not isinstance(found, list | tuple | set | frozenset):
        raise InvalidValue("must be a list of topics, such as ['findings.*'].")
    for pattern in found:
        if not (isinstance(pattern, str) and topics.is_pattern(pattern)):
            raise InvalidValue(
                f"has {pattern!r}, which is not a topic. Join words with dots; "
                "* stands for one whole word, and a last ** for the rest."
            )
    return tuple(found)


def deadline(value: Any) -> float | None:
    if (
        value is None
        or value == math.inf
        or (isinstance(value, str) and value.strip().lower() == "unlimited")
    ):
        return None
    try:
        return amount()(value)  # type: ignore[no-any-return]
    except InvalidValue as wrong:
        raise InvalidValue(f"{wrong} For no deadline, use None (in TOML, 'unlimited').") from None


def _unquoted(value: Any) -> str:
    return ", without quotes" if isinstance(value, str) else ""


def _is_os_text(text: str) -> bool:
    return "\0" not in text and not re.search("[\ud800-\udfff]", text)
