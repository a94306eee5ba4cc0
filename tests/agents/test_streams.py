"""Replies that are slow or cut off, and remote MCP servers that are busy."""

import contextlib
import http.server
import json
import threading
import time

import pytest
import support.agents
from support.actors.agents import Plain
from support.agents import failure_of

from bulkheads import Child
from bulkheads.agents import McpServer, SimpleAgent, usage
from bulkheads.agents.budget import prices
from bulkheads.agents.providers.anthropic_api import AnthropicProvider
from bulkheads.agents.providers.failures import ProviderUnavailable
from bulkheads.agents.settings import AgentSettings
from bulkheads.agents.testing import broken, use
from bulkheads.protocols import frames
from bulkheads.protocols.envelope import Envelope
from bulkheads.supervisor.core.processes.process import MAX_REPLY_S, Consumer, Process, diagnose

pytestmark = pytest.mark.sdk

harness_rig = support.agents.harness_rig
rig, shared_rig = support.agents.rig, support.agents.shared_rig


@contextlib.contextmanager
def serving(answer):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            with contextlib.suppress(OSError):
                answer(self, json.loads(self.rfile.read(int(self.headers["content-length"]))))

        def do_GET(self):
            self.begin(405)

        def begin(self, status=200, **headers):
            self.send_response(status)
            for name, value in ({"content-type": "text/event-stream"} | headers).items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()

        def event(self, **data):
            self.wfile.write(f"event: {data.get('type', 'message')}\ndata: {json.dumps(data)}\n\n".encode())

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("kind", ["thinking", "text"])
def test_hidden_thinking_may_be_long_and_empty_text_may_not(harness_rig, kind):
    def answer(stream, _):
        used = {"input_tokens": 1, "output_tokens": 1}
        stream.begin()
        stream.event(type="message_start", message={"role": "assistant", "content": [], "usage": used})
        stream.event(
            type="content_block_start", index=0, content_block={"type": kind, kind: "", "signature": ""}
        )
        until = time.monotonic() + 7 * stall_s
        while time.monotonic() < until:
            time.sleep(0.01)
            stream.event(type="ping")
            stream.event(type="content_block_delta", index=0, delta={"type": f"{kind}_delta", kind: ""})
        stream.event(type="content_block_stop", index=0)
        stream.event(type="message_delta", delta={"stop_reason": "end_turn"}, usage=used)
        stream.event(type="message_stop")

    stall_s, request = 0.4, {"model": "m", "max_tokens": 1, "messages": []}
    with serving(answer) as url:
        provider = AnthropicProvider(
            type("Own", (AgentSettings,), {"base_url": url, "api_key_env": "OTHER_KEY"})()
        )
        if kind == "thinking":
            assert provider.send(request, stall_s, None).stop_reason == "end_turn"
        else:
            with pytest.raises(ProviderUnavailable, match="only pings"):
                provider.send(request, stall_s, None)


def test_replies_that_are_cut_off_are_charged_and_tried_only_so_often(harness_rig, monkeypatch):
    monkeypatch.setattr(prices, "_OUTPUT_TOKENS_PER_S", 10**12)
    agent = harness_rig.add(Plain, broken("dropped"), max_tokens=1000, price={"input": 0, "output": 1000})
    assert failure_of(agent.submit("run", "Go.")).reason == "provider_down"
    assert usage(harness_rig.node.history)[agent.name].cost_usd == len(harness_rig.server.requests) == 4


@pytest.mark.parametrize(
    ("limits", "now", "order"),
    [
        ({}, 3_000, None),
        ({}, MAX_REPLY_S + 1, "shutdown"),
        ({"shutdown_s": 6}, 7, "shutdown"),
        ({"handler_timeout_s": 700}, 701, "overdue"),
    ],
)
def test_a_reply_in_flight_puts_off_the_default_limits_and_no_others(limits, now, order):
    process = Process("p", None, spec := Child("a", Plain, **limits), 0, report=frames.Ready({}, {}))
    process.consumers[0] = consumer = Consumer(
        process, None, mail=[Envelope("", "", "", "run", b"", "", "", 0)]
    )
    consumer.note_request(0, has_ended=False)
    process.stop_by = spec.shutdown_s
    process.put_off_limits(now, None)
    assert diagnose(process, now) == order


def test_a_busy_remote_server_is_waited_for_and_its_large_result_arrives(rig):
    schema = {"type": "object", "properties": {"$top": {"type": "integer"}}}
    results = {
        "initialize": {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "s", "version": "1"},
        },
        "tools/list": {"tools": [{"name": "export", "inputSchema": schema}]},
        "tools/call": {"content": [{"type": "text", "text": "x" * 2_000_000}]},
    }
    refusals, seen = {"ping": 503, "tools/call": 429}, []

    def answer(stream, request):
        seen.append((request["method"], time.monotonic(), request.get("params")))
        if status := refusals.pop(request["method"], None if "id" in request else 202):
            stream.begin(status, retry_after="0.7")
            return
        stream.begin()
        stream.event(jsonrpc="2.0", id=request["id"], result=results.get(request["method"], {}))

    def script(request):
        (name,) = request.body["tools"][-1]["input_schema"]["properties"]
        return request.last_text if request.turn else use("far-export", **{name: 3})

    with serving(answer) as url:
        rig.add(McpServer, name="far", url=url, legacy=True)
        assert "has 2,000,000 characters" in rig.add(SimpleAgent, script, mcp=["far"]).call("run", "Go.")
        assert rig.node.status()["far"].restarts == 0
    calls = [place for place, (method, *_) in enumerate(seen) if method == "tools/call"]
    assert [seen[place][2]["arguments"] for place in calls] == [{"$top": 3}] * 2
    assert seen[calls[0] + 1][1] - seen[calls[0]][1] >= 0.7
