"""A live stack for a reader: first where the user's own code is, with the text of each line."""

import linecache
import re
from pathlib import Path

from ...runtime.usercode.loading import is_installed

_FRAME = re.compile(r'  File "(.*)", line ([0-9]{1,9}) in (.*)')
_MOST_PLACES = 10
_OUR_FOLDERS = tuple(
    f"{path.parents[2] / name}/"
    for path in (Path(__file__), Path(__file__).resolve())
    for name in ("agents", "protocols", "runtime")
)


def with_source(stack: str) -> str:
    """The actor does not read its sources, since each system call would give up the GIL."""
    linecache.checkcache()
    places: dict[str, None] = {}
    lines, is_placed = [], False
    for line in stack.split("\n"):
        lines.append(line)
        if not (frame := _FRAME.fullmatch(line)):
            is_placed = is_placed and bool(line)
            continue
        file, number, function = frame.groups()
        source = linecache.getline(file, int(number)).strip()[:200] if file.endswith(".py") else ""
        lines += [f"    {source}"] * bool(source)
        if not (is_placed or is_installed(file) or file.startswith(("<", *_OUR_FOLDERS))):
            places[f"At {file}:{number} in {function}\n    {source}".rstrip()] = None
            is_placed = True
    return "\n".join([*list(places)[:_MOST_PLACES], *[""] * bool(places), *lines])
