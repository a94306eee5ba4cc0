"""Read a tree from its TOML file: at the start, and again at each reload."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

from ...protocols.cluster import PATH_KEYS
from ...protocols.config import parse_config
from ...protocols.errors import InvalidSpec
from ...protocols.specs import Settings, Supervisor


def read_config(path: str | os.PathLike[str]) -> tuple[Supervisor, Settings]:
    """Read and check a TOML file. Relative paths in it are taken from the file's folder."""
    file = Path(path)
    try:
        tree, settings = parse_config(file.read_bytes())
    except OSError as error:
        raise InvalidSpec(f"{file} cannot be read: {error.strerror}. Name the tree's TOML file.") from None
    except InvalidSpec as error:
        raise InvalidSpec(f"{file}: {error}") from None
    folder = file.absolute().parent
    if cluster := settings.cluster:
        paths: dict[str, Any] = {key: folder / path for key in PATH_KEYS if (path := getattr(cluster, key))}
        settings = dataclasses.replace(settings, cluster=dataclasses.replace(cluster, **paths))
    return _anchor(tree, folder), settings


def _anchor(spec: Any, folder: Path) -> Any:
    if isinstance(spec, Supervisor):
        return dataclasses.replace(spec, children=[_anchor(child, folder) for child in spec.children])
    if sandbox := spec.sandbox:
        paths = {key: [folder / path for path in getattr(sandbox, key)] for key in ("read", "write")}
        spec = dataclasses.replace(spec, sandbox=dataclasses.replace(sandbox, **paths))
    return spec if spec.cwd is None else dataclasses.replace(spec, cwd=folder / spec.cwd)
