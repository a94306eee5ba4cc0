"""How one process names a class so that another can import it."""

from __future__ import annotations

import sys

MAIN_ALIAS = "__mp_main__"
"""What the main script is called outside the host. It is multiprocessing's name, so process pools work."""


def class_path(cls: type) -> str | None:
    """The class as "module:Class", or None if no other process could find it."""
    found: object = sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split("."):
        found = getattr(found, name, None)
    if found is not cls:
        return None
    module = cls.__module__
    if module in ("__main__", MAIN_ALIAS):
        spec = getattr(sys.modules[module], "__spec__", None)
        module = spec.name if spec and spec.name not in ("__main__", MAIN_ALIAS) else "__main__"
    return f"{module}:{cls.__qualname__}"


def source_file(module: str) -> str:
    """The file that a loaded module came from, or "" for a REPL, a notebook or `python -c`."""
    path = getattr(sys.modules.get(module), "__file__", None) or ""
    return "" if path.startswith("<") else path
