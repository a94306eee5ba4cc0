"""The short ways in which a test may give its tree."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Any

from ..protocols.specs import Child, Supervisor


def tree_of(parts: Sequence[Any]) -> Supervisor | str | os.PathLike[str]:
    """One tree or TOML file as it is, or else a root over these children, lists of them and classes."""
    if len(parts) == 1 and isinstance(parts[0], Supervisor | str | os.PathLike):
        return parts[0]
    flat = [item for part in parts for item in (part if isinstance(part, list | tuple) else [part])]
    return Supervisor(
        "root", [Child(_name_of(item), item) if isinstance(item, type) else item for item in flat]
    )


def _name_of(cls: type) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", cls.__name__).lower()
