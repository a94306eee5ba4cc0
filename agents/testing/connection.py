"""HTTP on the loopback interface, and the ways in which it can go wrong."""

from __future__ import annotations

import json
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from secrets import token_hex
from socketserver import ThreadingTCPServer
from time import monotonic
from typing import Any

from .replies import Response
from .request import Json
from .wire import Wire

MAX_BODY_BYTES = 32 * 2**20
PING_EVERY_S = 0.05


class HttpListener(ThreadingTCPServer):
    """Not an `HTTPServer`, which looks up the host's name when it binds and can take seconds over it."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, port: int, answer: Callable[[HttpConnection], None]) -> None:
        super().__init__(("127.0.0.1", port), HttpConnection)
        self.answer = answer
        self._sockets: set[socket.socket] = set()
        self._thread = threading.Thread(
            target=self.serve_forever, args=(0.05,), name="model-server", daemon=True
        )
        self._thread.start()

    def process_request(self, request: Any, client_address: Any) -> None:
        self._sockets.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        self._sockets.discard(request)
        super().shutdown_request(request)

    def close(self) -> None:
        """Hang up on everyone, which also wakes the threads that stall or wait for a next request."""
        self.shutdown()
        self._thread.join()
        self.server_close()
        for client in self._sockets.copy():
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)


class HttpConnection(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: HttpListener

    def handle(self) -> None:
        with suppress(OSError):  # Tests kill their clients.
            super().handle()

    def do_POST(self) -> None:
        self.server.answer(self)

    do_GET = do_POST

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def read_body(self) -> bytes | None:
        """None if it is too large. It is read even then, or the client would see a reset and no 413."""
        declared = self.headers.get("content-length", "")
        if not declared.isdecimal():
            self.close_connection = True
            return b""
        body, left = b"", int(declared)
        while left:
            if not (body := self.rfile.read(size := min(left, MAX_BODY_BYTES))) or len(body) < size:
                raise ConnectionResetError("The client left in the middle of its request.")
            left -= size
        return body if int(declared) <= MAX_BODY_BYTES else None

    def send_whole(self, status: int, body: Json | bytes, headers: dict[str, str] | None = None) -> None:
        request_id = f"req_{token_hex(12)}"
        if isinstance(body, dict):
            body = json.dumps(body if status == 200 else body | {"request_id": request_id}).encode()
        self._begin(status, {"content-length": str(len(body)), "request-id": request_id} | (headers or {}))
        self.wfile.write(body)

    def send_all_but_last(self, wire: Wire, streamed: bool) -> bytes:
        """Write a whole reply but for its last chunk, which is returned for `end`."""
        data = json.dumps(wire.whole).encode()
        *chunks, last = wire.events if streamed else (data[:-1], data[-1:])
        self._begin_chunks(streamed)
        self._write(*chunks)
        return last

    def end(self, *chunks: bytes) -> None:
        self._write(*chunks, b"")

    def send_broken(self, reply: Response, wire: Wire, streamed: bool) -> None:
        if streamed:
            opening, ping, half = wire.events[0], wire.ping, b"".join(wire.events[: wire.half])
        else:
            data = json.dumps(wire.whole).encode()
            opening, ping, half = b" ", b" ", data[: len(data) // 2]
        self._begin_chunks(streamed)
        match reply.breakage:
            case "error_event":
                self.end(half, wire.failure)
            case "early_end":
                self.end(half)
            case "empty_body":
                self.end()
            case "dropped":
                self._write(half)
                self.close_connection = True
            case "stalled":
                self._write(half)
                self.is_gone(within_s=reply.stall_s)
                self.close_connection = True
            case "pings":
                self._write(opening)
                until_s = monotonic() + reply.stall_s
                while monotonic() < until_s and not self.is_gone(within_s=PING_EVERY_S):
                    self._write(ping)
                self.close_connection = True

    def is_gone(self, within_s: float = 0.0) -> bool:
        """Whether the client has hung up. A write does not tell: the first one after it still succeeds."""
        self.connection.settimeout(within_s)
        try:
            return not self.connection.recv(1, socket.MSG_PEEK)
        except (BlockingIOError, TimeoutError):
            return False
        except OSError:
            return True
        finally:
            self.connection.settimeout(None)

    def _begin_chunks(self, streamed: bool) -> None:
        headers = {"transfer-encoding": "chunked", "request-id": f"req_{token_hex(12)}"}
        self._begin(200, headers | ({"content-type": "text/event-stream"} if streamed else {}))

    def _begin(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        if self.close_connection:  # or the client may send its next request before it notices
            self.send_header("connection", "close")
        for name, value in ({"content-type": "application/json"} | headers).items():
            self.send_header(name, value)
        self.end_headers()

    def _write(self, *chunks: bytes) -> None:
        self.wfile.write(b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks))
