"""Supervised Python actors, each in its own OS process, with no message lost."""

from .protocols.errors import (
    BulkheadsError,
    CallFailed,
    CallTimeout,
    ChildError,
    InvalidMessage,
    InvalidSpec,
    JournalError,
    MailboxFull,
    NodeDown,
    Reject,
    Retry,
    StartFailed,
    StorageFull,
    UnknownActor,
    UnknownMessage,
)
from .protocols.records import (
    Attempt,
    DeadLetter,
    Down,
    Event,
    Message,
    Replay,
    Result,
    Span,
    Stats,
    Status,
    Timer,
    TraceSummary,
)
from .protocols.specs import Child, Supervisor
from .runtime.actor import Actor, handler, upgrades
from .runtime.context import Context
from .runtime.ref import Ref, Reply
from .runtime.router import Router
from .supervisor.entry import aconnect, astart, check, connect, reset_state, start
from .supervisor.journal.history import History
from .supervisor.node import Node

__all__ = [
    "Actor",
    "Attempt",
    "BulkheadsError",
    "CallFailed",
    "CallTimeout",
    "Child",
    "ChildError",
    "Context",
    "DeadLetter",
    "Down",
    "Event",
    "History",
    "InvalidMessage",
    "InvalidSpec",
    "JournalError",
    "MailboxFull",
    "Message",
    "Node",
    "NodeDown",
    "Ref",
    "Reject",
    "Replay",
    "Reply",
    "Result",
    "Retry",
    "Router",
    "Span",
    "StartFailed",
    "Stats",
    "Status",
    "StorageFull",
    "Supervisor",
    "Timer",
    "TraceSummary",
    "UnknownActor",
    "UnknownMessage",
    "aconnect",
    "astart",
    "check",
    "connect",
    "handler",
    "reset_state",
    "start",
    "upgrades",
]
