"""In an actor, send what is logged to the fork server.

A record is one packet, written before the logging call returns. So it survives any death, and threads,
forks and signal handlers need no lock.

This wraps `Logger.callHandlers`. A handler on the root logger would turn the user's
`basicConfig(filename=...)` into a no-op, and `dictConfig` would remove it. It wraps
`StreamHandler.emit` too, since a console handler may get its records from a queue or a buffer.
"""

from __future__ import annotations

import contextlib
import contextvars
import json
import logging
import os
import sys
import traceback
from typing import Any
from uuid import UUID

import msgspec

from ...protocols.addresses import SLASH
from ...protocols.class_paths import MAIN_ALIAS
from ...protocols.control_frames import MAX_PACKET_BYTES, RECORD, RELABELLED, LogRecord, LogSetup, wire_text
from ..logs import filters
from ..logs.writer import short_name
from .invocation import current_key, open_work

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
_handle = logging.Logger.handle
_emit = logging.StreamHandler.emit


def loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(logger for logger in named if isinstance(logger, logging.Logger))]


class _Sender:
    def __init__(self) -> None:
        self.setup = LogSetup()
        self.fd = -1
        self.actor = ""
        self.pid = 0
        self._unsent: logging.LogRecord | None = None

    def emit(self, handler: Any, record: logging.LogRecord) -> None:
        if not (self.fd >= 0 and _is_console(handler) and self._was_sent(record)):
            _emit(handler, record)

    def _was_sent(self, record: logging.LogRecord) -> bool:
        """A queue may have copied it since, so this goes by what it holds."""
        if record is self._unsent or getattr(record, "actor", None) != self._name():
            return False
        chain = list(filters.chain(logging.getLogger(record.name)))
        return chain[-1] is logging.root and record.levelno >= self._level(chain)

    def handle(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        if self.fd >= 0:
            vars(record).update(self._labels())  # before the logger's filters, which the host will not run
        _handle(logger, record)

    def _name(self) -> str:
        return short_name(address) if (address := current_key.get()) else self.actor

    def _labels(self) -> dict[str, Any]:
        # A pool's worker has a copy of the handler that forked it, which may have ended long ago.
        work = open_work() if os.getpid() == self.pid else None
        trace_id, message_id = (work.envelope.trace_id, work.envelope.id) if work else (None, None)
        return {"actor": self._name(), "trace_id": trace_id, "message_id": message_id}

    def call_handlers(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        if self.fd < 0 or not self._deliver(logger, record):
            _call_handlers(logger, record)

    def _deliver(self, logger: logging.Logger, record: logging.LogRecord) -> bool:
        if not hasattr(record, "actor"):  # it did not come through `handle`
            vars(record).update(self._labels())
        chain = list(filters.chain(logger))
        if chain[-1] is not logging.root:
            return False
        is_sent, name = record.levelno >= self._level(chain), record.name
        if is_sent and not self._send(name, *self._filter(chain, record)):
            self._unsent = record
            return False
        for owner in chain:
            for handler in owner.handlers:
                if record.levelno >= handler.level and not (is_sent and self._would_repeat(owner, handler)):
                    handler.handle(record)
        return True

    def _filter(
        self, chain: list[logging.Logger], record: logging.LogRecord
    ) -> tuple[logging.LogRecord, dict[str, bool]]:
        """Run the filters of each handler whose twin in the host will write the record."""
        verdicts = dict.fromkeys(filters.filters_of(chain[0]), True)
        if logging.getLogRecordFactory() is not logging.LogRecord:
            verdicts[filters.describe_factory()] = True
        for owner in chain:
            for handler in owner.handlers:
                if handler.filters and record.levelno >= handler.level and self._has_twin(owner, handler):
                    for name, each in filters.filters_of(owner, handler).items():
                        passed = filters.apply(each, record)
                        verdicts[name] = passed is not None
                        if passed is None:
                            break
                        record = passed
        return record, verdicts

    def _level(self, chain: list[logging.Logger]) -> int:
        levels = self.setup.levels
        return next((levels[logger.name] for logger in chain if logger.name in levels), logging.WARNING)

    def _would_repeat(self, logger: logging.Logger, handler: logging.Handler) -> bool:
        return _is_console(handler) or self._has_twin(logger, handler)

    def _has_twin(self, logger: logging.Logger, handler: logging.Handler) -> bool:
        return filters.describe_handler(logger, handler) in self.setup.handlers

    def _send(self, name: str, record: logging.LogRecord, verdicts: dict[str, bool]) -> bool:
        labels = self._labels() | {"name": name, "levelname": logging.getLevelName(record.levelno)}
        try:
            os.write(self.fd, _packet(record, labels, verdicts, _context(self.setup.variables)))
        except (OSError, ValueError, TypeError, RecursionError):
            return False
        return True


_sender = _Sender()


def adopt(setup: LogSetup) -> None:
    _sender.setup = setup
    # So that `getLogger(__name__)` in the main script is the logger that the host has set up.
    logging.root.manager.loggerDict[MAIN_ALIAS] = logging.getLogger("__main__")
    lower_levels()
    if logging.Logger.callHandlers is _call_handlers:
        logging.Logger.callHandlers = lambda self, record: _sender.call_handlers(self, record)  # type: ignore[method-assign]
        logging.Logger.handle = lambda self, record: _sender.handle(self, record)  # type: ignore[method-assign]
        logging.StreamHandler.emit = lambda self, record: _sender.emit(self, record)  # type: ignore[method-assign]


def lower_levels() -> None:
    """Let through what the host's levels do. Call it after the user's imports, which may have set levels."""
    for name, level in _sender.setup.levels.items():
        logger = logging.getLogger(name)
        if not logger.level or level < logger.level:
            logger.setLevel(level)


def begin(fd: int, actor: str) -> None:
    _sender.fd, _sender.actor, _sender.pid = fd, actor, os.getpid()


def _is_console(handler: logging.Handler) -> bool:
    stream = getattr(handler, "stream", None)
    return stream is not None and stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)


def _context(names: set[str]) -> dict[str, object]:
    """Only what arrives as its own kind, since a filter would trip over the text of an object."""
    return {
        variable.name: _plain(str(value) if isinstance(value, UUID) else value)
        for variable, value in contextvars.copy_context().items()
        if variable.name in names and isinstance(value, str | UUID | int | float | list | tuple | dict)
    }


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


def _packet(
    record: logging.LogRecord, labels: dict[str, Any], verdicts: dict[str, bool], context: dict[str, object]
) -> bytes:
    text, trace, fields = message_of(record), traceback_of(record), vars(record)
    event = _event_of(record)
    if "exception" in event and "exception" not in record.msg:
        trace = trace or str(event["exception"])
    extra = {
        wire_text(str(key), 200): _plain(value)
        for key, value in list(fields.items())
        if key not in OWN_FIELDS
    }
    relabelled = {key: _plain(fields.get(key)) for key in RELABELLED if fields.get(key) != labels[key]}
    for limit in _TEXT_LIMITS:
        packet = RECORD + msgspec.json.encode(
            LogRecord(
                record.created,
                int(record.levelno),
                wire_text(str(labels["name"]), 200),
                wire_text(text, limit),
                wire_text(trace, limit),
                wire_text(record.stack_info or "", limit),
                labels["trace_id"],
                labels["message_id"],
                wire_text(str(record.pathname), 1000),
                record.lineno or 0,
                wire_text(record.funcName or "", 200),
                os.getpid(),
                wire_text(record.threadName or "", 200),
                extra if limit > _TEXT_LIMITS[-1] else {},
                verdicts,
                relabelled,
                context if limit > _TEXT_LIMITS[-1] else {},
                {key: _plain(value, limit) for key, value in event.items()}
                if limit > _TEXT_LIMITS[-1]
                else event and {"event": wire_text(text, limit)},
                labels["actor"].partition(SLASH)[2] if current_key.get() else "",
            )
        )
        if len(packet) <= MAX_PACKET_BYTES:
            break
    return packet


def _event_of(record: logging.LogRecord) -> dict[str, object]:
    """A dict that is logged for a formatter to render, as structlog and JSON formatters have it."""
    if not isinstance(record.msg, dict) or record.args:
        return {}
    event = {wire_text(str(key), 200): value for key, value in record.msg.items()}
    # In structlog, a formatter turns the one key into the other. The host's has no exception to go by.
    given = event.pop("exc_info") if event.get("exc_info") else None
    error = sys.exception() if given is True else given[1] if isinstance(given, tuple) else given
    if isinstance(error, BaseException):
        event["exception"] = "".join(traceback.format_exception(error)).rstrip("\n")
    return event


def _plain(value: object, limit: int = _FIELD_CHARS) -> object:
    """As JSON if it can be, and else as text."""
    with contextlib.suppress(Exception):
        if value is None or isinstance(value, bool | int | float | list | tuple | dict):
            body = json.dumps(value, default=str, allow_nan=False, ensure_ascii=False).encode()
            if len(body) <= limit:
                return msgspec.Raw(body)
    try:
        return wire_text(str(value), limit)
    except Exception:
        return f"<{type(value).__name__}>"
