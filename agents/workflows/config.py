"""Stages from the tables of a TOML file, and the check of each stage's own settings."""

from __future__ import annotations

import dataclasses
import difflib
import os
import pkgutil
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from bulkheads import Child, InvalidSpec

from .stages import END, Branch, Gate, Parallel, Review, SignOff, Stage, Step

_TYPES = {
    "stage": Stage,
    "review": Review,
    "gate": Gate,
    "sign_off": SignOff,
    "branch": Branch,
    "parallel": Parallel,
}
_NAME = re.compile(r"[A-Za-z_][\w-]{0,63}")
_MAX_DEPTH = 8
_OF_CHILD = ("args", "cwd", "env", "max_attempts", "retry_backoff_s", "handler_timeout_s", "max_memory_mb")


def nearest(value: object, choices: Iterable[str]) -> str:
    choices = list(choices)
    close = difflib.get_close_matches(str(value).strip().lower(), choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices)}."


def read_stages(entries: Any, where: str = "stages", depth: int = 0) -> list[Step]:
    """Each entry is a stage already, or a table of its arguments with a `type`."""
    if not (isinstance(entries, list | tuple) and entries) or depth > _MAX_DEPTH:
        raise InvalidSpec(f"{where} must be a list of one stage or more, nested at most {_MAX_DEPTH} deep.")
    stages = [_check(_from_table(entry) if isinstance(entry, Mapping) else entry) for entry in entries]
    for place, stage in enumerate(stages):
        if isinstance(stage, Parallel):
            tracks = {
                name: read_stages(track, f"the track {name!r}", depth + 1)
                for name, track in stage.tracks.items()
            }
            stages[place] = dataclasses.replace(stage, tracks=tracks)
    return stages


def _from_table(table: Mapping[str, Any]) -> Step:
    given, label = dict(table), f"stage {table.get('name', '')!r}"
    if (kind := str(given.pop("type", "stage")).strip().lower()) not in _TYPES:
        raise InvalidSpec(f"{label}: type = {kind!r} is not a type of stage. {nearest(kind, _TYPES)}")
    fields = dataclasses.fields(_TYPES[kind])
    known = [field.name for field in fields] + ["actor", *_OF_CHILD] * issubclass(_TYPES[kind], Stage)
    for key in given.keys() - known:
        raise InvalidSpec(f"{label}: {key!r} is not a setting of a {kind}. {nearest(key, known)}")
    if "actor" in given and "to" not in given:
        own = {key: given.pop(key) for key in _OF_CHILD if key in given}
        given["to"] = Child(given.get("name", "stage"), given.pop("actor"), **own)
    for key in given.keys() - {field.name for field in fields}:
        raise InvalidSpec(f"{label}: give either to, a listed child's name, or actor. {key} goes with actor.")
    for field in fields:
        if field.name not in given and field.default is field.default_factory is dataclasses.MISSING:
            raise InvalidSpec(
                f"{label} has no {'to or actor' if field.name == 'to' else field.name}. Add it."
            )
    for key in ("reducer", "on"):
        if isinstance(given.get(key), str) and ":" in given[key]:
            try:
                given[key] = pkgutil.resolve_name(given[key])
            except Exception as error:
                raise InvalidSpec(f"{label}: {key} = {given[key]!r} cannot be loaded: {error}") from None
    stage: Step = _TYPES[kind](**given)
    return stage


def _is_words(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(word, str) for word in value)


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(_NAME.fullmatch(value))


_A_STAGE = (lambda value: value is None or _is_name(value), "the name of a stage")
_A_COMMAND = (
    lambda value: value is None or (_is_words(value) and value),
    "a list of words, as no shell is used",
)
_RULES: dict[str, tuple[Callable[[Any], object], str]] = {
    "name": (lambda value: _is_name(value) and value != END, f"letters, digits, _ and -, and not {END!r}"),
    **dict.fromkeys(("next", "back_to", "default"), _A_STAGE),
    **dict.fromkeys(("command", "tests"), _A_COMMAND),
    "max_loops": (lambda value: type(value) is int and 0 <= value <= 1000, "a whole number, 0 to 1,000"),
    "min_tests": (lambda value: type(value) is int and value >= 1, "a whole number, 1 or more"),
    "timeout_s": (lambda value: type(value) in (int, float) and 0 < value < 1e9, "seconds, above 0"),
    "kind": (lambda value: callable(value) or isinstance(value, str | None), "a handler, or its name"),
    "sees": (_is_words, "a list of stages' names"),
    "files": (lambda value: value is None or _is_words(value), "a list of paths"),
    "cwd": (lambda value: isinstance(value, str | os.PathLike | None), "a path"),
    "allow_empty": (lambda value: isinstance(value, bool), "true or false"),
    "question": (lambda value: isinstance(value, str), "text"),
    "on": (lambda value: callable(value) or isinstance(value, str), "a field's name, or a function"),
    "reducer": (lambda value: value is None or callable(value), "a function, or in TOML 'module:function'"),
    "cases": (
        lambda value: isinstance(value, Mapping) and value and all(map(_is_name, value.values())),
        "a table of values and the stages that they lead to",
    ),
    "tracks": (
        lambda value: isinstance(value, Mapping) and value and all(map(_is_name, value)),
        "a table of names and their lists of stages",
    ),
}


def _check(stage: Any) -> Step:
    if not isinstance(stage, tuple(_TYPES.values())):
        raise InvalidSpec(f"{stage!r:.80} is not a stage. Wrap an actor as Stage(name, actor).")
    assert isinstance(stage, Step)
    for key, (is_valid, wanted) in _RULES.items():
        if hasattr(stage, key) and not is_valid(value := getattr(stage, key)):
            raise InvalidSpec(f"stage {stage.name!r}: {key} = {value!r:.80} must be {wanted}.")
    if isinstance(stage, Gate) and stage.command is stage.files is stage.tests is None:
        raise InvalidSpec(f"the gate {stage.name!r} checks nothing. Give it command, files or tests.")
    if isinstance(stage, Branch) and stage.next:
        raise InvalidSpec(f"the branch {stage.name!r} has no next. Use default.")
    return stage
