"""The host's side of logging: tell actors its levels, and give their records to its handlers."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec

from ...protocols import control_frames
from ...protocols.control_frames import OUTPUT_LOGGER, wire_text
from ...protocols.records import LogEntry
from ...runtime.logs import filters
from ...runtime.logs.lines import LineSplitter
from ...runtime.logs.writer import LogWriter
from ...runtime.worker import log_capture
from ..server.logs import entry_of

_Note = control_frames.Log | control_frames.LogRecords

_FAIR_SHARE = 64 * 1024
_MAX_QUEUED = 16 * 2**20
_MAX_NAMED_DROPS = 100
_NOTICE_S = 1.0
_FLUSH_S = 5.0
_STUCK_S = 1.0


def _current_setup(state_dir: Path, variables: set[str]) -> control_frames.LogSetup:
    loggers = log_capture.loggers()
    floor = logging.root.manager.disable + 1
    levels = {
        wire_text(logger.name): max(logger.level, floor)
        for logger in loggers
        if logger.level or logger is logging.root
    }
    handlers = {filters.describe_handler(logger, each) for logger in loggers for each in logger.handlers}
    output: Literal["terminal", "records", "none"] = "terminal"
    if (printed := _nearest(OUTPUT_LOGGER)).name == OUTPUT_LOGGER and printed.handlers:
        output = "records" if printed.isEnabledFor(logging.INFO) else "none"
    return control_frames.LogSetup(os.fsencode(state_dir), levels, handlers, output, variables)


class LogHandler(logging.Handler):
    """Keeps the host's own records in a node's log, beside those of its actors."""

    def __init__(self, state_dir: str | os.PathLike[str], level: int | str = logging.NOTSET) -> None:
        super().__init__(level)
        self._logbook = LogWriter(Path(state_dir).absolute())

    def emit(self, record: logging.LogRecord) -> None:
        if threading.current_thread().name == HostLog.THREAD_NAME:
            return  # it came from the node, which has kept it
        parts = [log_capture.message_of(record), log_capture.traceback_of(record)]
        text, name = wire_text("\n".join(filter(None, parts))), wire_text(record.name)
        self._logbook.keep([LogEntry(record.created, "", os.getpid(), "node", text, record.levelno, name)])


class HostLog:
    """Handlers run in a thread of their own, so one that blocks holds up nothing but records.

    A writer with more than its share waiting goes to the back queue until it has none left there. The front
    queue is served first. So each writer's records stay in order, and a flood delays only floods.
    """

    THREAD_NAME = "bulkheads-log"

    def __init__(self, state_dir: Path) -> None:
        self._variables = filters.context_variables()
        self.setup = _current_setup(state_dir, {wire_text(variable.name) for variable in self._variables})
        self._logbook = LogWriter(state_dir)
        self._printed = LineSplitter()
        self._changed = threading.Condition()
        self._front, self._back = _Queue(), _Queue()
        self._dropped: Counter[str] = Counter()
        self._notice_at = 0.0
        self._busy_since: float | None = None
        self._closed = False
        threading.Thread(target=self._run, name=self.THREAD_NAME, daemon=True).start()

    def put(self, note: _Note) -> None:
        if isinstance(note, control_frames.Log):
            note.at = time.time()
        with self._changed:
            writer = _writer(note)
            is_ahead = writer in self._back.shares or self._front.shares[writer] > _FAIR_SHARE
            queue = self._back if is_ahead else self._front
            if queue.weight < _MAX_QUEUED and (isinstance(note, control_frames.Log) or note.body):
                queue.push(note)
            else:
                is_named = note.actor in self._dropped or len(self._dropped) < _MAX_NAMED_DROPS
                self._dropped[note.actor if is_named else ""] += getattr(note, "count", 1)
            self._changed.notify_all()

    def say(self, level: int, text: str, *, keep: bool) -> None:
        """A record of the host's own. `keep` it only if the state directory is known to be this node's."""
        note = control_frames.Log(level, wire_text(text), "")
        if keep:
            self._logbook.keep([entry_of(note)])
        self.put(note)

    def hear(self, data: bytes, pid: int) -> None:
        """What the supervisor process or a fork server has printed. No data is the end of it."""
        if (text := self._printed.feed(data) if data else self._printed.rest(final=True)) is not None:
            self._logbook.keep([LogEntry(time.time(), "", pid, "stderr", text)])
            record = control_frames.LogRecord(
                time.time(), logging.INFO, f"{OUTPUT_LOGGER}.stderr", text, pid=pid
            )
            self.put(
                control_frames.LogRecords(
                    "", msgspec.json.encode([record]), text.count("\n") + 1, printed=True
                )
            )

    def flush(self, timeout_s: float = _FLUSH_S) -> None:
        """Wait for what is queued to be handled, unless a handler is stuck."""
        deadline = time.monotonic() + timeout_s
        with self._changed:
            self._notice_at = 0.0
            self._changed.notify_all()
            while self._busy_since or self._front.notes or self._back.notes or self._dropped:
                now = time.monotonic()
                if (left_s := min(deadline, (self._busy_since or now) + _STUCK_S) - now) <= 0:
                    return
                self._changed.wait(left_s)

    def close(self) -> None:
        with self._changed:
            self._closed = True
        self.flush()

    def _run(self) -> None:
        while note := self._next():
            with contextlib.suppress(msgspec.DecodeError, RecursionError):
                for fields, extra in _unpack(note):
                    self._busy_since = time.monotonic()
                    with contextlib.suppress(Exception, SystemExit):  # a filter's fault, or a handler's
                        contextvars.copy_context().run(self._handle_in_context, fields, extra)

    def _handle_in_context(self, fields: control_frames.LogRecord, extra: dict[str, Any]) -> None:
        for variable in self._variables if fields.context else ():
            if variable.name in fields.context:
                variable.set(fields.context[variable.name])
        _handle(fields, extra)

    def _next(self) -> _Note | None:
        with self._changed:
            self._busy_since = None
            self._changed.notify_all()
            while True:
                now = time.monotonic()
                if self._dropped and (now >= self._notice_at or self._closed):
                    self._busy_since, self._notice_at = now, now + _NOTICE_S * (len(self._dropped) == 1)
                    return _notice(*self._dropped.popitem())
                if self._front.notes or self._back.notes:
                    self._busy_since = now
                    return (self._front if self._front.notes else self._back).pop()
                if self._closed:
                    return None
                self._changed.wait(self._notice_at - now if self._dropped else None)


class _Queue:
    def __init__(self) -> None:
        self.notes: deque[_Note] = deque()
        self.shares: Counter[object] = Counter()
        self.weight = 0

    def push(self, note: _Note) -> None:
        self.notes.append(note)
        self.shares[_writer(note)] += note.weight
        self.weight += note.weight

    def pop(self) -> _Note:
        note = self.notes.popleft()
        self.weight -= note.weight
        self.shares[writer := _writer(note)] -= note.weight
        if not self.shares[writer]:
            del self.shares[writer]
        return note


def _writer(note: _Note) -> object:
    return type(note), note.actor


def _notice(actor: str, count: int) -> control_frames.Log:
    whose = f" of {actor!r}" if actor else ""
    text = (
        f"Dropped {count:,} log records{whose} on their way to this process's handlers, which could not "
        "keep up. Log less, or read them with `bulkheads logs`."
    )
    return control_frames.Log(logging.WARNING, text, actor, at=time.time())


def _unpack(note: _Note) -> Iterator[tuple[control_frames.LogRecord, dict[str, Any]]]:
    if isinstance(note, control_frames.Log):
        fields = control_frames.LogRecord(note.at, note.level, "bulkheads", note.text, pid=os.getpid())
        yield fields, {"actor": note.actor, "trace_id": note.trace_id, "message_id": note.message_id}
        return
    for fields in msgspec.json.decode(note.body, type=list[control_frames.LogRecord]):
        extra = {key: value for key, value in fields.extra.items() if key not in log_capture.OWN_FIELDS}
        extra.update(actor=note.actor, trace_id=fields.trace_id, message_id=fields.message_id)
        extra.update(
            (key, fields.relabelled[key]) for key in control_frames.RELABELLED if key in fields.relabelled
        )
        for text in fields.text.split("\n") if note.printed else [fields.text]:
            yield msgspec.structs.replace(fields, text=text), extra


def _nearest(name: str) -> logging.Logger:
    """`getLogger` would keep a logger for each name that an actor ever used."""
    while name:
        if isinstance(logger := logging.root.manager.loggerDict.get(name), logging.Logger):
            return logger
        name = name.rpartition(".")[0]
    return logging.root


def _handle(fields: control_frames.LogRecord, extra: dict[str, Any]) -> None:
    logger = _nearest(fields.logger)
    if fields.level < max(logger.getEffectiveLevel(), logging.root.manager.disable + 1):
        return
    is_made = fields.verdicts and filters.describe_factory() in fields.verdicts
    record = (logging.LogRecord if is_made else logging.getLogRecordFactory())(
        fields.logger, fields.level, fields.file, fields.line, fields.text, (), None, fields.function, None
    )
    record.msg = fields.event or record.msg
    record.relativeCreated += (fields.at - record.created) * 1000
    record.created, record.msecs = fields.at, float(int(fields.at % 1 * 1000))
    record.exc_text, record.stack_info = fields.traceback or None, fields.stack or None
    record.process, record.threadName = fields.pid, fields.thread or record.threadName
    vars(record).update(extra)
    if logger.name != fields.logger:  # an ancestor's filters do not apply
        _call_handlers(logger, record, fields.verdicts)
    elif not logger.disabled and (passed := _filter(filters.filters_of(logger), record, fields.verdicts)):
        _call_handlers(logger, passed, fields.verdicts)


def _call_handlers(logger: logging.Logger, record: logging.LogRecord, verdicts: dict[str, bool]) -> None:
    """As the logger's own method, but without the filters that the actor has run."""
    handlers = (
        [(owner, each) for owner in filters.chain(logger) for each in owner.handlers] if verdicts else []
    )
    by_handler = [filters.filters_of(owner, handler) for owner, handler in handlers]
    if all(verdicts.keys().isdisjoint(own) for own in by_handler):
        logger.callHandlers(record)
        return
    for (_, handler), own in zip(handlers, by_handler, strict=True):
        if record.levelno < handler.level:
            continue
        if verdicts.keys().isdisjoint(own):
            handler.handle(record)
        elif passed := _filter(own, record, verdicts):
            with handler.lock or contextlib.nullcontext():
                handler.emit(passed)


def _filter(
    named: dict[str, Any], record: logging.LogRecord, verdicts: dict[str, bool]
) -> logging.LogRecord | None:
    for name, each in named.items():
        if name not in verdicts and (passed := filters.apply(each, record)):
            record = passed
        elif not verdicts.get(name):
            return None
    return record
