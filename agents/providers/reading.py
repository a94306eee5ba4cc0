"""A response as it comes: its events, whether it has stalled, and whether it is a reply at all."""

from __future__ import annotations

import contextlib
import re
import socket
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx2
import msgspec

from .. import cancelling
from ..errors import ProviderRefused
from .failures import ProviderUnavailable

DONE = {"type": "[DONE]"}
"""The last event of a stream of Chat Completions."""

_BLANK_LINE = re.compile(rb"\r?\n\r?\n")


class Events:
    """Splits a stream of server-sent events, and keeps the bytes of each."""

    def __init__(self) -> None:
        self._rest = bytearray()

    def feed(self, chunk: bytes) -> Iterator[tuple[bytes, Any]]:
        """Each event's data is decoded, or None if it has none."""
        start = max(0, len(self._rest) - 3)
        self._rest += chunk
        while end := _BLANK_LINE.search(self._rest, start):
            raw, start = bytes(self._rest[: end.end()]), 0
            del self._rest[: end.end()]
            data = b"\n".join(line[5:] for line in raw.splitlines() if line.startswith(b"data:")).strip()
            yield raw, DONE if data == b"[DONE]" else msgspec.json.decode(data) if data else None


class StallWatch(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """It stands in a response's byte stream. A timeout is for each read, so pings could go on for ever."""

    def __init__(self, silence_s: float, patience_s: float) -> None:
        self.timeout = httpx2.Timeout(silence_s, connect=min(silence_s, 10))
        self.patience_s = patience_s

    def begin(self, response: httpx2.Response) -> bool:
        """True if the body may be one whole reply, from a server that ignores `stream`."""
        if (kind := response.headers.get("content-type", "")).startswith("text/html"):
            raise not_a_reply(f"a web page ({kind:.40})")
        self._bytes: Any = response.stream
        response.stream = self
        self.note_progress()
        return kind.startswith("application/json")

    def note_progress(self) -> None:
        self._heard_at = time.monotonic()

    def _checked(self, chunk: bytes) -> bytes:
        if time.monotonic() - self._heard_at > self.patience_s:
            raise httpx2.ReadTimeout(f"only pings came for {self.patience_s:g} s")
        return chunk

    def __iter__(self) -> Iterator[bytes]:
        return map(self._checked, self._bytes)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._bytes:
            yield self._checked(chunk)

    def close(self) -> None:
        self._bytes.close()

    async def aclose(self) -> None:
        await self._bytes.aclose()


def not_a_reply(what: str = "JSON, but not a message") -> ProviderRefused:
    return ProviderRefused(f"the reply is {what}. Check base_url.", reason="provider_error")


def ended_early() -> ProviderUnavailable:
    return ProviderUnavailable("the stream ended before the reply did")


@contextlib.contextmanager
def until_cancelled(response: httpx2.Response) -> Iterator[None]:
    def hang_up() -> None:
        """To close it would not wake the thread that reads."""
        if network := response.extensions.get("network_stream"):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(network.get_extra_info("socket"), socket.SHUT_RDWR)

    try:
        with cancelling.waking(hang_up):
            yield
    except Exception:
        cancelling.check()
        raise


MALFORMED = (ValueError, LookupError, AssertionError, RuntimeError, TypeError, AttributeError)


class _OrMalformed:
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if isinstance(error, MALFORMED):
            raise ProviderUnavailable(f"the stream was malformed: {type(error).__name__}") from None


or_malformed = _OrMalformed()
