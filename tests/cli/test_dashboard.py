"""The dashboard's server, without a browser."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import kill, until
from support.cli import COMMAND
from support.dashboard import dashboard, tree

import bulkheads
from bulkheads.cli.dashboard import spending
from bulkheads.cli.dashboard.actions import ACTIONS
from bulkheads.cli.dashboard.excerpts import MAX_CHARS, excerpt, report
from bulkheads.cli.dashboard.shared import Shared

READINGS = (
    "tree node actor usage crashes crash traces trace message letters letter approvals approval".split()
)
READINGS += "search transcript entry export file keys state".split()


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with bulkheads.start(tree(), state_dir=tmp_path_factory.mktemp("dashboard")) as node:
        yield node


@pytest.fixture(scope="module")
def web(node):
    with dashboard(node.state_dir, "--stuck-after", "0.2") as web:
        yield web


def bury(node, kind, payload, name="worker"):
    message_id = node.ref(name).send(kind, payload)
    with pytest.raises(bulkheads.CallFailed):
        node.result(message_id)
    return message_id


def test_it_listens_on_loopback_alone(web):
    sockets = psutil.Process(web.process.pid).net_connections()
    assert [tuple(s.laddr) for s in sockets if s.status == "LISTEN"] == [("127.0.0.1", web.port)]


def test_every_route_needs_the_token(web, node):
    body = json.dumps({"name": "worker"})
    before = node.status()["worker"]
    for wrong in (None, "Bearer ", f"Bearer {web.token[:-1]}", f"Bearer {web.token}x", "Bearer \xe9"):
        for route in READINGS:
            assert web.request(f"/api/{route}?token={web.token}", Authorization=wrong)[0] == 401
        for route in ACTIONS:
            assert web.request(f"/api/{route}", body, Authorization=wrong)[0] == 401
    after = node.status()["worker"]
    assert (after.pids, after.state) == (before.pids, "running")


def test_another_host_or_origin_is_refused_even_with_the_token(web):
    for host in ("example.invalid", f"127.0.0.1.example.invalid:{web.port}", "localhost@example.invalid", ""):
        assert web.request("/", Host=host)[0] == web.request("/api/tree", Host=host)[0] == 403
    for origin in ("http://example.invalid", "null", f"http://127.0.0.1:{web.port + 1}"):
        assert web.request("/api/resume", '{"name": "worker"}', Origin=origin)[0] == 403
    assert web.request("/api/resume", '{"name": "worker"}', Origin=web.origin)[0] == 200
    assert web.request("/api/tree", Host="localhost:9000", Origin="http://localhost:9000")[0] == 200


def test_the_page_is_public_and_locked_down_and_no_other_file_is_served(web):
    status, headers, body = web.request("/", Authorization=None)
    assert status == 200 and web.token.encode() not in body
    policy = headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
    assert (headers["Cache-Control"], headers["X-Content-Type-Options"]) == ("no-store", "nosniff")
    for path in ("/../server.py", "/%2e%2e/server.py", "/views/"):
        assert web.request(path)[0] == 404


def test_actions_are_posts_and_bad_ones_are_explained(web):
    assert {web.request(f"/api/{route}?name=worker")[0] for route in ACTIONS} == {405}
    assert '"name"' in web.post("restart", 400, name=3)["error"]
    assert '"through"' in web.post("retry-matching", 400, through="all")["error"]
    assert "nobody" in web.post("restart", 409, name="nobody")["error"]
    assert "No dead letter" in web.post("retry", 404, id="nothing")["error"]
    for body in (b"", b"[]", b"\xff", b"[" * 100_000, b" " * 2**20 + b"{}"):
        assert web.request("/api/pause", body)[0] == 400
    assert "whole number" in web.get("letters", 400, after="9" * 30)["error"]
    for route in ("trace", "message", "letter", "crash"):
        web.get(route, 404, id="987654321")


def test_a_stuck_handler_stands_out_and_can_be_cancelled(web, node, tmp_path):
    slow = node.ref("slow")
    slow.send("park")
    held = slow.send("hold", str(tmp_path / "never"))
    node.flush()
    until(lambda: node.status()["slow"].parked)
    behind = slow.submit("double", 2)
    row = web.row("slow", lambda row: row["concern"] == "stuck" and row["behind"])
    assert [(item["kind"], item["message_id"]) for item in row["handling"]] == [("hold", held)]
    assert (row["parent"], row["queued"], row["parked"]) == ("inner", 2, 1)
    assert row["memory_bytes"] > 0
    (stack,) = until(lambda: web.get("actor", name="slow")["stacks"])
    assert stack["text"].startswith("At ") and "wait_for_file(path)" in stack["text"]
    web.post("cancel", id=held)
    assert behind.result(30) == 4


def test_pause_resume_and_restart(web, node):
    web.post("pause", name="worker")
    assert node.status()["worker"].state == web.row("worker", bool)["concern"] == "paused"
    web.post("resume", name="worker")
    old = node.status()["worker"].pids
    web.post("restart", name="worker")
    assert node.ref("worker").call("double", 1) == 2
    assert node.status()["worker"].pids != old
    web.row("worker", lambda row: row["rate"])


def test_a_crash_has_its_report_and_its_attempts(web, node):
    message_id = bury(node, "fail", "out of paper", "flaky")
    bury(node, "fail", "in a key", "chat/alice")
    events = web.get("crashes", name="flaky")["events"]
    assert [(event["name"], event["message_id"]) for event in events] == [("flaky", message_id)] * 2
    assert events[0]["id"] > events[1]["id"]
    assert "ValueError: out of paper" in web.get("crash", id=events[0]["id"])["traceback"]
    assert {event["name"] for event in web.get("crashes", name="chat")["events"]} == {"chat/alice"}
    web.row("chat", lambda row: row["concern"] == "restarted")
    assert "raise ValueError(why)" in web.get("actor", name="flaky")["last_error"]
    (row,) = web.get("trace", id=message_id)["rows"]
    assert (row["state"], [failure["number"] for failure in row["failures"]]) == ("dead", [1, 2])
    assert message_id in [trace["id"] for trace in web.get("traces", failed=1)["traces"]]


@pytest.mark.slow
def test_a_long_trace_is_flat_and_paged(web, node):
    message_id = node.ref("worker").send("chain", 1009)
    node.drain()
    pages = [web.get("trace", id=message_id, page=page) for page in (1, 2, 3)]
    assert [row["depth"] for page in pages for row in page["rows"]] == list(range(1010))
    last = web.get("trace", id=(last_id := pages[-1]["rows"][-1]["id"]))
    assert (last["messages"], last["page"], last["chosen"]["id"]) == (1010, 3, last_id)


def test_dead_letters_are_filtered_paged_mended_and_counted(web, node):
    node.purge_dead_letters(letter.id for letter in node.dead_letters())
    ids = [node.ref("worker").send("double", f"n{number}") for number in range(52)]
    bury(node, "reject", "other")
    first = web.get("letters", reason="invalid_payload")
    second = web.get("letters", reason="invalid_payload", after=first["next"])
    assert [letter["id"] for letter in first["letters"] + second["letters"]] == ids
    assert second["next"] is None
    assert "not valid JSON" in web.post("retry", 400, id=ids[0], payload="{")["error"]
    web.post("retry", id=ids[0], payload=str(2**70 + 1))
    assert node.result(ids[0]) == 2**71 + 2
    assert web.get("node")["dead"] == 52
    assert [(page["total"], page["first"]) for page in (first, second)] == [(52, 1), (52, 51)]
    later = bury(node, "double", "later")
    retried = web.post("retry-matching", reason="invalid_payload", through=first["through"])
    assert retried["text"] == "Queued 51 messages again."
    node.drain()
    assert [letter.id for letter in node.dead_letters()[1:]] == [later, *ids[1:]]


def test_odd_and_huge_payloads_arrive_as_text(web, node):
    odd = {"bytes": b"\xff", "nan": float("nan"), "big": 2**70 + 1, "half": "\ud800"}
    payload = web.get("letter", id=bury(node, "reject", odd))["payload"]
    assert json.loads(payload["text"]) == odd | {"bytes": "/w==", "nan": "NaN"}
    assert not payload["exact"] and not payload["cut"]
    huge = bury(node, "reject", ["x" * 3_000_000])
    for route in ("letter", "message"):
        payload = web.get(route, id=huge)["payload"]
        assert payload["cut"] and len(payload["text"]) <= MAX_CHARS


def test_only_what_an_editor_gives_back_unchanged_is_exact():
    deep = []
    for _ in range(5000):
        deep = [deep]
    assert excerpt({"a": [1, 2.5, None, 2**70]})["exact"]
    assert not any(excerpt(value)["exact"] for value in ({1: 2}, {1}, b"", float("inf")))
    assert all(excerpt(value)["cut"] for value in (deep, 1 << 10**6, [0] * 10**6, {"k" * 10**6: 1}))
    assert report("a" * 10**6 + "the cause").endswith("the cause")


def test_usage_is_added_up_in_slices_and_each_call_once(web, node, monkeypatch):
    def think(*agents):
        for agent in agents:
            node.ref("worker").call("think", agent)

    think("writer", "writer", "critic")
    assert web.get("usage")["total"]["requests"] == 3
    think("writer")
    rows = web.get("usage")["agents"]["rows"]
    assert [(row["name"], row["prompt_tokens"], row["cost_usd"]) for row in rows] == [
        ("writer", 1200, 0.75),
        ("critic", 400, 0.25),
    ]
    monkeypatch.setattr(spending, "_SLICE_S", -1)
    sums = spending.SpendingTables(node.history)
    records = len(list(node.history.activities()))  # other tests leave some
    slices = [sums.read() for _ in range(records + 1)]
    assert [part["complete"] for part in slices] == [False] * records + [True]
    assert slices[-1]["agents"]["rows"][0]["requests"] == 3


def test_tabs_share_a_reading_until_an_action(monkeypatch):
    monkeypatch.setattr("bulkheads.cli.dashboard.shared._FRESH_S", 1000)
    shared, numbers = Shared(), iter(range(9))
    assert [shared.get(question, numbers.__next__) for question in "aab"] == [b"0", b"0", b"1"]
    shared.forget()
    assert shared.get("a", numbers.__next__) == b"2"


@pytest.mark.slow
def test_it_rides_out_a_node_that_is_down_frozen_or_begun_anew(run):
    def reaches(state):
        return until(lambda: web.get("node")["state"] == state)

    with run(tree()) as first:
        message_id = bury(first, "reject", "kept")
        first.ref("worker").call("think", "old")
    with dashboard(first.state_dir) as web:
        assert web.get("tree")["state"] == "down"
        assert web.get("letter", id=message_id)["payload"]["text"] == '"kept"'
        assert web.get("usage")["total"]["requests"] == 1
        assert "No node is running" in web.post("retry", 503, id=message_id)["error"]
        with run(tree()):
            reaches("up")
        reaches("down")
        shutil.rmtree(first.state_dir)
        third = run(tree())
        third.ref("worker").call("think", "new")
        assert [row["name"] for row in web.get("usage")["agents"]["rows"]] == ["new"]
        reaches("up")
        kill(third.pid, signal.SIGSTOP)
        try:
            reaches("silent")
            assert web.get("traces")["traces"]
        finally:
            kill(third.pid, signal.SIGCONT)
        reaches("up")
        web.process.send_signal(signal.SIGINT)
        assert web.process.wait(30) == 130
        assert third.ref("worker").call("double", 1) == 2


def test_a_start_that_cannot_work_says_why(web, node, tmp_path):
    def refusal(*command):
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert (done.returncode, done.stdout) == (1, "")
        return done.stderr

    assert "no journal" in refusal(COMMAND, "dashboard", "--state-dir", tmp_path)
    taken = refusal(COMMAND, "dashboard", "--state-dir", node.state_dir, "--port", str(web.port))
    assert f"Cannot listen on port {web.port}" in taken
    bare = (
        "import sys; sys.modules.update(starlette=None, uvicorn=None); from bulkheads.cli import main; main()"
    )
    assert "pip install 'starlette>=" in refusal(sys.executable, "-c", bare, "dashboard")
    assert b"--port" in subprocess.check_output([sys.executable, "-c", bare, "dashboard", "--help"])


def test_every_asset_is_served(web):
    static = Path(spending.__file__).with_name("static")
    files = [path for path in static.rglob("*.*") if path.name != "index.html"]
    assert len(files) > 10
    for path in files:
        assert web.request(f"/{path.relative_to(static)}", Authorization=None)[2] == path.read_bytes()
