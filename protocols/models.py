"""Make a model or a dataclass from what arrived, and validate plain data."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Collection
from typing import Any

from msgspec import UNSET, Struct

from . import validators
from .instances import build_record, clone, private_of, set_private, unset_of
from .paths import NotRoundTrippable, fields_of, is_equal, path_of
from .validators import ANY, Schema

_INSTANCE_ERRORS = frozenset({"is_instance_of", "dataclass_exact_type", "model_type", "dataclass_type"})


class Extras(Struct):
    """What travels beside a record's fields, if it needs any of it. The journal stores these names."""

    unset: Collection[str] = ()
    private: dict[str, Any] = {}
    """Its attributes that are no fields."""
    lost: bool = False
    """One of those could not travel, as a lock cannot, so the class is to make it again."""
    shown: Any = UNSET
    """What its own serializers make of it, if it has any. That is its form as plain data."""
    unvalidated: Collection[str] = ()
    """The fields that are in the form of input, and not of what the class makes of that."""


NO_EXTRAS = Extras()


def validate(validator: Callable[..., Any], data: Any, schema: Any = None) -> Any:
    """Validate data that was dumped by field name, or that a person wrote by alias."""
    try:
        return validator(data, by_alias=True, by_name=True)
    except ValueError as error:
        return validate_again(validator, schema, data, error)


def validate_again(validator: Any, schema: Any, data: Any, error: Exception) -> Any:
    """Raise `error`, unless it asks only for enum members and instances, which plain data cannot hold."""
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


def converting(validator: Callable[..., Any], data: Any, **options: Any) -> Any:
    """Validate decoded data, where an instance in the place of another class counts as its plain form.

    Beside a field that takes anything, the decoder restores every class that is loaded.
    """
    while True:
        try:
            return validator(data, **options)
        except ValueError as error:
            kinds = _INSTANCE_ERRORS | {"enum", "dict_type"}
            misplaced = {id(item["input"]) for item in _errors_of(error) if item["type"] in kinds}
            if (plainer := _opened(data, misplaced)) is data:
                raise
            data = plainer


def _opened(data: Any, ids: set[int]) -> Any:
    """`data` itself, if it holds no record or enum member among `ids`."""
    if id(data) in ids and isinstance(data, enum.Enum):
        return data.value
    if id(data) in ids and (fields := fields_of(data)) is not None:
        return fields["root"] if getattr(data, "__pydantic_root_model__", False) else fields
    if type(data) not in (dict, list, tuple):
        return data
    old = list(data.values() if type(data) is dict else data)
    new = [_opened(part, ids) for part in old]
    if all(map(operator.is_, old, new)):
        return data
    return dict(zip(data, new, strict=True)) if type(data) is dict else type(data)(new)


NOT_AWAITED = "it is a coroutine or a future, and not its result. Add the `await` that is missing"


def _errors_of(error: Exception) -> list[Any]:
    return error.errors() if isinstance(error, ValueError) and hasattr(error, "errors") else []


def _kinds_of(error: Exception) -> set[str]:
    return {item["type"] for item in _errors_of(error)}


def _complaint(item: Any) -> str:
    return NOT_AWAITED if inspect.isawaitable(item.get("input")) else str(item["msg"])


def describe(error: Exception, root: str) -> str:
    """One line for a validation error. It leaves out the input, which may be secret or huge."""
    if isinstance(error, NotRoundTrippable):
        cause = error.__cause__
        return (
            describe(cause, root + error.path)
            if isinstance(cause, Exception)
            else f"{root}{error.path}: {error}"
        )
    if not (found := _errors_of(error)):
        return f"{root}: {type(error).__name__}: {error}"
    shown = "; ".join(f"{root}{path_of(item['loc'])}: {_complaint(item)}" for item in found[:5])
    return shown + (f"; and {len(found) - 5} more" if len(found) > 5 else "")


@functools.lru_cache(maxsize=1024)
def serialized_fields(cls: Any) -> frozenset[str]:
    """The fields whose form as plain data is not the value itself."""
    if not getattr(cls, "__pydantic_complete__", False):
        return frozenset()
    layout = layout_of(cls)
    if any("serialization" in layer for layer in validators.layers_of(layout.node)):
        return frozenset(layout.fields)
    return frozenset(name for name, field in layout.fields.items() if _is_serialized(field))


@functools.lru_cache(maxsize=1024)
def fields_with_serializers(cls: Any) -> frozenset[str]:
    """Of any kind, so that one may serve for a value that cannot be encoded."""
    if not getattr(cls, "__pydantic_complete__", False):
        return frozenset()
    nodes = {
        name: validators.nodes_of(field, _has_no_serializer) for name, field in layout_of(cls).fields.items()
    }
    return serialized_fields(cls) | {
        name for name in nodes if any("serialization" in node for node in nodes[name])
    }


def _has_no_serializer(node: Schema) -> bool:
    return not hasattr(node.get("cls"), "__pydantic_serializer__")


def is_only_fields(cls: Any) -> bool:
    """Whether it is a model with no extra fields, private attributes or serializers."""
    if not hasattr(cls, "__pydantic_fields_set__") or not cls.__pydantic_complete__:
        return False
    return not (cls.__private_attributes__ or _names_of(cls)[2] or fields_with_serializers(cls))


def _is_serialized(field: Schema) -> bool:
    for node in validators.nodes_of(field, _has_no_serializer):
        if (
            node.get("type") == "json"
            or node.get("serialization_exclude")
            or node.get("serialization_exclude_if")
        ):
            return True
        serializer = node.get("serialization", {})
        if "function" in serializer and not serializer.get("when_used", "").startswith("json"):
            inner = serializer.get("schema")
            if not validators.is_pydantics(serializer["function"]) or (inner and _is_serialized(inner)):
                return True
    return False


class Layout:
    """The fields of one model or dataclass, as pydantic validates them."""

    def __init__(self, cls: Any) -> None:
        self._cls = cls
        self._schema = validators.schema_of(cls)
        self.node = validators.top_of(self._schema)
        *self._outer, self._inner = validators.layers_of(self.node)
        self._table = list(validators.layers_of(self._inner.get("schema", ANY)))[-1]
        self._is_root = bool(self._inner.get("root_model"))
        listed = validators.fields_in(self._table)
        if self._is_root:
            listed = {"root": {"schema": self._inner["schema"]}}
        self.fields = listed = {name: field for name, field in listed.items() if not field.get("init_only")}
        validates_defaults = self._inner.get("config", {}).get("validate_default")
        self._defaults = {
            name: schema
            for name, field in listed.items()
            if (schema := field["schema"])["type"] == "default"
            and not schema.get("validate_default", validates_defaults)
        }
        """Those that pydantic does not validate."""
        self._revalidators: dict[tuple[frozenset[str], bool], Callable[..., Any]] = {}

    @functools.cached_property
    def _check_fields(self) -> Callable[..., Any]:
        fields = {
            name: {"type": "typed-dict-field", "schema": field["schema"], "required": False}
            for name, field in self.fields.items()
        }
        table = {"type": "typed-dict", "fields": fields, "config": self._inner.get("config", {})}
        if "extras_schema" in self._table:
            table |= {"extra_behavior": "allow", "extras_schema": self._table["extras_schema"]}
        else:
            table["extra_behavior"] = "ignore"
        return validators.build(validators.checking(validators.with_definitions(self._schema, table)))

    @functools.cached_property
    def _check_whole(self) -> Callable[..., Any] | None:
        schema = ANY
        for layer in reversed(self._outer):
            if validators.is_users_check(layer):
                schema = {"type": "function-after", "function": layer["function"], "schema": schema}
        return None if schema is ANY else validators.build(validators.checking(schema))

    @functools.cached_property
    def _checks_may_change(self) -> bool:
        fields = {"type": "chain", "steps": [*self.fields.values()]}
        return validators.has_users_checks(validators.with_definitions(self._schema, fields))

    @property
    def has_users_checks(self) -> bool:
        return self._checks_may_change or self._check_whole is not None

    def misfits(self, fields: dict[str, Any], unset: Collection[str] = ()) -> set[str]:
        """The fields that are not, as they stand, what their annotations say."""
        given = clone(fields) if self._checks_may_change else fields
        try:
            self._check_fields(given, strict=True, by_alias=False, by_name=True)
        except ValueError as error:
            names = {str(item["loc"][0]) for item in _errors_of(error)}
            return {name for name in names if not self._is_default(name, fields.get(name), unset)}
        return set()

    def _is_default(self, name: str, value: Any, unset: Collection[str]) -> bool:
        """pydantic does not validate a default, which need not fit: `cursor: str = None`."""
        if (default := self._defaults.get(name)) is None:
            return False
        if "default" in default:
            return type(value) is type(default["default"]) and is_equal(value, default["default"])
        is_unset = name in unset or dataclasses.is_dataclass(self._cls)
        takes_data = default.get("default_factory_takes_data")
        return is_unset and not takes_data and is_equal(value, default["default_factory"]())

    def check_whole(self, record: Any) -> None:
        if self._check_whole:
            self._check_whole(clone(record))

    def revalidate(self, fields: dict[str, Any], kept: frozenset[str]) -> Any:
        """Run the class's validation, but for the validators of the `kept` fields."""
        if (key := (kept, "numpy" in sys.modules)) not in self._revalidators:
            if len(self._revalidators) > 32:
                self._revalidators.clear()
            self._revalidators[key] = validators.build(self._schema_without(kept))
        given = clone(fields)
        validator = functools.partial(converting, self._revalidators[key])
        return validate(validator, given["root"] if self._is_root else given, self._schema)

    def _schema_without(self, kept: frozenset[str]) -> Schema:
        skipped = {id(self.fields[name]["schema"]) for name in kept & self.fields.keys()}

        def skip(node: Schema, descend: Callable[[Schema], Schema]) -> Schema:
            return ANY if id(node) in skipped else descend(node)

        top = {key: part for key, part in validators.inside_class(self.node, skip).items() if key != "ref"}
        if self._outer:  # `passing` knows a class's own validators by this
            top["ref"] = self.node["ref"] + "/top"
        return validators.passing(validators.with_definitions(self._schema, top))


layout_of: Callable[[Any], Layout] = functools.lru_cache(maxsize=1024)(Layout)


@functools.lru_cache(maxsize=1024)
def _usable_layout(cls: Any) -> Layout | None:
    """None for a dataclass whose annotations cannot be read, which no annotation can have named either."""
    try:
        return layout_of(cls)
    except Exception:
        return None


@functools.lru_cache(maxsize=1024)
def _names_of(cls: Any) -> tuple[frozenset[str], frozenset[str], bool]:
    """Its fields, its private attributes that have defaults, and whether it takes other fields too."""
    if not hasattr(cls, "__pydantic_fields_set__"):
        return frozenset(field.name for field in dataclasses.fields(cls)), frozenset(), False
    from pydantic_core import PydanticUndefined

    private = (
        name
        for name, attribute in cls.__private_attributes__.items()
        if attribute.default is not PydanticUndefined or attribute.default_factory
    )
    return frozenset(cls.__pydantic_fields__), frozenset(private), cls.model_config.get("extra") == "allow"


def field_names(cls: Any) -> frozenset[str]:
    return _names_of(cls)[0]


@functools.lru_cache(maxsize=1024)
def _simple_layout(cls: Any) -> Layout | None:
    is_simple = is_only_fields(cls) and not cls.__pydantic_root_model__
    return layout_of(cls) if is_simple and not layout_of(cls).has_users_checks else None


def restore_simple(cls: Any, fields: dict[str, Any], extras: Extras) -> Any:
    """`restore` in half the time, for a model that is only fields and has only those. None for any other."""
    layout = _simple_layout(cls)
    if layout is None or fields.keys() != layout.fields.keys():
        return None
    if extras.private or extras.lost or extras.unvalidated or layout.misfits(fields, extras.unset):
        return None
    model, put = object.__new__(cls), object.__setattr__
    put(model, "__dict__", fields)
    put(model, "__pydantic_fields_set__", fields.keys() - extras.unset if extras.unset else set(fields))
    put(model, "__pydantic_extra__", None)
    put(model, "__pydantic_private__", None)
    return model


def restore(cls: Any, fields: dict[str, Any], extras: Extras, *, checks: bool) -> tuple[Any, set[str]]:
    """The record, and the fields that had to be converted, as they do after its class has changed."""
    names, private_names, takes_extras = _names_of(cls)
    layout = _usable_layout(cls) if checks else None
    misfits = layout.misfits(fields, extras.unset).difference(extras.unvalidated) if layout else set()
    is_alike = fields.keys() >= names if takes_extras else fields.keys() == names
    if (
        is_alike
        and not (misfits or extras.unvalidated or extras.lost)
        and private_names <= extras.private.keys()
    ):
        record = build_record(cls, fields, extras.unset, extras.private)
        if layout:
            layout.check_whole(record)
        return record, misfits
    return _convert(cls, fields, extras, misfits)


def _convert(cls: Any, fields: dict[str, Any], extras: Extras, misfits: set[str]) -> tuple[Any, set[str]]:
    """The class validates it anew, and what fitted is then put back as it was."""
    layout = layout_of(cls)
    kept = {
        name: fields[name] for name in (fields.keys() & field_names(cls)) - misfits - {*extras.unvalidated}
    }
    shown = extras.shown if isinstance(extras.shown, dict) else {}
    given = fields | {name: shown[name] for name in misfits & shown.keys() & serialized_fields(cls)}
    made = layout.revalidate(given, frozenset(kept))
    converted = fields_of(made) or {}
    # If a field's new value fits no better, its validators give another type than they take.
    kept |= {name: fields[name] for name in misfits and misfits & layout.misfits(converted)}
    unset = {*unset_of(made, converted), *extras.unset}
    record = build_record(type(made), converted | kept, unset, private_of(made, converted))
    set_private(record, extras.private)
    return record, misfits - kept.keys()
