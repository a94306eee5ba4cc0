"""What the tree is told about processes, what it asks for, and what it shows."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from ...protocols.specs import Child, Spec

State = Literal["starting", "running", "restarting", "stopping", "stopped"]


class Exit(Enum):
    """How a process ended."""

    NORMAL = auto()
    CRASHED = auto()
    MESSAGE = auto()  # crashed in a handler: the message pays, not max_restarts
    REPLACED = auto()  # killed to cancel its work: comes back alone, free
    LOST = auto()  # died with the fork server: comes back alone, free, in tree order


@dataclass(frozen=True, slots=True)
class StartProcess:
    """Start one process, then report `ready` or `exited`. Ids are never reused."""

    process: str
    spec: Child


@dataclass(frozen=True, slots=True)
class StopProcess:
    """Stop a process, which may still be starting, then report `exited`."""

    process: str


@dataclass(frozen=True, slots=True)
class Listed:
    """A child joined the list. `added` marks the top of what `start_child` was given."""

    spec: Spec
    parent: str | None
    added: bool


@dataclass(frozen=True, slots=True)
class Unlisted:
    """A child left the list. It has no process."""

    name: str


@dataclass(frozen=True, slots=True)
class Changed:
    """The view of this child may have changed."""

    name: str


@dataclass(frozen=True, slots=True)
class SaveStanding:
    """What to journal so that a new tree leaves this child stopped, or off the list."""

    name: str
    standing: Literal["stopped", "removed"] | None


@dataclass(frozen=True, slots=True)
class TreeEvent:
    """For the event feed: "restarted", "escalated", "shut_down" or "start_failed"."""

    kind: str
    name: str
    text: str


@dataclass(frozen=True, slots=True)
class Done:
    """The one answer to an operation. `reason` is None if it succeeded."""

    token: object
    reason: str | None
    text: str


@dataclass(frozen=True, slots=True)
class Booted:
    """Boot has finished."""


@dataclass(frozen=True, slots=True)
class Ended:
    """The root is gone, and every process has exited."""

    why: str
    clean: bool


Command = (
    StartProcess
    | StopProcess
    | Listed
    | Unlisted
    | Changed
    | SaveStanding
    | TreeEvent
    | Done
    | Booted
    | Ended
)


@dataclass(frozen=True, slots=True)
class View:
    """A listed child. `is_stopped` means down or going down, with no start pending or expected."""

    spec: Spec
    parent: str | None
    state: State
    restarts: int
    last_error: str | None
    is_stopped: bool
    next_try_at: float | None = field(default=None, compare=False)
    """No `Changed` announces it."""
