"""Telling what the user's code has done to the modules that are loaded, between two imports of libraries."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any

_UNCONFIGURED = {*sys.stdlib_module_names, "bulkheads", "pydantic", "pydantic_core", "typing_extensions"}
"""Any program changes their caches and registries, which no other library's import depends on."""
_CONTAINERS = (dict, list, set)


class Snapshot:
    def __init__(self, users: Collection[str]) -> None:
        """Takes a live view of the names of the user's modules, which it leaves out."""
        self._users = users
        self._globals: dict[str, tuple[object, dict[str, Any]]] = {}
        self._holders: dict[str, list[Any]] = {}
        self._contents: list[tuple[str, Any, list[Any]]] = []

    def take(self) -> None:
        modules = [(name, module) for name, module in list(sys.modules.items()) if name not in self._users]
        self._globals = {name: (module, dict(globals_of(module))) for name, module in modules}
        for name in self._globals.keys() - self._holders.keys():
            self._holders[name] = list(_holders(self._globals[name][1])) if _is_configurable(name) else []
        self._contents = [(name, each, _items(each)) for name, held in self._holders.items() for each in held]

    def changes(self) -> tuple[set[str], set[str]]:
        """The modules that were patched or replaced, and the packages whose data was changed."""
        patched, changed = set(), set()
        for name, module in list(sys.modules.items()):
            known, old = self._globals.get(name, (None, {}))
            new = globals_of(module)
            if name in self._users or (module is known and _starts_alike(old.values(), list(new.values()))):
                continue
            rebound = [key for key, value in old.items() if new.get(key, old) is not value]
            if module is not known or any(_is_patch(key, old[key]) for key in rebound):
                patched.add(name)
            if rebound and _is_configurable(name):
                changed.add(name)
        for name, holder, items in self._contents:
            if len(now := _items(holder)) != len(items) or not _starts_alike(items, now):
                changed.add(name)
        return patched, {name.partition(".")[0] for name in changed}


def globals_of(module: Any) -> dict[str, Any]:
    """Without touching an attribute, which would wake a lazy module."""
    return ModuleType.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _is_configurable(module: str) -> bool:
    return module.partition(".")[0] not in _UNCONFIGURED


def _is_patch(name: str, old: object) -> bool:
    """A private name, or a hook such as `sys.excepthook`, is looked up where it is used, and never copied."""
    return callable(old) and not (name.startswith("_") or name.endswith("hook"))


def _holders(names: dict[str, Any]) -> Iterator[Any]:
    """Where a library keeps settings: its top-level containers, and the attributes of its own objects."""
    for name, value in names.items():
        kind = type(value)
        if str(name).startswith("__") or issubclass(kind, type | ModuleType):
            continue
        if issubclass(kind, _CONTAINERS):
            yield value
        elif _is_configurable(str(kind.__module__)):
            with contextlib.suppress(AttributeError, TypeError):
                if type(attributes := object.__getattribute__(value, "__dict__")) is dict:
                    yield attributes


def _items(holder: Any) -> list[Any]:
    """By the base class, since a subclass may compute its items."""
    if issubclass(type(holder), dict):
        return list(dict.values(holder))
    return list(list.__iter__(holder) if issubclass(type(holder), list) else set.__iter__(holder))


def _starts_alike(old: Collection[Any], new: Collection[Any]) -> bool:
    return all(map(operator.is_, old, new))
