"""What crosses the two pipes: host to supervisor process, and supervisor process to fork server."""

from __future__ import annotations

from msgspec import Struct

from .envelope import Failure
from .specs import Settings


class Note(Struct, tag=True, array_like=True):
    pass


class Imports(Struct, array_like=True):
    """How to find the user's code as the host would. Paths are bytes, since they need not be text."""

    path: list[bytes]
    argv: list[bytes]
    files: dict[str, bytes]
    """Where modules were loaded from, for those that `path` does not lead to."""


# Between the host and the supervisor process.


class Boot(Note):
    node_id: str
    tree: bytes
    settings: Settings
    imports: Imports
    state_dir: bytes
    socket_dir: bytes
    temporary: bool
    host_pid: int
    recovering: bool
    config: bytes | None = None
    """The TOML file that the tree came from."""


class Close(Note):
    pass


class Up(Note):
    pass


class Reloaded(Note):
    """The tree that a new supervisor process is to run from now on."""

    tree: bytes


class Log(Note):
    level: int
    text: str
    actor: str


class Ending(Note):
    """The root has ended or is ending. If `final`, the supervisor process is not to be replaced."""

    why: str
    clean: bool
    final: bool = True


# Between the supervisor process and the fork server.


class Preload(Note):
    imports: Imports
    modules: list[str]
    endpoint: bytes
    open_files: int
    generation: int = 0


class Fork(Note):
    process: str
    spec: bytes


class Kill(Note):
    process: str
    with_stack: bool


class Signal(Note):
    process: str
    name: str


class Probe(Note):
    """Asks for `Idle`, if the process is in no handler."""

    process: str


class Idle(Note):
    process: str


class Loaded(Note):
    generation: int = 0


class Forked(Note):
    process: str
    pid: int


class Frozen(Note):
    process: str
    frozen: bool


class Exited(Note):
    """The process and all its subprocesses are gone. `code` is negative for a signal."""

    process: str
    code: int
    cursor: int = 0
    """Twice the ordinal of the last message begun, plus one if its handler had not returned."""
    stack: str = ""
    stderr: str = ""
    cause: Failure | None = None


ToSupervisor = Boot | Close
ToHost = Up | Reloaded | Log | Ending
ToForkServer = Preload | Fork | Kill | Signal | Probe
FromForkServer = Loaded | Forked | Frozen | Idle | Exited


def wire_text(text: str, limit: int = 16_000) -> str:
    """Text that a frame can carry: bounded, keeping both ends, and without lone surrogates."""
    if len(text) > limit:
        gap = f"\n[... {len(text) - limit:,} characters left out ...]\n"
        text = text[: limit // 2] + gap + text[-limit // 2 :]
    return text.encode("utf-8", "backslashreplace").decode()
