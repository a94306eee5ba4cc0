"""What crosses the two pipes: host to supervisor process, and supervisor process to fork server."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from .envelope import Failure
from .specs import Settings

OUTPUT_LOGGER = "bulkheads.output"
"""If the host gives this logger a handler, what actors print goes there and not to the terminal."""

RELABELLED = ("name", "levelname", "trace_id", "message_id")
"""A filter may change these for the host's handlers, but not for the choice of logger or for the log."""

_RECORD_WEIGHT = 200
_Label = Annotated[str, Meta(max_length=300)]


class ControlFrame(Struct, tag=True, array_like=True):
    pass


class Imports(Struct, array_like=True):
    """How to find the user's code as the host would. Paths are bytes, since they need not be text."""

    path: list[bytes]
    argv: list[bytes]
    files: dict[str, bytes]
    """Where modules were loaded from, for those that `path` does not lead to."""


class Release(Struct, array_like=True):
    """Where one generation of the user's code lies."""

    imports: Imports
    cwd: bytes
    home: bytes
    """The folder of the TOML file, or of the main script."""
    links: dict[bytes, bytes]
    """The links by which the host reached those, each with where it led."""


class Code(Struct, array_like=True):
    """The user's modules as they were at one moment."""

    files: dict[str, bytes] = {}
    """Where each module was found."""
    compiled: dict[bytes, bytes] = {}
    """The marshalled code of each file."""


class LogSetup(Struct, array_like=True):
    """The host's logging as of `start`."""

    state_dir: bytes = b""
    levels: dict[str, int] = {}
    handlers: set[str] = set()
    """Descriptions of the host's handlers. An actor's copy of one would repeat each record."""
    output: Literal["terminal", "records", "none"] = "terminal"
    """Where what actors print goes, besides the log."""
    variables: set[str] = set()
    """The names of the host's context variables."""


class LogRecord(Struct, array_like=True):
    """What an actor logged, on its own word. It travels as JSON, so `extra` can hold only plain data."""

    at: float
    level: Annotated[int, Meta(ge=0, lt=2**31)]
    logger: _Label
    text: str
    traceback: str = ""
    stack: str = ""
    trace_id: _Label | None = None
    message_id: _Label | None = None
    file: str = ""
    line: int = 0
    function: str = ""
    pid: int = 0
    thread: str = ""
    extra: dict[str, Any] = {}
    verdicts: dict[str, bool] = {}
    """Of the filters and the record factory that the actor has run, which the host must not run again."""
    relabelled: dict[str, Any] = {}
    """Those of `RELABELLED` that a filter has changed."""
    context: dict[str, Any] = {}
    """The values of the context variables that the host has too."""
    event: dict[str, Any] = {}
    """The message, if it was a dict."""
    key: Annotated[str, Meta(pattern=r"^[\w.@:+=,~%-]*\Z", max_length=255)] = ""
    """Escaped. Only a process that keys share gives it."""


class LogRecords(ControlFrame):
    """From a fork server to the host. `body` is a list of `LogRecord`, or empty if `count` were dropped."""

    actor: str
    body: bytes
    count: int
    printed: bool = False
    """Each line of the text is a record."""

    @property
    def weight(self) -> int:
        return len(self.body) + _RECORD_WEIGHT * self.count


# Between the host and the supervisor process.


class Boot(ControlFrame):
    node_id: str
    tree: bytes
    settings: Settings
    release: Release
    state_dir: bytes
    socket_dir: bytes
    temporary: bool
    host_pid: int
    recovering: bool
    config: bytes | None = None
    """The TOML file that the tree came from."""
    logs: LogSetup = field(default_factory=LogSetup)


class Close(ControlFrame):
    pass


class Up(ControlFrame):
    pass


class Reloaded(ControlFrame):
    """The tree that a new supervisor process is to run from now on."""

    tree: bytes
    release: Release | None = None


class SupervisorHeartbeat(ControlFrame):
    """The supervisor process's heartbeat."""


class Log(ControlFrame):
    level: int
    text: str
    actor: str
    trace_id: str | None = None
    message_id: str | None = None
    at: float = 0.0
    """When the host heard of it."""

    @property
    def weight(self) -> int:
        return len(self.text) + len(self.actor) + _RECORD_WEIGHT


class Stopping(ControlFrame):
    """The root has ended or is ending. If `final`, the supervisor process is not to be replaced."""

    why: str
    clean: bool
    final: bool = True


# Between the supervisor process and the fork server.


class Preload(ControlFrame):
    imports: Imports
    modules: list[str]
    endpoint: bytes
    open_files: int
    generation: int = 0
    logs: LogSetup = field(default_factory=LogSetup)
    runs_user_code: bool = False
    """It serves the start method "fork", and so imports `modules` itself, and not only their libraries."""
    timeout_s: float = 60
    """For the survey of each of `modules`."""


class Fork(ControlFrame):
    process: str
    spec: bytes
    actor: str = ""
    """Its address, which labels what it prints and logs."""
    state_dir: bytes = b""


class Kill(ControlFrame):
    process: str
    with_stack: bool
    clean_up_s: float = 0.0
    """If set, an exception is raised in its handler first, which has this long to unwind."""


class Signal(ControlFrame):
    process: str
    name: str


class Probe(ControlFrame):
    """Asks for `Idle`, if the process is in no handler."""

    process: str


class Dump(ControlFrame):
    """Asks for one `Dumped`, which comes within a few seconds. The process is not disturbed."""

    process: str


class Dumped(ControlFrame):
    process: str
    stack: str
    problem: str = ""
    """Why `stack` is empty, as a sentence."""


class Idle(ControlFrame):
    process: str


class Loaded(ControlFrame):
    generation: int = 0


class Deferred(ControlFrame):
    """Its `Fork` was heard, and waits for imports."""

    process: str


class Forked(ControlFrame):
    process: str
    pid: int


class Frozen(ControlFrame):
    process: str
    frozen: bool


class Exited(ControlFrame):
    """The process and all its subprocesses are gone. `code` is negative for a signal."""

    process: str
    code: int
    cursor: int = 0
    """Twice the ordinal of the last message begun, plus one if its handler had not returned."""
    stack: str = ""
    stderr: str = ""
    cause: Failure | None = None


ToSupervisor = Boot | Close
ToHost = Up | SupervisorHeartbeat | Reloaded | Log | LogRecords | Stopping
ToForkServer = Preload | Fork | Kill | Signal | Probe | Dump
FromForkServer = Loaded | Deferred | Forked | Frozen | Idle | Dumped | Exited
ForkServerNote = FromForkServer | LogRecords
"""Records pass the core by."""


def wire_text(text: str, limit: int = 16_000) -> str:
    """Text that a frame can carry: bounded, keeping both ends, and without lone surrogates."""
    if len(text) > limit:
        gap = f"\n[... {len(text) - limit:,} characters left out ...]\n"
        text = text[: limit // 2] + gap + text[-limit // 2 :]
    return text.encode("utf-8", "backslashreplace").decode()


RECORD = b"\x01"
"""Begins the packet of a `LogRecord`, on an actor's socket to its fork server."""
MAX_PACKET_BYTES = 65_536
