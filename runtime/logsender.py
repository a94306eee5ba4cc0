"""In an actor, send what is logged to the fork server.

A record is one packet, written before the logging call returns. So it survives any death, and threads,
forks and signal handlers need no lock.

This wraps `Logger.callHandlers`. A handler on the root logger would turn the user's
`basicConfig(filename=...)` into a no-op, and `dictConfig` would remove it.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import sys
import traceback
from collections.abc import Iterator

import msgspec

from ..protocols.pipes import LogSetup, Record, wire_text
from .port import open_work

RECORD = b"\x01"
"""Begins the packet of a record."""
MAX_PACKET_BYTES = 65_536
OWN_FIELDS = frozenset(
    [
        *dir(logging.LogRecord("", 0, "", 0, "", (), None)),
        "message",
        "asctime",
        "actor",
        "trace_id",
        "message_id",
    ]
)
"""The attributes of a `LogRecord` that are not `extra`."""

_TEXT_LIMITS = (16_000, 2000, 400)
_FIELD_CHARS = 4000
_call_handlers = logging.Logger.callHandlers


def loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(logger for logger in named if isinstance(logger, logging.Logger))]


def describe_handler(logger: logging.Logger, handler: logging.Handler) -> str:
    """The same in two processes that have run the same logging configuration."""
    target = getattr(handler, "baseFilename", None) or getattr(getattr(handler, "stream", None), "name", "")
    return ascii((logger.name, type(handler).__qualname__, target))


class _Sender:
    def __init__(self) -> None:
        self.setup = LogSetup()
        self.fd = -1
        self.actor = ""
        self.pid = 0

    def call_handlers(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        if self.fd < 0 or not self._deliver(logger, record):
            _call_handlers(logger, record)

    def _deliver(self, logger: logging.Logger, record: logging.LogRecord) -> bool:
        # A pool's worker has a copy of the handler that forked it, which may have ended long ago.
        work = open_work() if os.getpid() == self.pid else None
        record.actor = self.actor
        record.trace_id = work.envelope.trace_id if work else None
        record.message_id = work.envelope.id if work else None
        chain = list(_chain(logger))
        if chain[-1] is not logging.root:
            return False
        is_sent = record.levelno >= self._level(chain)
        if is_sent and not self._send(record):
            return False
        for owner in chain:
            for handler in owner.handlers:
                if record.levelno >= handler.level and not (is_sent and self._would_repeat(owner, handler)):
                    handler.handle(record)
        return True

    def _level(self, chain: list[logging.Logger]) -> int:
        levels = self.setup.levels
        return next((levels[logger.name] for logger in chain if logger.name in levels), logging.WARNING)

    def _would_repeat(self, logger: logging.Logger, handler: logging.Handler) -> bool:
        stream = getattr(handler, "stream", None)
        if stream is not None and stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            return True
        return describe_handler(logger, handler) in self.setup.handlers

    def _send(self, record: logging.LogRecord) -> bool:
        try:
            os.write(self.fd, _packet(record))
        except (OSError, ValueError, TypeError, RecursionError):
            return False
        return True


_sender = _Sender()


def adopt(setup: LogSetup) -> None:
    """Let through what the host's levels do. Call it again after imports, which may have set levels."""
    _sender.setup = setup
    for name, level in setup.levels.items():
        logger = logging.getLogger(name)
        if not logger.level or level < logger.level:
            logger.setLevel(level)
    if logging.Logger.callHandlers is _call_handlers:
        logging.Logger.callHandlers = lambda self, record: _sender.call_handlers(self, record)  # type: ignore[method-assign]


def begin(fd: int, actor: str) -> None:
    _sender.fd, _sender.actor, _sender.pid = fd, actor, os.getpid()


def _chain(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    while logger:
        yield logger
        logger = logger.parent if logger.propagate else None


def message_of(record: logging.LogRecord) -> str:
    try:
        return record.getMessage()
    except Exception as error:
        template = record.msg if isinstance(record.msg, str) else type(record.msg).__name__
        return f"{template} [could not be formatted: {type(error).__name__}: {error}]"


def traceback_of(record: logging.LogRecord) -> str:
    if record.exc_info and record.exc_info[0]:
        return "".join(traceback.format_exception(*record.exc_info)).rstrip("\n")
    return record.exc_text or ""


def _packet(record: logging.LogRecord) -> bytes:
    text, trace, fields = message_of(record), traceback_of(record), vars(record)
    extra = {
        wire_text(str(key), 200): _plain(value)
        for key, value in list(fields.items())
        if key not in OWN_FIELDS
    }
    for limit in _TEXT_LIMITS:
        packet = RECORD + msgspec.json.encode(
            Record(
                record.created,
                int(record.levelno),
                wire_text(str(record.name), 200),
                wire_text(text, limit),
                wire_text(trace, limit),
                wire_text(record.stack_info or "", limit),
                fields["trace_id"],
                fields["message_id"],
                wire_text(str(record.pathname), 1000),
                record.lineno or 0,
                wire_text(record.funcName or "", 200),
                os.getpid(),
                wire_text(record.threadName or "", 200),
                extra if limit > _TEXT_LIMITS[-1] else {},
            )
        )
        if len(packet) <= MAX_PACKET_BYTES:
            break
    return packet


def _plain(value: object) -> object:
    """As JSON if it can be, and else as text."""
    with contextlib.suppress(Exception):
        if value is None or isinstance(value, bool | int | float | list | tuple | dict):
            body = json.dumps(value, default=str, allow_nan=False, ensure_ascii=False).encode()
            if len(body) <= _FIELD_CHARS:
                return msgspec.Raw(body)
    try:
        return wire_text(str(value), _FIELD_CHARS)
    except Exception:
        return f"<{type(value).__name__}>"
