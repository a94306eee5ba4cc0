"""Serve /metrics and /healthz."""

from __future__ import annotations

import dataclasses
import json
import socket
import socketserver
import sys
import threading
from typing import Any, Self
from urllib.parse import parse_qsl, urlsplit

from prometheus_client import CollectorRegistry, MetricsHandler

from bulkheads import BulkheadsError

from .health import check_health
from .metrics import NodeCollector
from .probe import Target

MAX_CONNECTIONS = 16
_HEALTH_OPTIONS = ("timeout_s", "max_wait_s", "max_down_s")
_LONGEST_CHECK_S = 60


class MetricsServer:
    """Serves from its own threads until it is closed, or its `with` block ends. Port 0 takes a free one."""

    def __init__(self, node: Target, port: int, host: str = "127.0.0.1") -> None:
        registry = CollectorRegistry()
        registry.register(NodeCollector(node))
        try:
            self._server = _Server(host, port, node, registry)
        except (OSError, OverflowError, UnicodeError) as error:
            raise BulkheadsError(
                f"Metrics cannot be served on port {port} of {host!r:.80}: {error}. Choose another."
            ) from None
        address, self.port = self._server.socket.getsockname()[:2]
        self.url = f"http://[{address}]:{self.port}" if ":" in address else f"http://{address}:{self.port}"
        serve = self._server.serve_forever
        threading.Thread(target=serve, args=[0.1], name="bulkheads-metrics", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, node: Target, registry: CollectorRegistry) -> None:
        self.node = node
        self.registry = registry
        self._places = threading.Semaphore(MAX_CONNECTIONS)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._places.acquire(blocking=False)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._places.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # a scraper that hangs up is no news
            super().handle_error(request, client_address)


class _Handler(MetricsHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        if url.path == "/metrics":
            self.registry = self.server.registry
            super().do_GET()
        elif url.path == "/healthz":
            try:
                health = check_health(self.server.node, **_health_options(url.query))
            except ValueError as error:
                self._answer(400, {"error": str(error)})
            else:
                self._answer(200 if health else 503, dataclasses.asdict(health))
        else:
            self._answer(404, {"error": "There are only /metrics and /healthz."})

    def _answer(self, status: int, value: object) -> None:
        body = f"{json.dumps(value)}\n".encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def _health_options(query: str) -> dict[str, Any]:
    options = {}
    for key, text in parse_qsl(query, keep_blank_values=True):
        if key not in _HEALTH_OPTIONS:
            raise ValueError(f"{key!r:.80} is not an option. There are {', '.join(_HEALTH_OPTIONS)}.")
        try:
            options[key] = float(text)
        except ValueError:
            raise ValueError(f"{key}={text!r:.80} must be a number of seconds.") from None
        if key != "max_wait_s" and options[key] > _LONGEST_CHECK_S:
            raise ValueError(f"{key} may be {_LONGEST_CHECK_S} at most.")
    return options
