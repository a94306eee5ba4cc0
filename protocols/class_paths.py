"""How one process names a class so that another can find it."""

from __future__ import annotations

import sys
from typing import Any

from .tags import PATHS, TAGS

MAIN_ALIAS = "__mp_main__"
"""What the main script is called outside the host. It is multiprocessing's name, so process pools work."""


def name_of(named: Any) -> str:
    """A class or function as "module:Name", the same in the host and in an actor."""
    module = named.__module__
    if module in ("__main__", MAIN_ALIAS):
        spec = getattr(sys.modules.get(module), "__spec__", None)
        module = spec.name if spec and spec.name not in ("__main__", MAIN_ALIAS) else "__main__"
    return _translate(f"{module}:{named.__qualname__}", TAGS)


def location_of(name: str) -> tuple[str, str]:
    """The module and the qualified name that a result of `name_of` leads to."""
    module, _, qualified = _translate(name, PATHS).partition(":")
    return module, qualified


def _translate(name: str, table: dict[str, str]) -> str:
    plain, bracket, parameters = name.partition("[")
    return table.get(plain, plain) + bracket + parameters


def class_path(cls: Any) -> str | None:
    """Its name, or None if no other process could import it by that."""
    return name_of(cls) if find_loaded(f"{cls.__module__}:{cls.__qualname__}") is cls else None


def find_loaded(name: str) -> Any:
    """What has this name in a module that is loaded, or None. It runs no lazy import, and no other code."""
    module, path = location_of(name)
    found: Any = sys.modules.get(module)
    if (
        found is None
        and getattr(getattr(main := sys.modules["__main__"], "__spec__", None), "name", 0) == module
    ):
        found = main
    for step in path.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    return found


def source_file(module: str) -> str:
    """The file that a loaded module came from, or "" for a REPL, a notebook or `python -c`."""
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return "" if path.startswith("<") else path
