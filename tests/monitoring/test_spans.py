"""Spans, as a loopback OTLP receiver decodes them."""

import os
import subprocess
import sys

import pytest
import support.actors.monitoring
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from support import kill, until
from support.actors.agents import Analyst
from support.actors.monitoring import Desk, Receiver, attributes

from bulkheads import Bookmark, BulkheadsError, Child, InvalidMessage, Supervisor, handler, start
from bulkheads.agents.testing import ModelServer, say, use
from bulkheads.monitoring import SpanExport, export

pytestmark = pytest.mark.sdk

no_ambient_settings = support.actors.monitoring.no_ambient_settings
ERROR = 2
SECRET = "s3cret-payload"


class Reader(Analyst):
    @handler
    def run(self, text: str) -> str:
        return self.ask(text)


def caller(flags="01"):
    trace_id, span_id = os.urandom(16).hex(), os.urandom(8).hex()
    return trace_id, span_id, f"00-{trace_id}-{span_id}-{flags}"


def edges(spans, **known):
    """Each span's name after its parent's."""
    names = {span.span_id.hex(): span.name for span in spans}
    assert len(names) == len(spans)
    names |= {span_id: name for name, span_id in known.items()} | {"": ""}
    return sorted((names[span.parent_span_id.hex()], span.name) for span in spans)


@pytest.fixture(scope="module")
def model():
    with ModelServer() as server, server.sealed():
        yield server


@pytest.fixture(scope="module")
def node(tmp_path_factory, model, no_ambient_settings):
    children = [
        Child("front", Desk, retry_backoff_s=0.001),
        Child("back", Desk, subscribe=["news.*"]),
        Child("rooms", Desk, keyed=True),
    ]
    with start(Supervisor("root", children), state_dir=tmp_path_factory.mktemp("spans")) as node:
        yield node


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def exported(node, receiver):
    with SpanExport(node, receiver.open().url):
        yield receiver


def test_a_trace_joins_the_callers_span_to_a_model_call(node, model, exported):
    node.start_child("root", Child("agent", Reader, args={"price": {"input": 1, "output": 5}}))
    model.script = [use("read_file", path=SECRET), say(SECRET)]
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"{exported.url}/v1/traces")))
    with provider.get_tracer("shop").start_as_current_span("checkout") as span:
        assert node.ref("front").call("order", SECRET) == SECRET
    provider.shutdown()
    node.terminate_child("agent")
    node.delete_child("agent")

    spans = exported.trace(f"{span.context.trace_id:032x}", 7)
    chat = f"chat {model.requests[0].model}"
    assert edges(spans) == [
        ("", "checkout"),
        ("agent run", chat),
        ("agent run", chat),
        ("agent run", "execute_tool read_file"),
        ("checkout", "front order"),
        ("front order", "agent run"),
        ("front order", "back echo"),
    ]
    named = {span.name: span for span in spans}
    call, task, order = named[chat], named["agent run"], named["front order"]
    assert order.start_time_unix_nano < task.start_time_unix_nano < call.start_time_unix_nano
    assert call.start_time_unix_nano < call.end_time_unix_nano < order.end_time_unix_nano
    assert attributes(call)["gen_ai.agent.name"] == "agent"
    assert "gen_ai.usage.cache_write.input_tokens" in attributes(call)
    assert attributes(call)["gen_ai.usage.input_tokens"] > 0 < attributes(call)["bulkheads.cost_usd"]
    assert attributes(order)["messaging.system"] == "bulkheads"
    assert attributes(order)["bulkheads.wait_s"] > 0
    assert not any(SECRET.encode() in body for _, _, body in exported.requests)


@pytest.mark.parametrize("has_caller", [True, False])
def test_copies_results_and_forwards_hang_from_their_causes(node, exported, has_caller):
    _, span_id, traceparent = caller()
    root = exported.span(node.ref("front").send("spread", traceparent=traceparent if has_caller else None))
    spans = exported.trace(root.trace_id.hex(), 6)
    assert edges(spans, caller=span_id) == sorted(
        [
            ("caller" if has_caller else "", "front spread"),
            ("front spread", "publish news.today"),
            ("publish news.today", "back echo"),
            ("front spread", "back where"),
            ("back where", "front result"),
            ("front spread", "rooms echo"),
        ]
    )
    (where,) = [span for span in spans if span.name == "back where"]
    told = node.result(attributes(where)["messaging.message.id"])
    assert told == f"00-{where.trace_id.hex()}-{where.span_id.hex()}-01"


def test_a_handlers_own_span_stands_between_its_message_and_what_it_sends(node, exported):
    reply = node.ref("front").submit("own_span")
    above, own = reply.result(30).split()
    message = exported.span(reply.message_id)
    assert above == message.span_id.hex()
    spans = exported.trace(message.trace_id.hex(), 2)
    assert edges(spans, own=own) == [("", "front own_span"), ("own", "back echo")]


def test_attempts_are_events_without_the_errors_text(node, exported):
    span = exported.span(node.ref("front").send("stumble", SECRET))
    assert [event.name for event in span.events] == ["attempt failed", "handler started"]
    assert attributes(span.events[0])["bulkheads.reason"] == "crashed"
    assert (attributes(span)["bulkheads.attempts"], span.status.code) == (2, 0)
    assert not any(SECRET.encode() in body for _, _, body in exported.requests)


def test_a_retried_dead_letter_is_a_new_span_under_the_failed_one(node, exported, tmp_path):
    message_id = node.ref("front").send("need", str(tmp_path / SECRET))
    failed = exported.span(message_id)
    assert (failed.status.code, failed.status.message) == (ERROR, "rejected")
    (tmp_path / SECRET).touch()
    node.retry_dead_letter(message_id)
    spans = exported.trace(failed.trace_id.hex(), 4)
    _, retried = exported.of(message_id)
    assert (retried.parent_span_id, retried.status.code) == (failed.span_id, 0)
    queries = [span for span in spans if span.name == "query orders"]
    assert [span.parent_span_id for span in queries] == [failed.span_id, retried.span_id]
    assert attributes(queries[0]) == {"bulkheads.record.rows": 3}
    assert not any(SECRET.encode() in body for _, _, body in exported.requests)


def test_a_trace_stays_whole_across_a_kill_of_the_supervisor(node, exported, tmp_path):
    trace_id, span_id, traceparent = caller()
    reply = node.ref("front").submit("relay", str(tmp_path / "gate"), traceparent=traceparent)
    exported.trace(trace_id, 1)
    kill(old := node.pid)
    until(lambda: node.pid != old)
    (tmp_path / "gate").touch()
    reply.result(30)
    assert edges(exported.trace(trace_id, 4), caller=span_id) == [
        ("caller", "front relay"),
        ("front relay", "back echo"),
        ("front relay", "back echo"),
        ("front relay", "back where"),
    ]


def test_nothing_under_an_unsampled_span_is_exported(node, exported):
    trace_id, _, traceparent = caller("00")
    node.ref("front").call("spread", traceparent=traceparent)
    assert node.ref("front").call("where", traceparent=traceparent).endswith("-00")
    node.drain()
    exported.span(node.ref("front").send("echo", 1))
    assert exported.trace(trace_id, 0) == []


def test_the_usual_variables_choose_the_receiver_and_sample_whole_traces(node, receiver, monkeypatch):
    for name, value in {
        "EXPORTER_OTLP_ENDPOINT": receiver.open().url,
        "EXPORTER_OTLP_HEADERS": "x-team=blue",
        "SERVICE_NAME": "shop",
        "TRACES_SAMPLER": "parentbased_traceidratio",
        "TRACES_SAMPLER_ARG": "0.5",
    }.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    with SpanExport(node):
        roots = [node.ref("front").send("spread") for _ in range(40)]
        node.drain()
        receiver.span(node.ref("front").send("echo", 1, traceparent=caller()[2]))
    traces = [attributes(span).get("messaging.message.conversation_id") for span in receiver.spans]
    assert {traces.count(root) for root in roots} == {0, 6}
    path, headers, _ = receiver.requests[0]
    assert (path, headers["x-team"], receiver.resource["service.name"]) == ("/v1/traces", "blue", "shop")


def test_a_receiver_that_is_down_harms_nothing_and_gets_each_span_later(node, receiver, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.5")
    front = node.ref("front")
    with SpanExport(node, receiver.url):
        ids = [front.send("echo", number) for number in range(3)]
        until(lambda: "does not take spans" in caplog.text)
        assert front.call("echo", 7) == 7
    with SpanExport(node, receiver.open().url):
        receiver.span(ids[-1])
    with SpanExport(node, receiver.url):
        receiver.span(front.send("echo", 8))
    assert [len(receiver.of(message_id)) for message_id in ids] == [1, 1, 1]


def test_a_batch_that_is_always_refused_does_not_hold_up_the_rest(node, receiver, monkeypatch):
    monkeypatch.setattr(export, "_REFUSALS", 2)
    SpanExport(node, receiver.open().url).close(30)
    with SpanExport(node, receiver.url) as running:
        receiver.status = 400
        refused = node.ref("front").send("echo", 1)
        until(lambda: running.dropped_messages == 1)
        receiver.status = 200
        receiver.span(node.ref("front").send("echo", 2))
    assert receiver.of(refused) == []


def test_an_export_that_is_far_behind_drops_the_oldest_and_says_so(node, receiver, caplog):
    node.drain()
    SpanExport(node, receiver.open().url).close(30)
    ids = []
    for number in range(30):
        (reply := node.ref("front").submit("echo", number)).result(30)
        ids.append(reply.message_id)
    with SpanExport(node, receiver.url, max_lag=20) as running:
        receiver.span(ids[-1])
    assert [len(receiver.of(message_id)) for message_id in ids] == [0] * 20 + [1] * 10
    assert running.dropped_messages == 20
    assert "dropped 20 messages" in caplog.text


def test_pages_give_each_finished_message_once_and_count_the_pruned(run):
    node = run(Child("front", Desk), retention_mb=1)

    def read(bookmark):
        ids, skipped = [], 0
        while (page := node.history.finished(bookmark)).bookmark != bookmark:
            ids += [message.id for message in page.messages]
            bookmark, skipped = page.bookmark, skipped + page.skipped
        return ids, skipped, bookmark

    sent = [node.ref("front").send("echo", None) for _ in range(5000)]
    node.drain()
    ids, skipped, bookmark = read(Bookmark())
    assert (ids, skipped) == (sent, 0)
    assert read(Bookmark(10**9, 10**9))[0] == sent
    for _ in range(100):
        node.ref("front").call("echo", "x" * 50_000)
    ids, skipped, _ = until(lambda: (found := read(bookmark))[1] and found)
    assert len(ids) + skipped == 100


def test_a_timer_is_not_reset_by_the_span_that_sets_it_again(node):
    tracer, times = TracerProvider(shutdown_on_exit=False).get_tracer("shop"), set()
    for _ in range(2):
        with tracer.start_as_current_span("deploy"):
            timer = node.ref("front").every(3600, "where")
        node.flush()
        times.add(until(node.history.timers)[0].next_at)
    assert node.cancel(timer)
    assert len(times) == 1


def test_bad_input_is_refused(node, exported, tmp_path):
    for traceparent in ("", "00-" + "0" * 32 + "-" + "1" * 16 + "-01", caller()[2] + "\n", 7):
        with pytest.raises(InvalidMessage, match="00-TRACE-SPAN-FLAGS"):
            node.ref("front").send("where", traceparent=traceparent)
    with pytest.raises(ValueError, match="receiver's URL"):
        SpanExport(node, "app.toml")
    with pytest.raises(BulkheadsError, match="already"):
        SpanExport(node, exported.url)
    with pytest.raises(BulkheadsError, match="Check the state directory"):
        SpanExport(tmp_path / "missing", exported.url)


def test_sending_loads_no_monitoring_library_and_a_missing_one_is_named(node):
    script = """
import sys, bulkheads, bulkheads.monitoring
with bulkheads.connect(sys.argv[1]) as node:
    assert node.ref("front").call("where") and bulkheads.monitoring.check_health(node)
assert not {"opentelemetry", "prometheus_client"} & sys.modules.keys()
sys.modules["opentelemetry"] = None
from bulkheads.monitoring import SpanExport
"""
    done = subprocess.run([sys.executable, "-c", script, node.state_dir], capture_output=True, text=True)
    assert "-m pip install 'opentelemetry-" in done.stderr.splitlines()[-1]
