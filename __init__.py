"""Supervised Python actors, each in its own OS process, with no message lost."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .protocols.cluster import Cluster as Cluster
    from .protocols.errors import (
        BulkheadsError as BulkheadsError,
        CallFailed as CallFailed,
        CallTimeout as CallTimeout,
        ChildError as ChildError,
        InvalidMessage as InvalidMessage,
        InvalidSpec as InvalidSpec,
        JournalError as JournalError,
        MailboxFull as MailboxFull,
        NodeDown as NodeDown,
        Park as Park,
        Reject as Reject,
        ReloadFailed as ReloadFailed,
        Retry as Retry,
        StartFailed as StartFailed,
        StorageFull as StorageFull,
        UnknownActor as UnknownActor,
        UnknownMessage as UnknownMessage,
    )
    from .protocols.instances import register_codec as register_codec
    from .protocols.records import (
        Activity as Activity,
        Approval as Approval,
        Attempt as Attempt,
        DeadLetter as DeadLetter,
        Decision as Decision,
        Down as Down,
        Event as Event,
        Handling as Handling,
        LogEntry as LogEntry,
        Match as Match,
        Message as Message,
        MessageInfo as MessageInfo,
        NodeStatus as NodeStatus,
        Progress as Progress,
        Replay as Replay,
        Result as Result,
        Retried as Retried,
        Span as Span,
        Stack as Stack,
        Stats as Stats,
        Status as Status,
        Timer as Timer,
        TraceSummary as TraceSummary,
        TranscriptEntry as TranscriptEntry,
    )
    from .protocols.specs import (
        Child as Child,
        Sandbox as Sandbox,
        Schedule as Schedule,
        Supervisor as Supervisor,
    )
    from .runtime.actor import Actor as Actor
    from .runtime.client.ref import Ref as Ref
    from .runtime.client.replies import Reply as Reply
    from .runtime.client.stream import Stream as Stream
    from .runtime.router import Router as Router
    from .runtime.usercode.handlers import handler as handler, handlers as handlers, upgrades as upgrades
    from .runtime.usercode.middleware import middleware as middleware
    from .runtime.worker.context import Context as Context
    from .supervisor.host.backups import backup as backup
    from .supervisor.host.check import check as check
    from .supervisor.host.logs import LogHandler as LogHandler
    from .supervisor.host.node import Node as Node
    from .supervisor.host.start import (
        aconnect as aconnect,
        astart as astart,
        connect as connect,
        reset_state as reset_state,
        start as start,
    )
    from .supervisor.journal.history import History as History
    from .supervisor.journal.tail import (
        Bookmark as Bookmark,
        Finished as Finished,
        FinishedPage as FinishedPage,
    )

__version__ = "0.2.0"

_NAMES = {
    "protocols.cluster": "Cluster",
    "protocols.errors": "BulkheadsError CallFailed CallTimeout ChildError InvalidMessage InvalidSpec "
    "JournalError MailboxFull NodeDown Park Reject ReloadFailed Retry StartFailed "
    "StorageFull UnknownActor UnknownMessage",
    "protocols.instances": "register_codec",
    "protocols.records": "Activity Approval Attempt DeadLetter Decision Down Event Handling LogEntry "
    "Match Message MessageInfo NodeStatus Progress Replay Result Retried Span Stack Stats Status Timer "
    "TraceSummary TranscriptEntry",
    "protocols.specs": "Child Sandbox Schedule Supervisor",
    "runtime.actor": "Actor",
    "runtime.client.ref": "Ref",
    "runtime.client.replies": "Reply",
    "runtime.client.stream": "Stream",
    "runtime.router": "Router",
    "runtime.usercode.handlers": "handler handlers upgrades",
    "runtime.usercode.middleware": "middleware",
    "runtime.worker.context": "Context",
    "supervisor.host.backups": "backup",
    "supervisor.host.check": "check",
    "supervisor.host.logs": "LogHandler",
    "supervisor.host.node": "Node",
    "supervisor.host.start": "aconnect astart connect reset_state start",
    "supervisor.journal.history": "History",
    "supervisor.journal.tail": "Bookmark Finished FinishedPage",
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        """Import on first use, so that the node's own processes start quickly."""
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals().setdefault(
            name, getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
        )

    def __dir__() -> list[str]:
        return __all__
