"""Mail between nodes, through a real NATS server."""

import json
import os
import subprocess
import sys

import pytest
from support import notes, until
from support.actors.cluster import Echo, echo
from support.cluster import meet, state_of, toml, waiting

import bulkheads
from bulkheads import CallFailed, Child, ChildError, Cluster, InvalidSpec, MailboxFull, Sandbox, UnknownActor
from bulkheads.agents import Workflow


@pytest.fixture
def pair(site, tmp_path):
    a = site.node("a", echo(label="a"), expose=["echo"], remote=["far@b"])
    children = [echo(name, "b", tmp_path / "log") for name in ("echo", "far", "hidden")]
    b = site.node("b", *children, echo("chat", keyed=True), expose=["echo", "far", "chat"])
    meet(a, b)
    return a, b


def test_sends_arrive_in_order_and_calls_are_answered(site, pair):
    a, b = pair
    for number in range(3000):
        a.ref("echo@b").send("keep", number)
    assert a.ref("echo@b").call(Echo.heard) == list(range(3000))
    assert b.ref("echo@a").call(Echo.double, 21) == 42
    a.drain()
    stats = a.stats()
    assert (stats.accepted, stats.handled, stats.queued, waiting(a)) == (3002, 3002, 0, 0)
    until(lambda: site.server.stored("bulkheads_inbox_a") == site.server.stored("bulkheads_inbox_b") == 0)


def test_a_workflow_has_stages_on_other_nodes(site):
    site.node("b", echo(), echo("far"), echo("worker"), expose=["echo", "far"], pools=["worker"])
    stages = [
        {"name": f"s{n}", "to": to, "kind": "double"} for n, to in enumerate(["echo@b", "far", "worker"])
    ]
    a = site.node("a", Child("flow", Workflow, args={"stages": stages}), remote=["far@b"], pools=["worker"])
    assert a.ref("flow").call("run", 1) == 8


def test_names(pair):
    a, _ = pair
    for act, name in ((a.pause, "far"), (a.stack, "echo@b"), (a.restart, "echo@b")):
        with pytest.raises(ChildError, match="is on another node"):
            act(name)
    labels = [a.ref(name).call("about")["label"] for name in ("echo", "echo@a", "echo@b", "far")]
    assert labels == ["a", "a", "b", "b"]
    assert a.ref("chat@b", "ann@example.com/1").call("about")["recipient"] == "chat/ann@example.com%2F1"


def test_a_trace_and_a_priority_cross_with_the_message(pair):
    a, b = pair
    parent = f"00-{'a' * 32}-{'b' * 16}-01"
    about = a.ref("echo").call("ask", ["echo@b", "about", None], traceparent=parent)
    assert about["sender"] == "echo@a"
    assert about["traceparent"].startswith(f"00-{'a' * 32}-")
    (root,) = a.trace(about["trace_id"])
    assert [(s.id, s.recipient, s.state) for s in root.children] == [(about["id"], "echo@b", "handled")]
    assert [(s.id, s.parent_id, s.attempts) for s in b.trace(about["trace_id"])] == [
        (about["id"], root.id, 1)
    ]
    assert a.ref("echo@b").call("about", priority="urgent")["priority"] == "urgent"


def test_urgent_mail_overtakes_a_backlog_that_fills_the_other_mailbox(site):
    a, b = site.node("a"), site.node("b", echo(mailbox_size=20), expose=["echo"])
    b.pause("echo")
    for number in range(100):
        a.ref("echo@b").send("keep", number)
    until(lambda: b.status()["echo"].queued == 20)
    a.ref("echo@b").send("keep", "first", priority="urgent")
    until(lambda: b.status()["echo"].queued == 21)
    b.resume("echo")
    assert a.ref("echo@b").call("heard") == ["first", *range(100)]


def test_a_dead_letter_lies_where_its_handler_is_and_the_sender_hears_why(pair):
    a, b = pair
    sent = a.ref("echo@b").send("refuse")
    with pytest.raises(CallFailed, match="not today"):
        a.result(sent)
    assert [(letter.id, letter.recipient) for letter in b.dead_letters()] == [(sent, "echo")]
    assert (a.dead_letters(), a.trace(sent)[0].state) == ([], "dead")
    assert [(trace.state, trace.failed_at) for trace in a.history.traces()] == [("failed", "echo@b")]
    with pytest.raises(CallFailed) as failed:
        a.ref("echo@b").call("double", "two")
    assert failed.value.reason == "invalid_payload"


def test_only_listed_children_can_be_reached(site, pair):
    a, b = pair
    with pytest.raises(UnknownActor, match="node 'b' exposes no child named 'hidden'"):
        a.ref("hidden@b").call("heard")
    with pytest.raises(UnknownActor, match="needs a key"):
        a.ref("chat@b").call("heard")
    sent = a.ref("hidden@b").send("keep", "mine")
    assert [letter.id for letter in until(a.dead_letters)] == [sent]
    assert b.ref("hidden").call("heard") == []
    b.stop()
    site.node("b", echo("hidden"), expose=["hidden"])
    a.retry_dead_letter(sent)
    assert a.ref("hidden@b").call("heard") == ["mine"]


def test_results_go_to_a_reply_to_on_either_node(pair):
    a, b = pair
    here = a.ref("echo@b").send("double", 1, reply_to="echo")
    there = a.ref("echo").send("double", 2, reply_to="far@b")
    assert until(lambda: a.ref("echo").call("heard")) == [[here, 2, None]]
    assert until(lambda: b.ref("far").call("heard")) == [[there, 4, None]]


def test_a_forward_carries_the_caller_there_and_back(pair):
    a, _ = pair
    assert a.ref("echo").call("pass_on", "echo@b")["label"] == "b"
    assert a.ref("echo@b").call("pass_on", "echo@a")["label"] == "a"
    assert a.result(a.ref("echo@b").send("pass_on", "hidden"))["recipient"] == "hidden"


def test_a_message_to_another_node_can_be_replayed(pair):
    a, _ = pair
    assert a.result(a.replay(a.ref("far").send("double", 2)).id) == 4


def test_an_idempotency_key_holds_across_senders(site, pair):
    a, b = pair
    c = site.node("c")
    for node in (a, c, a):
        node.ref("echo@b").call("keep", "once", idempotency_key="k")
    assert b.ref("echo").call("heard") == ["once"]


@pytest.mark.slow
def test_a_stream_crosses_and_leaving_it_cancels_the_work(pair):
    a, b = pair
    with a.ref("echo@b").stream("count", 300) as stream:
        assert (list(stream), stream.result) == (list(range(300)), "done")
    with a.ref("echo@b").stream("count", 10**9) as stream:
        assert next(iter(stream)) == 0
    until(lambda: b.stats().cancelled == 1)


def test_cancel_stops_work_on_the_other_node(pair, tmp_path):
    a, b = pair
    sent = a.ref("echo@b").send("hold", str(tmp_path / "never"))
    until(lambda: notes(tmp_path / "log"))
    assert a.cancel(sent)
    until(lambda: b.trace(sent)[0].state == "cancelled")


def test_delays_deadlines_and_timers(pair):
    a, b = pair
    b.pause("far")
    stale = a.ref("far").send("keep", 1, ttl_s=0.2)
    with pytest.raises(CallFailed, match="expired"):
        a.result(stale)
    assert [letter.id for letter in a.dead_letters() + b.dead_letters()] == [stale]
    a.result(a.ref("echo@b").send("keep", "late", delay_s=0.1))
    timer = a.ref("echo@b").every(0.02, "keep", "tick")
    until(lambda: b.ref("echo").call("heard")[:3] == ["late", "tick", "tick"])
    assert a.cancel(timer)


def test_a_publication_reaches_exposed_subscribers_everywhere_or_on_one_node(site):
    def listeners(*names):
        return [echo(name, subscribe=["news.*"]) for name in names]

    a, b, c = (site.node(name, *listeners("echo", "hidden"), expose=["echo"]) for name in "abc")
    meet(a, b, c)
    for topic in ("news.all", "news.one@b", "news.home@a", "sport.none", "news.lost@nowhere"):
        a.publish(topic, "keep", topic)
    a.drain()
    heard = [node.ref(name).call("heard") for node in (a, b, c) for name in ("echo", "hidden")]
    assert heard == [*[["news.all", "news.home@a"]] * 2, ["news.all", "news.one@b"], [], ["news.all"], []]
    assert "no node named 'nowhere'" in a.dead_letters()[0].error


@pytest.mark.slow
def test_any_size_crosses_whatever_the_server_and_the_stream_carry(site):
    site.serve("max_payload: 65536")
    a, _ = site.node("a", stream_mb=4), site.node("b", echo(), expose=["echo"], stream_mb=4)
    for size in (65_536 - 1100, 65_536, 9 * 2**20):
        blob = os.urandom(size)
        assert a.ref("echo@b").call("echo", blob) == blob


@pytest.mark.slow
def test_a_call_to_a_node_that_nobody_knows_fails_and_a_send_waits_for_it(site, caplog):
    a = site.node("a", timeout_s=2)
    a.ref("echo@late").send("keep", 1)
    with pytest.raises(UnknownActor, match="no node named 'late' has joined"):
        a.ref("echo@late").call("heard")
    until(lambda: "Mail for 'echo@late' waits" in caplog.text)
    assert [(s.name, s.state, s.waiting) for s in a.nodes()[1:]] == [("late", "unknown", 1)]
    site.node("late", echo(), expose=["echo"])
    assert a.ref("echo@late").call("heard") == [1]


@pytest.mark.slow
def test_mail_for_an_absent_node_is_bounded(site):
    a = site.node("a")
    with pytest.raises(MailboxFull):
        for number in range(120_000):
            a.ref("echo@absent").send("keep", number)
    assert 100_000 <= waiting(a) < 120_000


@pytest.mark.slow
def test_a_sandbox_lists_remote_recipients_like_any(site):
    site.node("b", echo(), echo("other"), expose=["echo", "other"])
    boxed = site.node("a", echo(sandbox=Sandbox(recipients=["echo@b"]))).ref("echo")
    assert boxed.call("ask", ["echo@b", "double", 2]) == 4
    with pytest.raises(CallFailed, match="forbidden"):
        boxed.call("ask", ["other@b", "double", 2])


def test_two_clusters_share_a_server_and_nothing_else(site):
    first = site.node("a")
    other = Cluster(node="a", servers=site.server.url, name="other")
    with bulkheads.start(bulkheads.Supervisor("root"), cluster=other) as second:
        assert [len(node.nodes()) for node in (first, second)] == [1, 1]
        assert (state_of(first, "a"), state_of(second, "a")) == ("up", "up")


def test_a_node_in_no_cluster_says_so(run):
    node = run(echo())
    assert node.nodes() == []
    assert (node.stats().bridge_pid, node.stats().cluster_error) == (None, None)
    with pytest.raises(UnknownActor, match="in no cluster"):
        node.ref("echo@b").call("heard")
    with pytest.raises(ChildError, match="in no cluster"):
        node.forget_node("b")


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"node": "a.b"}, "ASCII letters"),
        ({"servers": []}, "must name a NATS server"),
        ({"servers": ["http://me:secret@host"]}, "such as 'nats://host:4222'"),
        ({"servers": "nats://me:secret@host:port"}, "such as 'nats://host:4222'"),
        ({"password": "secret"}, "password_env"),
        ({"password_env": "a secret"}, "name of the variable"),
        ({"user": "me"}, "go together"),
        ({"exposes": ["x"]}, "'expose'"),
        ({"expose": "x"}, "must be a list"),
        ({"remote": ["x"]}, "indexer@b"),
        ({"remote": ["x@b"], "pools": ["x"]}, "stands twice"),
        ({"wait_s": 1e9}, "2,592,000"),
    ],
)
def test_bad_settings_name_the_mend_and_show_no_secret(settings, said):
    with pytest.raises(InvalidSpec, match=said) as refused:
        Cluster(**{"node": "a", "servers": "127.0.0.1:1"} | settings)
    assert "secret" not in str(refused.value).replace("the secret", "")


def test_a_keyed_child_cannot_be_a_pool(run):
    with pytest.raises(InvalidSpec, match="keyed"):
        run(echo(keyed=True), cluster=Cluster(node="a", servers="127.0.0.1:1", pools=["echo"]))


@pytest.mark.slow
def test_the_command_lists_nodes_and_forgets_one(site, tmp_path):
    def command(*words):
        line = [sys.executable, "-m", "bulkheads.cli", "nodes", "--state-dir", tmp_path / "a", *words]
        return subprocess.run(line, capture_output=True, text=True, timeout=60)

    a = site.node("a")
    (tmp_path / "b.toml").write_text(
        toml("b", site.server.url, {"echo": "support.actors.cluster:Echo"}, expose=["echo"])
    )
    with bulkheads.start(tmp_path / "b.toml") as b:
        meet(a, b)
        row = command().stdout.splitlines()[2].split()
        assert (row[:2], row[-1], "ago" in row) == (["b", "up"], "echo", True)
        assert "Stop it first" in command("--forget", "b").stderr
    c, absent = site.node("c"), site.node("d")
    absent.stop()
    until(lambda: state_of(a, "b") == "left")
    c.ref("echo@b").send("keep", 1)
    c.flush()
    assert [status["name"] for status in json.loads(command("--forget", "b", "--json").stdout)] == [
        "a",
        "c",
        "d",
    ]
    assert [letter.reason for letter in until(c.dead_letters)] == ["unreachable"]
    assert state_of(c, "b") is None
    returned = site.node("d")
    until(lambda: state_of(returned, "b") is None)
