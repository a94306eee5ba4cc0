"""Turn a pydantic model into plain data, refusing one that would come back different."""

from __future__ import annotations

import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

_FAITHFUL = frozenset(
    "none bool int float decimal str bytes date time datetime timedelta literal enum uuid list tuple "
    "set frozenset dict nullable default model-fields model-field".split()
)
"""Core schema types that return what was dumped. A model made only of these needs no trial."""

_INSTANCE_ERRORS = frozenset({"is_instance_of", "dataclass_exact_type", "model_type", "dataclass_type"})

simple_dumpers: dict[type, Callable[..., Any]] = {}
"""The serializers of the model classes that have been seen to need no trial."""

_ADDRESS_TYPES = re.compile("url|ipv?[46a]", re.IGNORECASE)


class Unfaithful(Exception):
    """The value cannot travel unchanged. `path` leads to the part at fault."""

    def __init__(self, why: str, path: str = "") -> None:
        super().__init__(why)
        self.path = path


def is_model(value: Any) -> bool:
    return hasattr(type(value), "__pydantic_fields_set__")


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a model or dataclass instance; None for any other value."""
    if is_model(value):
        return dict(iter(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def validate(validator: Callable[..., Any], data: Any, schema: Any = None) -> Any:
    """Validate data that was dumped by field name, or that a person wrote by alias."""
    try:
        return validator(data, by_alias=True, by_name=True)
    except ValueError as error:
        return validate_again(validator, schema, data, error)


def rebuild(cls: Any, data: Any) -> Any:
    return validate(cls.__pydantic_validator__.validate_python, data, cls.__pydantic_core_schema__)


def validate_again(validator: Any, schema: Any, data: Any, error: Exception) -> Any:
    """Raise `error`, unless it asks only for enum members and instances, which travel as plain data."""
    if _kinds_of(error):
        from .literals import restore_members  # here, to keep it out of each process's start

        if (restored := restore_members(schema, data)).members:
            data = restored.data
            try:
                return validator(data, by_alias=True, by_name=True)
            except ValueError as remaining:
                error = remaining
    if (kinds := _kinds_of(error)) and kinds <= _INSTANCE_ERRORS:
        return validator(data, strict=False, by_alias=True, by_name=True)
    raise error


def _kinds_of(error: Exception) -> set[str]:
    found = error.errors() if isinstance(error, ValueError) and hasattr(error, "errors") else []
    return {item["type"] for item in found}


def describe(error: Exception, root: str) -> str:
    """One line for a validation error. It leaves out the input, which may be secret or huge."""
    if not (isinstance(error, ValueError) and hasattr(error, "errors")):
        return f"{root}: {type(error).__name__}: {error}"
    found = error.errors()
    shown = "; ".join(f"{root}{path_of(item['loc'])}: {item['msg']}" for item in found[:5])
    return shown + (f"; and {len(found) - 5} more" if len(found) > 5 else "")


def dump(model: Any) -> Any:
    cls: Any = type(model)
    try:
        data = cls.__pydantic_serializer__.to_python(model, by_alias=False, round_trip=True, warnings=False)
    except (ValueError, TypeError) as error:
        raise Unfaithful(f"{cls.__name__} cannot be dumped: {error}") from None
    if _needs_trial(cls):
        data = _with_addresses_as_text(data) if _has_addresses(cls) else data
        _try_round_trip(model, data)
    elif len(simple_dumpers) < 1024:
        simple_dumpers[cls] = cls.__pydantic_serializer__.to_python
    return data


def check_dataclass(value: Any, fields: dict[str, Any]) -> None:
    """The receiver calls its `__init__` with the fields, which need not give it back as it is."""
    given = {field.name: fields[field.name] for field in dataclasses.fields(value) if field.init}
    if len(given) == len(fields) and not hasattr(value, "__post_init__"):
        return
    try:
        path = _difference(value, type(value)(**copy.deepcopy(given)))
    except Exception as error:
        raise Unfaithful(f"the receiver could not rebuild it ({type(error).__name__}: {error})") from None
    if path is not None:
        raise Unfaithful("it would arrive changed, by __post_init__ or by a field with init=False", path)


def is_address(value: Any) -> bool:
    """Whether this is a URL or an IP address, which a model's field rebuilds from its text."""
    cls = type(value)
    return cls.__module__ in ("ipaddress", "pydantic.networks") or cls.__name__ in ("Url", "MultiHostUrl")


@functools.lru_cache(maxsize=1024)
def _has_addresses(cls: Any) -> bool:
    return _ADDRESS_TYPES.search(repr(cls.__pydantic_core_schema__)) is not None


def _with_addresses_as_text(data: Any) -> Any:
    if type(data) is dict:
        return {_with_addresses_as_text(key): _with_addresses_as_text(part) for key, part in data.items()}
    if type(data) in (list, tuple, set, frozenset):
        return type(data)(map(_with_addresses_as_text, data))
    return str(data) if is_address(data) else data


def path_of(location: tuple[Any, ...]) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location)


@functools.lru_cache(maxsize=1024)
def _needs_trial(cls: Any) -> bool:
    schema = cls.__pydantic_core_schema__
    if schema["type"] != "model" or schema.get("post_init") or "serialization" in schema:
        return True
    if schema.get("config", {}).get("extra_fields_behavior") == "allow":
        return True
    return any(
        node["type"] not in _FAITHFUL or any(key.startswith("serialization") for key in node if node[key])
        for node in _schemas(schema["schema"])
    )


def _schemas(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, list):
        for item in node:
            yield from _schemas(item)
    elif isinstance(node, dict):
        yield node
        yield from _schemas(list(node.get("fields", {}).values()))
        for key in ("schema", "items_schema", "keys_schema", "values_schema", "extras_schema"):
            yield from _schemas(node.get(key))


def _try_round_trip(model: Any, data: Any) -> None:
    name = type(model).__name__
    try:
        arrived = rebuild(type(model), data)
    except Exception as error:
        raise Unfaithful(f"the receiver could not rebuild it ({describe(error, name)})") from None
    if not _equal(model, arrived) and (path := _difference(model, arrived)) is not None:
        raise Unfaithful(
            "it would arrive changed. The usual causes are a subclass in a field typed as its base "
            "(use a union), two classes in a union with the same fields, exclude=True, "
            "and a validator that changes a value again when run twice",
            path,
        )


def _equal(sent: Any, arrived: Any) -> bool:
    try:
        return bool(sent == arrived)
    except Exception:  # arrays, for one, have no single answer
        return False


def _difference(sent: Any, arrived: Any) -> str | None:
    """The path to the first part that differs. NaN equals itself, and a model equals its dict."""
    if (fields := fields_of(sent)) is not None:
        rebuilt = fields_of(arrived)
        if rebuilt is not None and not isinstance(sent, type(arrived)):
            return ""
        return _first_difference(fields, arrived if rebuilt is None else rebuilt, ".{}")
    if isinstance(sent, dict):
        return _first_difference(sent, arrived, "[{!r}]")
    if isinstance(sent, list | tuple) and isinstance(arrived, list | tuple):
        return _first_difference(dict(enumerate(sent)), dict(enumerate(arrived)), "[{}]")
    return None if _equal(sent, arrived) or repr(sent) == repr(arrived) else ""


def _first_difference(sent: dict[Any, Any], arrived: Any, step: str) -> str | None:
    if not isinstance(arrived, dict) or len(arrived) > len(sent):
        return ""
    for key, value in sent.items():
        path = _difference(value, arrived[key]) if key in arrived else ""
        if path is not None:
            return step.format(key) + path
    return None
