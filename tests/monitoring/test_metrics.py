"""Metrics, as the official parser reads them, and the health check."""

import asyncio
import json
import re
import resource
import signal
import sys

import pytest
import support.actors.monitoring
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from support import kill, pid_of, until
from support.actors.monitoring import Desk, get

from bulkheads import BulkheadsError, Child, StorageFull, Supervisor
from bulkheads.monitoring import MetricsServer, NodeCollector, check_health, spending

no_ambient_settings = support.actors.monitoring.no_ambient_settings


def parse(text):
    """Values by the name, less its prefix, and the values of the labels in the order of their names."""
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    found = {
        (s.name.removeprefix("bulkheads_"), *(s.labels[label] for label in sorted(s.labels))): s.value
        for s in samples
    }
    assert len(found) == len(samples)
    return found


def scrape(collector):
    return parse(generate_latest(collector).decode())


def spend(node, **details):
    tokens = {"input_tokens": 10, "output_tokens": 2, "cache_read_tokens": 5, "cache_write_tokens": 1}
    node.ref("a").call(
        "spend", {"model": "m", "agent": "a", "cost_usd": 0.25, "shares": {}} | tokens | details
    )


def test_a_scrape_shows_the_tree_and_its_mail(run, tmp_path):
    node = run(Child("a", Desk, retry_backoff_s=0.001), Child("b", Desk), Child("rooms", Desk, keyed=True))
    registry = CollectorRegistry(auto_describe=True)
    registry.register(NodeCollector(node))
    node.ref("a").call("stumble", "once")
    node.ref("a").send("reject", "no")
    for key in "xyz":
        node.ref("rooms", key).call("echo", 1)
    node.drain()
    node.pause("b")
    node.ref("b").send("echo", 1)
    node.ref("a").send("borrow", str(tmp_path / "gate"))
    until(lambda: any(status.helper and status.running for status in node.status().values()))
    text = generate_latest(registry).decode()
    (tmp_path / "gate").touch()

    found = parse(text)
    expected = {
        ("up",): 1,
        ("journal_writable",): 1,
        ("helpers",): 1,
        ("messages_accepted_total",): 8,
        ("messages_handled_total",): 4,
        ("unfinished_messages",): 3,
        ("child_state", "root", "supervisor", "running"): 1,
        ("child_state", "b", "actor", "paused"): 1,
        ("child_restarts_total", "a"): 1,
        ("child_messages_handled_total", "rooms"): 3,
        ("child_messages_dead_total", "a"): 1,
        ("child_queued_messages", "b"): 1,
        ("child_running_messages", "a"): 1,
        ("child_processes", "rooms"): 3,
        ("child_longest_handler_seconds", "b"): 0,
    }
    assert {key: found[key] for key in expected} == expected
    assert found["child_oldest_wait_seconds", "b"] > 0 < found["child_longest_handler_seconds", "a"]
    assert found["child_resident_memory_bytes", "a"] > 0 < found["journal_size_bytes",]
    assert {key[1] for key in found if key[1:]} == {"root", "a", "b", "rooms"}
    for name, kind in re.findall(r"(?m)^# TYPE (\S+) (\w+)", text):
        assert re.fullmatch(r"bulkheads(_[a-z]+)+", name)
        assert name.endswith("_total") == (kind == "counter")


def test_usage_counts_each_request_once_in_a_bounded_number_of_series(run, monkeypatch):
    monkeypatch.setattr(spending, "MAX_SERIES", 2)
    node, odd = run(Child("a", Desk)), 'say "hi"\\\n'
    spend(node)
    collector = NodeCollector(node.state_dir)
    spend(node)
    assert scrape(collector)["agent_requests_total", "a", "m"] == 1
    spend(node, cost_usd=None, error="529")
    spend(node, input_tokens="not an agent's record")
    for agent in (odd, "third", "fourth"):
        spend(node, agent=agent)
    scrape(collector)
    found = scrape(collector)
    names = "requests", "failed_requests", "unpriced_requests", "cost_usd"
    assert [found[f"agent_{name}_total", "a", "m"] for name in names] == [2, 1, 1, 0.25]
    types = "input", "output", "cache_read", "cache_write"
    assert [found["agent_tokens_total", "a", "m", name] for name in types] == [20, 4, 10, 2]
    assert found["agent_requests_total", odd, "m"] == 1
    assert found["agent_requests_total", "(other)", "(other)"] == 2
    assert scrape(NodeCollector(node, past_usage=True))["agent_requests_total", "a", "m"] == 3


def test_the_server_follows_a_node_that_comes_and_goes(run, tmp_path):
    with MetricsServer(tmp_path / "state", 0) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert parse(get(f"{server.url}/metrics")[1]) == {("up",): 0}
        status, body = get(f"{server.url}/healthz")
        assert (status, "No node is running" in body) == (503, True)

        node = run(Child("a", Desk))
        assert parse(get(f"{server.url}/metrics")[1])["up",] == 1
        status, body = get(f"{server.url}/healthz")
        assert (status, json.loads(body)) == (200, {"healthy": True, "reasons": []})
        node.pause("a")
        node.ref("a").send("hold", str(tmp_path / "gate"))
        node.ref("a").send("echo", 1)
        until(lambda: (node.status()["a"].oldest_wait_s or 0) > 0.001)
        assert get(f"{server.url}/healthz?max_wait_s=0.001")[0] == 200
        node.resume("a")
        until(lambda: "has waited" in get(f"{server.url}/healthz?max_wait_s=0.001")[1])
        assert get(f"{server.url}/healthz?max_wait_s=1000")[0] == 200
        (tmp_path / "gate").touch()
        for query in ("max_wait_s=soon", "max_wait_s=nan", "timeout_s=1e6", "colour=1"):
            assert get(f"{server.url}/healthz?{query}")[0] == 400
        assert get(f"{server.url}/other")[0] == 404
        with pytest.raises(BulkheadsError, match="Choose another"):
            MetricsServer(node, server.port)

        node.stop()
        assert parse(get(f"{server.url}/metrics")[1]) == scrape(NodeCollector(node)) == {("up",): 0}
        assert not check_health(node)


def test_a_frozen_supervisor_is_down(run):
    node = run(Child("a", Desk))
    kill(node.pid, signal.SIGSTOP)
    try:
        for target in (node, node.state_dir):
            assert "did not answer within 0.1 s" in check_health(target, timeout_s=0.1).reasons[0]
        assert scrape(NodeCollector(node, timeout_s=0.1)) == {("up",): 0}
    finally:
        kill(node.pid, signal.SIGCONT)

    async def from_an_event_loop():
        return check_health(node)

    assert asyncio.run(from_an_event_loop())


def test_a_restart_is_healthy_until_it_is_stuck(run, tmp_path):
    child = Child("a", Desk, args={"broken_if": str(tmp_path / "broken")})
    node = run(Supervisor("root", [child], max_restarts=None, backoff_s=0.05, max_backoff_s=0.05))
    (tmp_path / "broken").touch()
    kill(pid_of(node, "a"))
    until(lambda: node.status()["a"].state == "restarting")
    (reason,) = check_health(node, max_down_s=0.3).reasons
    assert reason.startswith("'a' is still restarting.")
    (tmp_path / "broken").unlink()
    assert check_health(node, max_down_s=30)
    node.terminate_child("a")
    assert check_health(node)


def test_a_failing_child_is_unhealthy(run):
    node = run(Child("a", Desk, max_attempts=1))
    for _ in range(10):
        node.ref("a").send("stumble", "private")
    until(lambda: node.status()["a"].state == "failing")
    assert check_health(node).reasons == ["'a' is failing: its messages keep ending as dead letters."]


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_journal_that_cannot_be_written_is_unhealthy(run):
    node = run(Child("a", Desk))
    before = resource.prlimit(node.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(node.pid, resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        with pytest.raises(StorageFull):
            node.ref("a").call("echo", 1)
        assert "journal cannot be written" in check_health(node.state_dir).reasons[0]
        assert scrape(NodeCollector(node.state_dir))["journal_writable",] == 0
    finally:
        resource.prlimit(node.pid, resource.RLIMIT_FSIZE, before)
    until(lambda: check_health(node))
