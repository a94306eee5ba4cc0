"""Supervised Python actors, each in its own OS process, with no message lost."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .protocols.cluster import Cluster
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
        Park,
        Reject,
        ReloadFailed,
        Retry,
        StartFailed,
        StorageFull,
        UnknownActor,
        UnknownMessage,
    )
    from .protocols.instances import register_codec
    from .protocols.records import (
        Activity,
        Approval,
        Attempt,
        DeadLetter,
        Decision,
        Down,
        Event,
        Handling,
        LogEntry,
        Message,
        NodeStatus,
        Replay,
        Result,
        Retried,
        Span,
        Stack,
        Stats,
        Status,
        Timer,
        TraceSummary,
    )
    from .protocols.specs import Child, Sandbox, Supervisor
    from .runtime.actor import Actor
    from .runtime.client.ref import Ref
    from .runtime.client.replies import Reply
    from .runtime.client.stream import Stream
    from .runtime.router import Router
    from .runtime.usercode.handlers import handler, handlers, upgrades
    from .runtime.worker.context import Context
    from .supervisor.host.backups import backup
    from .supervisor.host.check import check
    from .supervisor.host.logs import LogHandler
    from .supervisor.host.node import Node
    from .supervisor.host.start import aconnect, astart, connect, reset_state, start
    from .supervisor.journal.history import History
    from .supervisor.journal.tail import Bookmark, Finished, FinishedPage

__all__ = [
    "Activity",
    "Actor",
    "Approval",
    "Attempt",
    "Bookmark",
    "BulkheadsError",
    "CallFailed",
    "CallTimeout",
    "Child",
    "ChildError",
    "Cluster",
    "Context",
    "DeadLetter",
    "Decision",
    "Down",
    "Event",
    "Finished",
    "FinishedPage",
    "Handling",
    "History",
    "InvalidMessage",
    "InvalidSpec",
    "JournalError",
    "LogEntry",
    "LogHandler",
    "MailboxFull",
    "Message",
    "Node",
    "NodeDown",
    "NodeStatus",
    "Park",
    "Ref",
    "Reject",
    "ReloadFailed",
    "Replay",
    "Reply",
    "Result",
    "Retried",
    "Retry",
    "Router",
    "Sandbox",
    "Span",
    "Stack",
    "StartFailed",
    "Stats",
    "Status",
    "StorageFull",
    "Stream",
    "Supervisor",
    "Timer",
    "TraceSummary",
    "UnknownActor",
    "UnknownMessage",
    "aconnect",
    "astart",
    "backup",
    "check",
    "connect",
    "handler",
    "handlers",
    "register_codec",
    "reset_state",
    "start",
    "upgrades",
]

_HOMES = (
    "protocols.errors",
    "protocols.records",
    "protocols.specs",
    "protocols.instances",
    "runtime.usercode.handlers",
    "runtime.actor",
    "supervisor.journal.history",
    "supervisor.journal.tail",
    "runtime.client.ref",
    "runtime.worker.context",
    "runtime.router",
    "supervisor.host.logs",
    "supervisor.host.check",
    "supervisor.host.node",
    "supervisor.host.start",
    "supervisor.host.backups",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import on first use, lightest module first, so that the node's own processes start quickly."""
        for home in _HOMES if name in __all__ else ():
            if hasattr(module := importlib.import_module(f".{home}", __name__), name):
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
