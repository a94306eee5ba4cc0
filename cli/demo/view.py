"""What the demo prints. Names and words come from the user's files, so they are never markup."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator

from rich.console import Console, Group
from rich.filesize import decimal
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from ..common import safe
from .pipeline import STAGES, TOP, Catalogue
from .runs import Fault, Scene

_PAST = {"kill": "killed", "freeze": "froze", "segfault": "segfaulted"}
_STATES = {"kill": "killed", "freeze": "frozen", "segfault": "segfaulted"}
_COLOURS = {"kill": "red", "freeze": "cyan", "segfault": "magenta"}


@contextlib.contextmanager
def watch(console: Console) -> Iterator[Callable[[Scene], None]]:
    """A live tree on a terminal, and otherwise a line for each recovery."""
    if console.is_interactive:
        with Live(console=console, auto_refresh=False) as live:
            yield lambda scene: live.update(_draw(scene), refresh=True)
        return
    told = 0

    def tell(scene: Scene) -> None:
        nonlocal told
        for fault in scene.faults[told:]:
            if fault.heir:
                console.print(
                    _describe(fault) + f"  [{scene.indexed:,}/{scene.total:,} files]", soft_wrap=True
                )
                told += 1

    yield tell


def _draw(scene: Scene) -> Group:
    tree = Table(box=None, header_style="dim", padding=(0, 1, 0, 2))
    for heading, width in (("demo", 9), ("state", 10), ("pids", 15)):
        tree.add_column(heading, min_width=width, no_wrap=True)
    for heading in ("queued", "handled", "restarts"):
        tree.add_column(heading, justify="right")
    for name in STAGES:
        status = scene.tree[name]
        state = Text(status.state, "green" if status.state == "running" else "yellow")
        for fault in scene.faults:
            if fault.name == name and not fault.heir:
                state = Text(_STATES[fault.kind], f"bold reverse {_COLOURS[fault.kind]}")
        pids = " ".join(map(str, status.pids))
        counts = (f"{count:,}" for count in (status.queued + status.running, status.handled, status.restarts))
        tree.add_row(f"{'└' if name == STAGES[-1] else '├'}─ {name}", state, pids, *counts)
    bar = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    bar.add_row(
        ProgressBar(scene.total, scene.indexed, width=44), f"{scene.indexed:,} of {scene.total:,} files"
    )
    return Group(tree, bar, *([""] if scene.faults else []), *map(_describe, scene.faults))


def _describe(fault: Fault) -> Text:
    line = Text.assemble("  ", (f"{_PAST[fault.kind]:<11}", _COLOURS[fault.kind]), f"{fault.name:<7}")
    if not fault.heir:
        return line.append(f"pid {fault.pid} ...", "dim")
    line.append(f"pid {fault.pid} -> {fault.heir}  ", "dim")
    return line.append(f"back in {fault.recovery_s * 1000:,.0f} ms", "green")


def findings(catalogue: Catalogue) -> Iterator[Text]:
    keywords = sorted(
        catalogue.keywords.items(), key=lambda item: (-item[1].files, -item[1].best[0], item[0])
    )
    imports = sorted(catalogue.imports.items(), key=lambda item: (-item[1], item[0]))
    yield from _section(
        "Keywords, and the file that uses each most",
        (f"{word:<16} {files(found.files):>11}  {found.best[1]}" for word, found in keywords[:TOP]),
    )
    yield from _section(
        "Most imported", (f"{module:<16} {files(count):>11}" for module, count in imports[:5])
    )
    yield from _section("Largest", (f"{decimal(size):>10}  {name}" for size, name in catalogue.largest[:3]))


def _section(title: str, rows: Iterable[str]) -> Iterator[Text]:
    if lines := [Text(f"  {safe(row)}") for row in rows]:
        yield from (Text(), Text(title, "bold"), *lines)


def files(count: int) -> str:
    return f"{count:,} file{'' if count == 1 else 's'}"


def summary(catalogue: Catalogue) -> str:
    return (
        f"{files(catalogue.files)}, {catalogue.lines:,} lines, {len(catalogue.keywords):,} keywords, "
        f"checksum {catalogue.checksum:012x}"
    )
