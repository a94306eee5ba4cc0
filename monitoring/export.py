"""Send a node's finished messages to an OTLP receiver.

Spans are made from the journal, after the fact, so nothing waits for them and no kill loses them.
The bookmark is stored after each page is sent, so a kill may send that page again, with the same ids.
"""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import threading
import time
from typing import Self
from urllib.parse import urlsplit

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from bulkheads import Bookmark, BulkheadsError, FinishedPage, History

from .probe import Target, state_dir_of
from .spans import SpanMaker

log = logging.getLogger("bulkheads")

BOOKMARK_FILE = "node.otlp"
MAX_LAG = 100_000
CLOSE_S = 3.0
_BATCH_SPANS = 512
_IDLE_S = 0.25
_MAX_BACKOFF_S = 30.0
_REFUSALS = 20
"""Tries for one batch, some minutes' worth. A receiver may refuse it for good, and the rest must get by."""
_WARN_EVERY_S = 60.0


class SpanExport:
    """Exports from a thread of its own until it is closed, or its `with` block ends.

    Without `endpoint`, the OTEL_EXPORTER_OTLP_* variables name the receiver. If over `max_lag` messages are
    waiting to be exported, all but the newest half of that are dropped.
    """

    def __init__(self, node: Target, endpoint: str | None = None, *, max_lag: int = MAX_LAG) -> None:
        if type(max_lag) is not int or max_lag < 1:
            raise ValueError(f"max_lag={max_lag!r:.80} must be a whole number, 1 or more.")
        self.exported_spans = 0
        self.dropped_messages = 0
        self._max_lag = max_lag
        self._path = state_dir_of(node) / BOOKMARK_FILE
        self._history = History(self._path.parent)
        self._maker = SpanMaker()
        self._exporter: SpanExporter = OTLPSpanExporter(None if endpoint is None else url_of(endpoint))
        self._closing = threading.Event()
        self._has_given_up = False
        self._is_failing = False
        self._warn_at: dict[str, float] = {}
        self._thread = threading.Thread(target=self._run, name="bulkheads-otlp", daemon=True)
        if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() != "true":
            self._fd = self._take_bookmark()
            self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self, timeout_s: float = CLOSE_S) -> None:
        """Send what has finished, for up to `timeout_s`. The next export in this directory sends the rest."""
        if self._closing.is_set():
            return
        self._closing.set()
        if self._thread.is_alive() and not self._is_failing:
            self._thread.join(timeout_s)
        self._has_given_up = True
        self._exporter.shutdown()
        if self._thread.is_alive():
            self._thread.join(_IDLE_S)  # for it to let go of the bookmark

    def _take_bookmark(self) -> int:
        folder = self._path.parent
        try:
            fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            text = f"Spans cannot be exported from {folder}: {error.strerror}. Check the state directory."
            raise BulkheadsError(text) from None
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            raise BulkheadsError(
                f"Spans are being exported from {folder} already. Close that first."
            ) from None
        return fd

    def _run(self) -> None:
        try:
            stored, failures = self._stored_bookmark(), 0
            while not self._has_given_up:
                is_last, began_s = self._closing.is_set(), time.thread_time()
                try:
                    reached = self._export_page(stored)
                except Exception as error:  # the journal may be missing or full for now
                    self._warn("Spans cannot be exported: %s", error)
                    failures += 1
                    if self._closing.wait(_backoff_s(failures)):
                        return
                    continue
                is_idle, stored, failures = reached == stored, reached, 0
                if is_idle and is_last:
                    return
                # Resting for as long as it has worked leaves the host at least half of the interpreter.
                self._closing.wait(_IDLE_S if is_idle else time.thread_time() - began_s)
        finally:
            fcntl.flock(self._fd, fcntl.LOCK_UN)  # a fork of the host would keep it through a close
            os.close(self._fd)

    def _stored_bookmark(self) -> Bookmark | None:
        words = os.pread(self._fd, 64, 0).split()
        is_sound = len(words) == 2 and all(word.isdigit() for word in words)
        return Bookmark(*map(int, words)) if is_sound else None

    def _export_page(self, stored: Bookmark | None) -> Bookmark | None:
        page = self._history.finished(stored or Bookmark(), max_lag=self._max_lag)
        if page.bookmark == stored or not self._send_page(page):
            return stored
        if stored:  # what ended before the first export was never owed
            self._drop(page.skipped, f"it was over {self._max_lag:,} behind, or retention removed them")
        with contextlib.suppress(OSError):  # on a full disk, the bookmark in memory still holds
            os.pwrite(self._fd, b"%20d %20d\n" % page.bookmark, 0)
        return page.bookmark

    def _send_page(self, page: FinishedPage) -> bool:
        """False if it was closed first."""
        spans = [span for message in page.messages for span in self._maker.spans(message)]
        return all(self._send(spans[at : at + _BATCH_SPANS]) for at in range(0, len(spans), _BATCH_SPANS))

    def _send(self, spans: list[ReadableSpan]) -> bool:
        for failures in range(1, _REFUSALS + 1):
            if self._has_given_up:
                return False
            if self._exporter.export(spans) == SpanExportResult.SUCCESS:
                self.exported_spans += len(spans)
                self._is_failing = False
                return True
            self._is_failing = True
            if not self._closing.is_set():
                self._warn("The OTLP receiver does not take spans. They wait in the journal.")
            if self._closing.wait(_backoff_s(failures)):
                self._has_given_up = True
                return False
        messages = sum("messaging.message.id" in (span.attributes or ()) for span in spans)
        self._drop(messages, f"the receiver did not take them in {_REFUSALS} tries")
        return True

    def _drop(self, messages: int, why: str) -> None:
        if messages:
            self.dropped_messages += messages
            self._warn("The export of spans has dropped %d messages so far: %s.", self.dropped_messages, why)

    def _warn(self, template: str, *values: object) -> None:
        if (now := time.monotonic()) >= self._warn_at.get(template, 0):
            self._warn_at[template] = now + _WARN_EVERY_S
            log.warning(template, *values)


def _backoff_s(failures: int) -> float:
    return float(min(_IDLE_S * 2 ** min(failures - 1, 10), _MAX_BACKOFF_S))


def url_of(endpoint: str) -> str:
    """Where spans go: a URL with no path gets /v1/traces. Raises `ValueError` if it is not a URL."""
    with contextlib.suppress(ValueError):
        url = urlsplit(endpoint)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url._replace(path="/v1/traces").geturl() if url.path in ("", "/") else endpoint
    raise ValueError(f"{endpoint!r:.80} must be an HTTP receiver's URL, such as http://localhost:4318.")
