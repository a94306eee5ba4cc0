"""The HTTP client of a remote MCP server, which notes its outages. The SDK hides statuses and headers."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import AsyncIterator
from typing import Any

import httpx2
from mcp.client.oauth import BearerAuth
from mcp.client.streamable_http import streamable_http_client

from bulkheads import Reject, Retry

from ..backoff import backoff_s, retry_after_s

log = logging.getLogger("bulkheads.agents")

MAX_OUTAGE_S = 3600.0
_MAX_EVENT_BYTES = 100 * 2**20
_REFUSALS = (429, 503)
_PASSING = (408, 502, 504, *_REFUSALS)


class Remote(httpx2.AsyncClient):
    def __init__(self, token: str | None) -> None:
        super().__init__(auth=BearerAuth(token) if token else None, timeout=httpx2.Timeout(30, read=None))
        self.trouble = ""
        """What went wrong with the last request, if that may pass."""
        self.was_refused = False
        """The server did not act on that request."""
        self.has_been_down = False
        self._retry_after_s = self._resume_at = self._down_since = 0.0
        self._failures = 0

    @contextlib.asynccontextmanager
    async def transport(self, url: str) -> AsyncIterator[Any]:
        options: dict[str, Any] = {"max_sse_event_size": _MAX_EVENT_BYTES, "keep_open_on_network_error": True}
        async with self, streamable_http_client(url, http_client=self, **options) as streams:
            yield streams

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        if request.method != "POST":
            return await super().send(request, **options)
        self.trouble, self.was_refused, self._retry_after_s = "", False, 0.0
        try:
            response = await super().send(request, **options)
        except httpx2.TransportError as error:
            self.trouble = type(error).__name__
            self.was_refused = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
            raise
        if response.status_code in _PASSING:
            self.trouble = f"HTTP {response.status_code}"
            self.was_refused = response.status_code in _REFUSALS
            self._retry_after_s = retry_after_s(response.headers)
        return response

    def note_failure(self, why: str) -> None:
        now, self.trouble, self.has_been_down = time.monotonic(), self.trouble or why, True
        self._down_since = self._down_since if self._failures else now
        self._failures += 1
        self._resume_at = now + (wait_s := backoff_s(self._failures, self._retry_after_s))
        log.warning("Its MCP server is unavailable (%s). Trying again in %.1f s.", self.trouble, wait_s)

    def note_success(self) -> None:
        self._failures = 0

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self._resume_at

    def setback(self) -> Retry | Reject:
        """What a handler raises to wait, until the outage has gone on for too long."""
        now, text = time.monotonic(), f"its MCP server is unavailable ({self.trouble})"
        if now - self._down_since > MAX_OUTAGE_S:
            return Reject(f"{text}, and has been for over an hour", reason="no_mcp_server")
        return Retry(text, after_s=max(self._resume_at - now, 0), charge=False, reason="waiting")
