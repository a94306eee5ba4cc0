"""Lines, tables and trees for people. All text is made harmless here, and only a terminal's is cut."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import click
from rich.cells import cell_len, set_cell_size

from .text import safe

T = TypeVar("T")

_COLOURS = {
    **dict.fromkeys(("running", "handled", "forwarded", "published", "done"), "green"),
    **dict.fromkeys(("starting", "restarting", "stopping", "paused", "pending", "cancelled"), "yellow"),
    **dict.fromkeys(("queued", "delayed", "retrying", "parked"), "yellow"),
    **dict.fromkeys(("failing", "stopped", "dead", "failed"), "red"),
}
_MAX_INDENTS = 20  # or a long chain would print a square of spaces


def is_terminal() -> bool:
    return bool(sys.stdout and sys.stdout.isatty())


def _styled(text: str, colour: str | None = None, *, bold: bool = False) -> str:
    is_plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" or not is_terminal()
    return text if is_plain else click.style(text, fg=colour, bold=bold or None)


def state(name: str) -> str:
    return _styled(safe(name), _COLOURS.get(name.strip()))


def say(text: str) -> None:
    click.echo(safe(text))


def heading(text: str) -> None:
    click.echo(_styled(safe(text), bold=True))


def remark(text: str) -> None:
    """Something that is not the data, and so goes to standard error."""
    click.echo(safe(text), err=True)


def block(text: str, indent: str = "") -> None:
    for line in safe(text, multiline=True).split("\n"):
        click.echo(indent + line if line else indent.rstrip())


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for line in table_lines(headings, rows):
        click.echo(line)


def table_lines(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """One line a row. On a terminal, the last column is shortened to fit."""
    cells = [list(headings), *([safe("-" if cell in (None, "") else cell) for cell in row] for row in rows)]
    widths = [max(cell_len(row[column]) for row in cells) for column in range(len(headings) - 1)]
    room = max(30, shutil.get_terminal_size().columns - sum(widths) - 2 * len(widths))
    fit = is_terminal()
    for number, (*first, last) in enumerate(cells):
        if fit and cell_len(last) > room:
            last = set_cell_size(last, room - 3) + "..."
        line = [cell + " " * (width - cell_len(cell)) for cell, width in zip(first, widths, strict=True)]
        line.append(last)
        if number and "STATE" in headings:
            column = headings.index("STATE")
            line[column] = state(line[column])
        yield "  ".join(line) if number else _styled("  ".join(line), bold=True)


def outline(roots: Sequence[T], children: Callable[[T], Sequence[T]]) -> Iterator[tuple[T, int, str, str]]:
    """Each item of a tree, its depth, and the guides that go before its first line and its others."""
    is_utf8 = (getattr(sys.stdout, "encoding", None) or "").lower() == "utf-8"
    fork, corner, bar = ("├─ ", "└─ ", "│  ") if is_utf8 else ("|- ", "`- ", "|  ")
    stack = [(root, 0, "", True) for root in reversed(roots)]
    while stack:
        item, depth, above, is_last = stack.pop()
        if depth > _MAX_INDENTS:
            first, rest = f"{above}[depth {depth}] ", above
        elif depth:
            first, rest = above + (corner if is_last else fork), above + ("   " if is_last else bar)
        else:
            first = rest = ""
        below = children(item)
        yield item, depth, first, rest + (bar if below else "   ")
        stack.extend((child, depth + 1, rest, not place) for place, child in enumerate(reversed(below)))


def clock(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def dollars(usd: float | None) -> str:
    if usd is None:
        return "unknown"
    return "<$0.0001" if 0 < usd < 0.0001 else f"${usd:,.{2 if usd >= 10 else 4}f}"


def age(seconds: float) -> str:
    """Short, for a column."""
    for unit, size in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f}{unit}"
    return f"{seconds:.1f}s" if seconds < 10 else f"{seconds:.0f}s"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def headline(report: str | None) -> str:
    """An error report without its traceback, which follows a blank line."""
    return (report or "").partition("\n\n")[0]
