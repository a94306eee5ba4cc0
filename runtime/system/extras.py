"""What to tell a user who lacks the libraries of an extra."""

from __future__ import annotations

import shlex
import sys


def install_command(extra: str) -> str:
    """It names the libraries and not `bulkheads[extra]`, which pip may look up on an index that lacks us."""
    from importlib import metadata  # slow to import, and needed only after a failure

    try:
        required = [line.partition(";") for line in metadata.requires("bulkheads") or ()]
    except metadata.PackageNotFoundError:
        required = []
    wanted = (f"extra == '{extra}'", f'extra == "{extra}"')
    libraries = [library.strip() for library, _, marker in required if marker.strip() in wanted]
    command = shlex.join([sys.executable, "-m", "pip", "install", *(libraries or [f".[{extra}]"])])
    return command if libraries else f"{command} (in the folder of bulkheads' source)"
