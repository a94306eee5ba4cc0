"""The public surface as text: a line for each thing that users can rely on. Run it to write the snapshot."""

import dataclasses
import dis
import enum
import importlib
import inspect
import re
import typing
from pathlib import Path

import click
import msgspec
import pydantic

from bulkheads.cli.commands import _group
from bulkheads.protocols.specs import Settings
from bulkheads.testing import plugin

SNAPSHOT = Path(__file__).with_name("surface.txt")
MODULES = (
    "bulkheads",
    "bulkheads.agents",
    "bulkheads.agents.testing",
    "bulkheads.monitoring",
    "bulkheads.testing",
)
_MADE_FOR_USERS = ("Context", "Node", "Ref", "Stream")
"""Users are given these, so their constructors are private."""
_INTERNAL = (
    "Bookmark.messages Bookmark.row Budget.reserve Budget.settle Conversation.binding Crash.point "
    "ModelServer.counted Observer.observe Response.breakage Response.parts Stub.child"
).split()
"""Not in the manual, so private. They have no `_`, since they are stored or other modules use them."""
_PROTOCOLS = ("__aenter__", "__aiter__", "__await__", "__call__", "__enter__", "__iter__")


def exports():
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            yield module.__name__, name, getattr(module, name)


def commands(command=_group, path="bulkheads"):
    yield path, command
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in sorted(command.list_commands(context)):
            yield from commands(command.get_command(context, name), f"{path} {name}")


def members(cls):
    """The public attributes that our own classes give it, and not pydantic's or the standard library's."""
    found = {}
    for base in reversed(cls.__mro__):
        if _is_ours(base):
            declared = (*inspect.get_annotations(base), *_set_by(vars(base).get("__init__")))
            found |= dict.fromkeys(declared, inspect.Parameter.empty) | dict(vars(base))
    fields = _fields(cls)
    names = (name for name in found if name in _PROTOCOLS or not name.startswith(("_", "model_config")))
    return {name: found[name] for name in sorted(names) if name not in fields}


def lines():
    is_internal = re.compile(rf"\.({'|'.join(_INTERNAL)})\b").search
    return (line for line in _all_lines() if not is_internal(line))


def _all_lines():
    exported = {id(value) for *_, value in exports()}
    for module, name, value in exports():
        path = f"{module}.{name}"
        if not inspect.isclass(value):
            yield _describe(path, value)
            continue
        bases = [base for base in value.__mro__[1:-1] if id(base) in exported or _is_builtin(base)]
        yield f"class {path}({', '.join(base.__name__ for base in bases)})"
        for field, default in _fields(value).items():
            yield f"{path}.{field}{default}"
        if not (_fields(value) or name in _MADE_FOR_USERS) and _is_ours(value.__init__):
            yield _describe(f"{path}.__init__", value.__init__)
        inherited = {name: item for base in bases for name, item in members(base).items()}
        for member, item in members(value).items():
            if inherited.get(member, lines) is not item:
                yield _describe(f"{path}.{member}", item)
    for name, default in _fields(Settings).items():
        yield f"bulkheads.toml: {name}{default}"
    for name, value in vars(plugin).items():
        if type(value).__name__ == "FixtureFunctionDefinition":
            yield f"pytest fixture: {name}"
    for path, command in commands():
        yield f"$ {path}"
        for parameter in command.params:
            yield f"$ {path} {_flag(parameter)}"


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("bulkheads.")


def _set_by(init):
    steps = dis.get_instructions(init) if inspect.isfunction(init) else ()
    return [step.argval for step in steps if step.opname == "STORE_ATTR"]


def _is_builtin(cls):
    return cls.__module__ == "builtins"


def _fields(cls):
    """Each field of a record or a spec, with its default."""
    if issubclass(cls, pydantic.BaseModel):
        fields = cls.model_fields.items()
        return {
            n: "" if f.is_required() else _default(f.get_default(call_default_factory=True))
            for n, f in fields
        }
    if issubclass(cls, msgspec.Struct) or dataclasses.is_dataclass(cls) or issubclass(cls, tuple):
        return {
            name: _default(parameter.default) + "  (keyword)" * (parameter.kind == parameter.KEYWORD_ONLY)
            for name, parameter in inspect.signature(cls).parameters.items()
            if not name.startswith("_")
        }
    return {}


def _default(value):
    if value is inspect.Parameter.empty:
        return ""
    is_plain = isinstance(value, bool | int | float | str | bytes | enum.Enum | None) or value in ((), [], {})
    return f"={value!r}" if is_plain and len(repr(value)) < 60 else "=..."


def _describe(path, value):
    value = inspect.unwrap(getattr(value, "__func__", value)) if inspect.isroutine(value) else value
    if not inspect.isfunction(value):
        return path + (
            "" if inspect.isdatadescriptor(value) or hasattr(value, "__get__") else _default(value)
        )
    words = []
    for parameter in inspect.signature(value).parameters.values():
        if parameter.kind == parameter.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        if parameter.kind == parameter.VAR_KEYWORD:
            words.append(f"**{_keywords(value, parameter)}")
        elif parameter.name != "self":
            stars = "*" * (parameter.kind == parameter.VAR_POSITIONAL)
            words.append(f"{stars}{parameter.name}{_default(parameter.default)}")
    is_async = inspect.iscoroutinefunction(value) or inspect.isasyncgenfunction(value)
    return f"{'async ' * is_async}{path}({', '.join(words)})"


def _keywords(function, parameter):
    """The names behind `**options`, where a TypedDict gives them, here or in an overload."""
    for overload in (function, *typing.get_overloads(function)):
        for name in re.findall(r"Unpack\[(\w+)\]", str(overload.__annotations__)):
            names = overload.__globals__[name].__annotations__.keys() - inspect.signature(function).parameters
            return "{" + ", ".join(sorted(names)) + "}"
    overloaded = (
        inspect.signature(overload).parameters.values() for overload in typing.get_overloads(function)
    )
    names = {each.name for parameters in overloaded for each in parameters if each.kind == each.KEYWORD_ONLY}
    return "{" + ", ".join(sorted(names)) + "}" if names else parameter.name


def _flag(parameter):
    if isinstance(parameter, click.Argument):
        name = parameter.name.upper() + "..." * (parameter.nargs == -1)
        return parameter.metavar or (name if parameter.required else f"[{name}]")
    names = "/".join(parameter.opts + parameter.secondary_opts)
    if parameter.is_flag:
        return names
    choices = "|".join(map(str, getattr(parameter.type, "choices", ()))) or "VALUE"
    default = _default(parameter.default) if isinstance(parameter.default, int | float | str) else ""
    return f"{names} {choices}{'...' * parameter.multiple}{default}"


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in lines()))
