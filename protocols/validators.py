"""Validators made from pydantic's core schemas, for values that have been validated once already.

Validating again would apply a converting validator twice. So an instance is passed through, and its fields
are only checked: by their types and constraints, and by after validators whose results are dropped.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

from .paths import is_equal

Schema = dict[str, Any]
Change = Callable[[Schema, Callable[[Schema], Schema]], Schema]
"""Takes a node, and a function that gives a node with its children changed."""

ANY: Schema = {"type": "any"}

_CHILD_TABLES = ("fields", "choices")
_CONTAINERS = ("dict", "list", "tuple", "set", "frozenset", "named-tuple")


def is_complete(annotation: Any) -> bool:
    """Whether it is a class for which pydantic has made a schema and a validator already."""
    return isinstance(annotation, type) and bool(vars(annotation).get("__pydantic_complete__"))


def schema_of(annotation: Any) -> Schema:
    """A class that pydantic does not know stands for its instances."""
    if is_complete(annotation):
        return cast(Schema, annotation.__pydantic_core_schema__)
    from pydantic import ConfigDict, TypeAdapter

    # In a list, since pydantic takes no config for a dataclass or a `TypedDict` alone.
    adapter = TypeAdapter(list[annotation], config=ConfigDict(arbitrary_types_allowed=True))
    adapter.rebuild()
    schema: Any = adapter.core_schema
    return with_definitions(schema, top_of(schema, follow=False)["items_schema"])


def build(schema: Schema, *, as_it_is: bool = False) -> Callable[..., Any]:
    """`as_it_is` lets each model's own validator stand for its node, which would undo a change to that."""
    from pydantic_core import SchemaValidator

    return SchemaValidator(schema, None, _use_prebuilt=as_it_is).validate_python


def top_of(schema: Schema, *, follow: bool = True) -> Schema:
    """Without the definitions around it, and with `follow`, what it refers to."""
    top: Schema = schema["schema"] if schema["type"] == "definitions" else schema
    if follow and top["type"] == "definition-ref":
        (top,) = (found for found in schema["definitions"] if found["ref"] == top["schema_ref"])
    return top


def with_definitions(schema: Schema, top: Schema) -> Schema:
    return schema | {"schema": top} if schema["type"] == "definitions" else top


def rewrite(node: Schema, change: Change) -> Schema:
    """Defaults and metadata are the user's own data, and are not entered."""

    def each(part: Any) -> Any:
        if isinstance(part, list | tuple):
            return type(part)(map(each, part))
        return rewrite(part, change) if isinstance(part, dict) else part

    def descend(node: Schema) -> Schema:
        copy = dict(node)
        for key, part in node.items():
            if key in _CHILD_TABLES and isinstance(part, dict):
                copy[key] = {name: each(child) for name, child in part.items()}
            elif key in (*_CHILD_TABLES, "definitions", "steps") or key.endswith("schema"):
                copy[key] = each(part)
        return copy

    return change(node, descend)


def nodes_of(schema: Schema, enters: Callable[[Schema], bool] = bool) -> list[Schema]:
    found: list[Schema] = []

    def note(node: Schema, descend: Callable[[Schema], Schema]) -> Schema:
        if enters(node):
            found.append(node)
            descend(node)
        return node

    rewrite(schema, note)
    return found


def layers_of(node: Schema) -> Iterator[Schema]:
    """A node, and those under it for as long as they are validator functions."""
    yield node
    while node.get("type", "").startswith("function-") and "schema" in node:
        yield (node := node["schema"])


def fields_in(table: Schema) -> dict[str, Schema]:
    """Of a model or a dataclass. One with a schema of its own making may have none."""
    fields = table.get("fields", {})
    return fields if isinstance(fields, dict) else {field["name"]: field for field in fields}


def alias_paths(field: Mapping[str, Any]) -> list[list[Any]]:
    alias = field.get("validation_alias") or []
    if isinstance(alias, str):
        return [[alias]]
    return [alias] if alias and type(alias[0]) is not list else alias


def class_of(node: Schema) -> Any:
    """The model or dataclass that this node validates, if it is that with the class's own validators."""
    *functions, inner = layers_of(node)
    if inner.get("type") not in ("model", "dataclass"):
        return None
    cls = inner["cls"]
    prefix = f"{cls.__module__}.{cls.__qualname__.partition('[')[0]}:"
    return cls if not functions or node.get("ref", "").startswith(prefix) else None


def is_pydantics(function: Any) -> bool:
    function = getattr(function, "func", function)
    module = getattr(function, "__module__", None) or ""
    # Base64 and its kin are the only ones of pydantic's that change a value each time that they run.
    is_encoded = getattr(function, "__qualname__", "").startswith("Encoded")
    return module.partition(".")[0] in ("pydantic", "pydantic_core", "operator") and not is_encoded


def is_users_check(node: Schema) -> bool:
    return node.get("type") == "function-after" and not is_pydantics(node["function"]["function"])


def has_users_code(schema: Schema) -> bool:
    """Whether it has a validator function of any mode, outside the classes that it names."""
    nodes = nodes_of(schema, lambda node: not class_of(node))
    return any("function" in node and not is_pydantics(node["function"]["function"]) for node in nodes)


def has_users_checks(schema: Schema) -> bool:
    """Outside the classes that it names."""
    return any(map(is_users_check, nodes_of(schema, lambda node: not class_of(node))))


def _in_place_of(old: Schema, new: Schema) -> Schema:
    new = {key: part for key, part in new.items() if key != "ref"}
    return new | {"ref": old["ref"]} if "ref" in old else new


# For values that must already be what their annotation says


def checking(schema: Schema, *, runs_validators: bool = True) -> Schema:
    """To be run with `strict=True`, and for its errors alone."""

    def change(node: Schema, descend: Callable[[Schema], Schema]) -> Schema:
        kind = node.get("type", "")
        if cls := class_of(node):
            return _in_place_of(node, {"type": "is-instance", "cls": cls})
        if "now_op" in node:  # a time that was in the future when it was validated does not stay there
            return {key: part for key, part in node.items() if key != "now_op"}
        if kind == "default":
            return descend(node) | {"validate_default": False}
        if kind != "json" and (
            not kind.startswith("function-") or is_pydantics(node["function"]["function"])
        ):
            return descend(node)
        if kind == "function-after" and not runs_validators:
            return _in_place_of(node, ANY)
        if kind == "function-after":
            return descend(node) | {"function": as_check(node["function"])}
        # These read the forms that input may take, and the value has left those behind.
        return _in_place_of(node, descend(node).get("schema", ANY))

    return rewrite(schema, change)


def as_check(function: Schema) -> Schema:
    """Only a `ValueError` or a failed assertion is a validator's way to refuse."""
    if getattr(function["function"], "__qualname__", "").startswith("Encoded"):
        return {"type": "no-info", "function": lambda value: value}

    def check(value: Any, *info: Any) -> Any:
        try:
            function["function"](value, *info)
        except (ValueError, AssertionError):
            raise
        except Exception:
            pass  # it was not written for its own output, or it needs a context
        return value

    return function | {"function": check}


# For plain data that may hold instances


def passing(schema: Schema) -> Schema:
    """It validates plain data as `schema` does, and leaves instances as they are."""
    definitions = {found["ref"]: found for found in schema.get("definitions", ())}

    def change(node: Schema, descend: Callable[[Schema], Schema]) -> Schema:
        if cls := class_of(node):
            return _wrap(node, functools.partial(_pass_instance, cls), inside_class(node, change))
        if node.get("type") == "union":
            # Another member might take the instance too, by its attributes or through a validator.
            choices = (choice[0] if isinstance(choice, tuple) else choice for choice in node["choices"])
            members = (class_of(definitions.get(choice.get("schema_ref"), choice)) for choice in choices)
            if classes := tuple(filter(None, members)):
                return _wrap(node, functools.partial(_pass_instance, classes), descend(node))
        if node.get("type") == "int" and "numpy" in sys.modules:
            return _wrap(node, _exact_int, node)
        if node.get("type") in _CONTAINERS:
            return _wrap(node, _keep_subclass, descend(node))
        return descend(node)

    return rewrite(schema, change)


def inside_class(node: Schema, change: Change) -> Schema:
    """A class's node, with the change made to its fields."""
    layers = list(layers_of(node))
    inner = rewrite(layers[-1]["schema"], change)
    for layer in reversed(layers):
        inner = layer | {"schema": inner}
    return inner


def _wrap(old: Schema, function: Callable[[Any, Any], Any], inner: Schema) -> Schema:
    wrapper = {"type": "function-wrap", "function": {"type": "no-info", "function": function}}
    return _in_place_of(old, wrapper | {"schema": _in_place_of({}, inner)})


def _pass_instance(classes: Any, value: Any, validate: Callable[[Any], Any]) -> Any:
    return value if isinstance(value, classes) else validate(value)


def _exact_int(value: Any, validate: Callable[[Any], Any]) -> Any:
    """pydantic reads one of NumPy's by way of a float, which rounds a large one."""
    return validate(value.item() if type(value).__module__ == "numpy" and not value.shape else value)


def _keep_subclass(value: Any, validate: Callable[[Any], Any]) -> Any:
    """pydantic makes a dict of a `Counter`, which is a dict already."""
    made = validate(value)
    is_subclass = type(value) is not type(made) and isinstance(value, type(made))
    return value if is_subclass and is_equal(made, value) else made
