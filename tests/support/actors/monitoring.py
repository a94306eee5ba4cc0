"""The actors that the tests of monitoring run, and a loopback OTLP receiver."""

import gzip
import http.server
import os
import threading
import urllib.error
import urllib.request
from typing import Any

import pytest

from bulkheads import Actor, Child, Reject, Result, handler
from support import until, wait_for_file


class Desk(Actor):
    def __init__(self, broken_if: str = "") -> None:
        if broken_if and os.path.exists(broken_if):
            raise RuntimeError("no database")

    @handler
    def echo(self, value: Any) -> Any:
        return value

    @handler
    def hold(self, path: str) -> None:
        wait_for_file(path)

    @handler
    def reject(self, why: str) -> None:
        raise Reject(why)

    @handler
    def stumble(self, why: str) -> None:
        if self.ctx.message.attempt == 1:
            raise ValueError(why)

    @handler
    def need(self, path: str) -> None:
        self.ctx.record("query", "orders", rows=3, text=path)
        if not os.path.exists(path):
            raise Reject(path)

    @handler
    def order(self, text: str) -> str:
        self.ctx.ref("back").send("echo", text)
        return self.ctx.ref("agent").call("run", text)

    @handler
    def relay(self, path: str) -> None:
        self.ctx.ref("back").call("echo", path)
        wait_for_file(path)
        self.ctx.ref("back").send("where")

    @handler
    def spread(self) -> None:
        self.ctx.publish("news.today", "echo", 1)
        self.ctx.ref("back").send("where", reply_to="front")
        self.ctx.forward("rooms/a", "echo", 2)

    @handler
    def result(self, result: Result) -> None: ...

    @handler
    def where(self) -> str:
        return self.ctx.message.traceparent

    @handler
    def own_span(self) -> str:
        from opentelemetry.propagate import extract
        from opentelemetry.sdk.trace import TracerProvider

        context = extract({"traceparent": self.ctx.message.traceparent})
        with TracerProvider().get_tracer("desk").start_as_current_span("own", context) as span:
            self.ctx.ref("back").send("echo", 1)
        return f"{span.parent.span_id:016x} {span.context.span_id:016x}"

    @handler
    def borrow(self, path: str) -> None:
        self.ctx.spawn(Child(f"helper-{self.ctx.message.id}", Desk), now=True).call("hold", path)

    @handler
    def spend(self, details: dict[str, Any]) -> None:
        self.ctx.record("model", details.pop("model"), **details)


@pytest.fixture(autouse=True, scope="module")
def no_ambient_settings():
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("OTEL_", "WATCHDOG_")) or name in ("TRACEPARENT", "NOTIFY_SOCKET"):
                patch.delenv(name)
        yield


def get(url):
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def attributes(item):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in item.attributes}


class Receiver(http.server.ThreadingHTTPServer):
    """It holds its port from the start, but refuses connections until `open`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self.server_bind()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.spans, self.requests, self.resource = [], [], {}
        self.status = 200
        self._is_open = False

    def open(self):
        self.server_activate()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        self._is_open = True
        return self

    def __exit__(self, *_):
        if self._is_open:
            self.shutdown()
        self.server_close()

    def of(self, message_id):
        return [span for span in self.spans if attributes(span).get("messaging.message.id") == message_id]

    def span(self, message_id):
        return until(lambda: self.of(message_id))[0]

    def trace(self, trace_id, count):
        def found():
            return [span for span in self.spans if span.trace_id.hex() == trace_id]

        until(lambda: len(found()) >= count)
        return found()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

        body, status = self.rfile.read(int(self.headers["Content-Length"])), self.server.status
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        self.server.requests.append((self.path, self.headers, body))
        for group in ExportTraceServiceRequest.FromString(body).resource_spans if status == 200 else ():
            self.server.resource = attributes(group.resource)
            self.server.spans += [span for scope in group.scope_spans for span in scope.spans]
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
