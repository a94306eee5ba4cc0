"""Nodes, bridges and the NATS server that die, hang or refuse."""

import asyncio
import logging
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait

import nats
import pytest
from support import full_disk, is_alive, kill, notes, pid_of, until
from support.actors.cluster import echo
from support.cluster import meet, operator_setup, state_of, waiting

from bulkheads import CallFailed, StartFailed
from bulkheads.monitoring import check_health


def errors(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]


def kinds(node, kind):
    return len(node.events(kind=kind))


def test_mail_for_a_stopped_node_waits_in_the_stream_even_if_its_sender_stops(site):
    a, b = site.node("a"), site.node("b", echo(), expose=["echo"])
    meet(a, b)
    b.stop()
    sent = [a.ref("echo@b").send("keep", number) for number in range(10)]
    a.drain()  # it does not wait for a node that is away
    a.stop()
    b = site.node("b", echo(), expose=["echo"])
    until(lambda: b.ref("echo").call("heard") == list(range(10)))
    b.stop()
    a = site.node("a")
    assert [a.result(message_id, 30) for message_id in sent] == [None] * 10


def test_a_node_that_stops_waits_for_a_slow_server_to_take_its_mail(site):
    a, b = site.node("a", echo()), site.node("b", echo(), expose=["echo"])
    meet(a, b)
    b.stop()
    until(lambda: state_of(a, "b") == "left")
    actor = pid_of(a, "echo")
    kill(site.server.process.pid, signal.SIGSTOP)
    for number in range(10):
        a.ref("echo@b").send("keep", number)
        a.flush()  # so that the first goes alone, and the others wait until it is stored
    with ThreadPoolExecutor() as threads:
        stopping = threads.submit(a.stop)
        until(lambda: not is_alive(actor))
        wait([stopping], 0.2)  # this is the server's slowness
        kill(site.server.process.pid, signal.SIGCONT)
        stopping.result()
    b = site.node("b", echo(), expose=["echo"])
    until(lambda: b.ref("echo").call("heard") == list(range(10)))


@pytest.mark.slow
def test_a_repeat_is_dropped_after_the_server_and_the_history_have_forgotten_it(site, tmp_path):
    a = site.node("a")
    b = site.node("b", echo(), expose=["echo"], settings={"retention_s": 0.01})
    meet(a, b)
    b.pause("echo")
    sent = [a.ref("echo@b").send("keep", number) for number in range(5)]
    until(lambda: b.status()["echo"].queued == 5)
    a.stop()
    b.resume("echo")
    b.drain()
    until(lambda: not b.history.traces())
    b.stop()
    site.server.kill()
    shutil.rmtree(site.server.store)
    site.server.start()
    a, b = site.node("a"), site.node("b", echo(), expose=["echo"])
    with pytest.raises(CallFailed, match="outcome_unknown"):
        a.result(sent[-1], 30)
    assert (b.ref("echo").call("heard"), a.dead_letters()) == (list(range(5)), [])


def test_mail_outlives_a_server_that_loses_all_it_stored(site):
    a, b = site.node("a"), site.node("b", echo(), expose=["echo"])
    meet(a, b)
    b.stop()
    for number in range(100):
        a.ref("echo@b").send("keep", number)
    a.drain()
    site.server.kill()
    shutil.rmtree(site.server.store)
    site.server.start()
    site.node("b", echo(), expose=["echo"])
    assert a.ref("echo@b").call("heard") == list(range(100))


def test_a_keyed_message_is_not_handled_again_once_its_key_is_forgotten(site, tmp_path):
    a = site.node("a")
    b = site.node("b", echo(), expose=["echo"], settings={"idempotency_s": 0.001})
    b.pause("echo")
    sent = a.ref("echo@b").send("keep", "once", idempotency_key="k")
    until(lambda: b.status()["echo"].queued)
    site.server.kill()
    b.resume("echo")
    b.drain()
    site.server.start()
    a.result(sent, 30)
    a.ref("echo@b").call("keep", "again", idempotency_key="other")
    assert b.ref("echo").call("heard") == ["once", "again"]


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_the_server_in_use_can_be_lost_if_there_are_three(site):
    servers = site.serve_three()
    shared = {"servers": [s.url for s in servers], "stream_replicas": 3, "pools": ["worker"], "timeout_s": 4}
    a, _ = site.node("a", **shared), site.node("b", echo(), echo("worker"), expose=["echo"], **shared)
    assert a.ref("worker").call("double", 1, timeout_s=60) == 2
    for number in range(100):
        a.ref("echo@b").send("keep", number)
        if number == 50:
            servers[0].kill()
    assert a.ref("echo@b").call("heard", timeout_s=90) == list(range(100))
    assert a.ref("worker").call("double", 2, timeout_s=90) == 4


@pytest.mark.slow
def test_mail_that_waited_too_long_is_a_dead_letter_and_does_not_also_arrive(site):
    a, b = site.node("a", wait_s=1, timeout_s=1), site.node("b", echo(), expose=["echo"])
    meet(a, b)
    b.stop()
    sent = a.ref("echo@b").send("keep", "late")
    (letter,) = until(a.dead_letters)
    assert (letter.id, letter.reason, waiting(a)) == (sent, "unreachable", 0)
    site.node("b", echo(), expose=["echo"])
    assert a.ref("echo@b").call("heard") == []
    a.retry_dead_letter(sent)
    assert a.ref("echo@b").call("heard") == ["late"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.slow
def test_a_bridge_that_dies_or_hangs_is_replaced(site, number):
    a, _ = site.node("a", timeout_s=2), site.node("b", echo(), expose=["echo"])
    kill(old := a.stats().bridge_pid, number)
    assert a.ref("echo@b").call("double", 2) == 4
    assert not is_alive(old)
    assert "bridge" in a.events(kind="cut_off")[0].text


def test_a_bridge_outlives_the_fork_server_and_a_reload_but_not_its_node(site):
    a = site.node("a", echo())
    stats = a.stats()
    kill(stats.fork_server_pid)
    assert a.ref("echo").call("double", 2) == 4
    a.reload()
    assert (a.stats().bridge_pid, kinds(a, "cut_off")) == (stats.bridge_pid, 0)
    kill(stats.supervisor_pid)
    until(lambda: not is_alive(stats.bridge_pid))
    last = a.stats().bridge_pid
    a.stop()
    assert not is_alive(last)


def test_a_call_survives_the_death_of_either_supervisor_process(site, tmp_path):
    a, b = site.node("a"), site.node("b", echo(label="b", log=tmp_path / "log"), expose=["echo"])
    reply = a.ref("echo@b").submit("hold", str(tmp_path / "gate"))
    until(lambda: notes(tmp_path / "log"))
    kill(a.pid)
    kill(b.pid)
    until(lambda: len(notes(tmp_path / "log")) == 2)
    (tmp_path / "gate").touch()
    assert reply.result(30) == "b"


def test_a_full_disk_holds_an_outcome_back_and_loses_none(site, tmp_path):
    a, b = site.node("a"), site.node("b", echo(label="b", log=tmp_path / "log"), expose=["echo"])
    held = a.ref("echo@b").submit("hold", str(tmp_path / "gate"))
    until(lambda: notes(tmp_path / "log"))
    with full_disk(b):
        (tmp_path / "gate").touch()
        until(lambda: b.stats().storage_error)
        late = a.ref("echo@b").submit("double", 2)
        until(lambda: b.status()["echo"].queued)
        assert not held.done()
    assert (held.result(30), late.result(30)) == ("b", 4)


@pytest.mark.slow
def test_watch_reports_a_node_that_stops_hangs_or_was_never_there_and_a_child_that_crashes(site):
    a = site.node("a", echo(), remote=["far@b"])
    b = site.node("b", echo("far", max_attempts=1), expose=["far"], timeout_s=3)
    meet(a, b)
    watcher = a.ref("echo")
    for name in ("@b", "far", "x@nowhere"):
        watcher.call("watch", name)
    b.ref("far").send("die")
    until(lambda: watcher.call("heard") == [["x@nowhere", "node_down"], ["far", "crashed"]])
    gone = [["@b", "node_down"], ["far", "node_down"]]
    kill(b.pid, signal.SIGSTOP)
    try:
        until(lambda: watcher.call("heard")[2:] == gone)
        assert state_of(a, "b") == "down"
    finally:
        kill(b.pid, signal.SIGCONT)
    meet(a, b)
    b.stop()
    until(lambda: watcher.call("heard")[2:] == gone * 2)
    assert state_of(a, "b") == "left"


@pytest.mark.slow
def test_a_second_node_cannot_take_a_live_ones_name_but_can_a_dead_ones(site):
    first = site.node("a", echo(label="first"), expose=["echo"], timeout_s=3)
    with pytest.raises(StartFailed, match="Another node is running as 'a'"):
        site.node("a", home="elsewhere")
    b = site.node("b")
    assert (b.ref("echo@a").call("about")["label"], kinds(first, "cut_off")) == ("first", 0)
    kill(first.pid, signal.SIGSTOP)
    try:
        site.node("a", echo(label="second"), expose=["echo"], home="elsewhere", timeout_s=3)
    finally:
        kill(first.pid, signal.SIGCONT)
    until(lambda: "Another node" in (first.stats().cluster_error or ""))
    assert {b.ref("echo@a").call("about")["label"] for _ in range(20)} == {"second"}


def test_without_a_server_one_message_is_logged_and_local_work_goes_on(site, caplog):
    server = site.serve(start=False)
    a = site.node("a", echo(), servers=server.url.replace("//", "//me:hunter2@"), timeout_s=1)
    assert a.ref("echo").call("double", 2) == 4
    sent = a.ref("echo@b").send("double", 3)
    assert "cut off" in check_health(a).reasons[0]
    assert state_of(a, "a") == "down"
    site.node("b", echo(), expose=["echo"])
    server.start()
    assert a.result(sent, 30) == 6
    assert check_health(a)
    assert ["cannot be reached (Connection refused)" in text for text in errors(caplog)] == [True, True]
    assert "hunter2" not in caplog.text


def test_the_next_server_is_tried(site):
    dead, live = site.serve(start=False), site.serve()
    assert state_of(site.node("a", servers=[dead.url, live.url]), "a") == "up"


def test_a_server_without_jetstream_is_named_as_the_cause(site):
    site.serve(jetstream=False)
    assert "--jetstream" in site.node("a").stats().cluster_error


def test_a_stream_that_the_server_cannot_hold_is_named_as_the_cause(site):
    assert "stream_mb" in site.node("a", stream_mb=2**30).stats().cluster_error


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ("user: me, password: right", {"user": "me", "password_env": "NATS_SECRET"}),
        ("token: right", {"token_env": "NATS_SECRET"}),
    ],
)
def test_passwords_and_tokens(site, monkeypatch, caplog, config, settings):
    site.serve(f"authorization {{ {config} }}")
    monkeypatch.delenv("NATS_SECRET", raising=False)
    assert "NATS_SECRET is not set" in site.node("unset", **settings).stats().cluster_error
    monkeypatch.setenv("NATS_SECRET", "hunter2")
    wrong = site.node("wrong", echo(), timeout_s=0.5, **settings)
    assert wrong.ref("echo").call("double", 2) == 4
    monkeypatch.setenv("NATS_SECRET", "right")
    assert state_of(site.node("right", **settings), "right") == "up"
    assert "refused this node's credentials" in wrong.stats().cluster_error
    assert (len(errors(caplog)), "hunter2" in caplog.text) == (2, False)


def test_a_denied_subject_is_named(site):
    site.serve('authorization { users = [{user: me, password: x, permissions: {publish: {deny: "$JS.>"}}}] }')
    a = site.node("a", servers=site.server.url.replace("//", "//me:x@"))
    assert "denies this node's user" in a.stats().cluster_error


def test_a_credentials_file(site, tmp_path):
    config, credentials = operator_setup()
    site.serve(config)
    (tmp_path / "user.creds").write_text(credentials)
    (tmp_path / "junk.creds").write_text("junk")
    assert state_of(site.node("a", credentials=tmp_path / "user.creds"), "a") == "up"
    assert "refused this node's credentials" in site.node("b").stats().cluster_error
    assert "cannot be read" in site.node("c", credentials=tmp_path / "none").stats().cluster_error
    assert (
        "is not a NATS credentials file"
        in site.node("d", credentials=tmp_path / "junk.creds").stats().cluster_error
    )


def certificate(folder, name):
    files = folder / f"{name}.pem", folder / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1".split()
    about = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, *about, "-out", files[0], "-keyout", files[1]], check=True, capture_output=True)
    return files


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificates")
def test_tls_in_both_directions(site, tmp_path):
    (ca, key), (client, client_key) = certificate(tmp_path, "server"), certificate(tmp_path, "client")
    plain = site.serve()
    site.serve(f'tls {{ cert_file: "{ca}", key_file: "{key}", ca_file: "{client}", verify: true }}')
    tls = {"tls_ca": ca, "tls_cert": client, "tls_key": client_key}
    site.node("b", echo(), expose=["echo"], **tls)
    assert site.node("a", **tls).ref("echo@b").call("double", 2) == 4
    wrong = [tls | {"tls_ca": client}, {"tls_ca": ca}, {"tls_ca": key}, tls | {"servers": plain.url}]
    for number, settings in enumerate(wrong):
        assert "TLS" in site.node(f"n{number}", **settings).stats().cluster_error


def test_junk_in_an_inbox_or_a_work_queue_harms_nothing(site, caplog):
    a = site.node("a")
    site.node("b", echo(), echo("worker"), expose=["echo"], pools=["worker"])

    async def litter():
        async with await nats.connect(site.server.url) as client:
            for subject in (
                "bulkheads.inbox.b.a",
                "bulkheads.pool.worker.normal",
                "$KV.bulkheads_nodes.node.x",
            ):
                await client.jetstream().publish(subject, b"\xc1junk")

    assert a.ref("worker@*").call("double", 1) == 2
    asyncio.run(litter())
    assert [a.ref(name).call("double", 2) for name in ("echo@b", "worker@*")] == [4, 4]
    assert errors(caplog) == []
