"""The logging of `bulkheads run`: text or JSON on standard error, and its own records in the node's log."""

from __future__ import annotations

import contextlib
import datetime
import logging
from pathlib import Path

import click

from bulkheads import BulkheadsError, History, LogHandler

from .jsonio import to_json
from .text import safe

DIRECTORY = "node.logs"

_OUTPUT_LOGGER = "bulkheads.output"
_LAST_LINES = 200
_LAST_CHARS = 2**16
_NOT_EXTRA = {*vars(logging.makeLogRecord({})), "message", "asctime", "actor", "trace_id", "message_id"}

level_option = click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error", "critical"], case_sensitive=False),
    default="info",
    help="The lowest level that is logged.  [default: info]",
)
format_option = click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    help="With json, each record and each line that an actor prints is an object.  [default: text]",
)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        actor = getattr(record, "actor", None)
        source = (
            "" if record.name == "bulkheads" else f"{actor} {record.name}: " if actor else f"{record.name}: "
        )
        return f"{self.formatTime(record)} {record.levelname} {source}{record.message}"

    def format(self, record: logging.LogRecord) -> str:
        # Further lines are indented, so that an error's text cannot pass for an entry of its own.
        return safe(super().format(record), multiline=True).replace("\n", "\n    ")


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created, datetime.UTC)
        traceback = self.formatException(record.exc_info) if record.exc_info else record.exc_text
        return to_json(
            {
                "time": time.isoformat(timespec="milliseconds"),
                "level": record.levelname,
                "logger": record.name,
                "message": record.getMessage(),
                **{key: getattr(record, key, None) or None for key in ("actor", "trace_id", "message_id")},
                "pid": record.process,
                "traceback": traceback or record.stack_info,
                "extra": {key: value for key, value in vars(record).items() if key not in _NOT_EXTRA},
            }
        )


def configure(level: str, log_format: str, *, detach: bool) -> None:
    """Call it before the node starts, which is when actors learn the levels."""
    if detach and log_format == "json":
        raise click.UsageError("A detached node prints nothing. Read its log with `bulkheads logs --json`.")
    handler = logging.NullHandler() if detach else logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(level=level.upper(), handlers=[handler])
    if detach or log_format == "json":
        printed = logging.getLogger(_OUTPUT_LOGGER)
        printed.addHandler(logging.NullHandler())
        printed.setLevel(logging.CRITICAL if detach else logging.INFO)


def keep_own_records(state_dir: Path) -> None:
    """Only once the node is up, since one that is refused must leave the owner's log alone."""
    logging.root.addHandler(LogHandler(state_dir))


def said_since(state_dir: Path, began_at: float) -> str:
    """What a node that failed to start printed and its actors logged. Its own records repeat the cause."""
    with contextlib.suppress(BulkheadsError, OSError):
        entries = History(state_dir).logs(lines=_LAST_LINES)
        return "\n".join(e.text for e in entries if e.at >= began_at and e.stream != "node")[-_LAST_CHARS:]
    return ""
