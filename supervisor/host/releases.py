"""Follow a link such as `current`, which a deployment moves from one release's folder to the next.

Code is always loaded by its real path, so one generation never mixes two releases. A reload looks again
where the links lead.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from ...protocols.control_frames import Imports, Release
from ...runtime.system.files import identity_of


def as_typed(path: str | os.PathLike[str]) -> Path:
    """Absolute, through the links by which the shell reached the working directory."""
    shell = os.environ.get("PWD", "")
    is_here = os.path.isabs(shell) and identity_of(shell) == identity_of(".")
    return Path(shell, path) if is_here else Path(path).absolute()


def first_release(imports: Imports, config: bytes | None) -> Release:
    cwd = os.fsencode(as_typed("."))
    home = os.path.dirname(config or imports.files.get("__main__", b"")) or cwd
    links = {link: link for link in _links_in([cwd, home, *imports.files.values()])}
    return next_release(Release(imports, cwd, home, links))


def next_release(old: Release) -> Release:
    links = {link: os.path.realpath(link) for link in old.links}
    # The longest first, since one link may lie behind another.
    moves = sorted(((old.links[link], now) for link, now in links.items()), key=lambda move: -len(move[0]))

    def moved(path: bytes) -> bytes:
        for before, now in moves:
            if path == before or path.startswith(before + b"/"):
                return now + path[len(before) :]
        return path

    imports = old.imports
    search, files = (
        list(dict.fromkeys(map(moved, imports.path))),
        {n: moved(f) for n, f in imports.files.items()},
    )
    return Release(replace(imports, path=search, files=files), moved(old.cwd), moved(old.home), links)


def _links_in(paths: Iterable[bytes]) -> set[bytes]:
    folders = {folder for path in map(Path, map(os.fsdecode, paths)) for folder in (path, *path.parents)}
    return {os.fsencode(folder) for folder in folders if os.path.islink(folder) and os.path.isdir(folder)}
