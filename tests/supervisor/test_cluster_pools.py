"""A pool that spans nodes."""

import contextlib
import os
import shutil
import signal

import pytest
from support import kill, note, notes, until, wait_for_file
from support.actors.cluster import Echo, Holder
from support.actors.node import Keeper
from support.cluster import meet, state_of, waiting

from bulkheads import Actor, CallFailed, Child, UnknownActor, handler


@pytest.fixture
def member(site, tmp_path):
    def start(name, timeout_s=30, **settings):
        args = {"label": name, "log": str(tmp_path / "log")}
        worker = Child("worker", Holder if "replicas" in settings else Echo, args=args, **settings)
        return site.node(name, worker, pools=["worker"], timeout_s=timeout_s)

    return start


@pytest.fixture
def begun(tmp_path):
    """The node of each `hold` that has begun."""
    return lambda: [line.split()[0] for line in notes(tmp_path / "log")]


def test_each_node_takes_only_what_it_has_room_for(member, begun, tmp_path):
    a, b = member("a", replicas=1), member("b", replicas=3)
    replies = [a.ref("worker").submit("hold", str(tmp_path / "gate")) for _ in range(10)]
    until(lambda: len(begun()) == 4)
    assert sorted(begun()) == ["a", "b", "b", "b"]
    assert [node.status()["worker"].queued for node in (a, b)] == [0, 0]
    c = member("c", replicas=2)
    until(lambda: begun().count("c") == 2)
    (tmp_path / "gate").touch()
    assert {reply.result(30) for reply in replies} == {"a", "b", "c"}
    a.drain()
    assert len(set(notes(tmp_path / "log"))) == len(begun()) == 10
    assert (a.stats().accepted, a.stats().handled, waiting(a), c.stats().queued) == (10, 10, 0, 0)


@pytest.mark.slow
def test_what_a_dead_node_had_taken_goes_to_another(site, member, begun, tmp_path):
    a, b = site.node("a", pools=["worker"], timeout_s=2), member("b", 2)
    reply = a.ref("worker").submit("hold", str(tmp_path / "gate"))
    until(lambda: begun() == ["b"])
    member("c", 2)
    kill(b.pid, signal.SIGSTOP)
    try:
        until(lambda: begun() == ["b", "c"])
    finally:
        kill(b.pid)
    (tmp_path / "gate").touch()
    assert reply.result(30) == "c"
    until(lambda: b.trace(reply.message_id)[0].reason == "returned")


@pytest.mark.slow
def test_slow_work_stays_with_its_node(site, member, begun, tmp_path):
    b, c = member("b", 2), member("c", 2)
    reply = b.ref("worker").submit("hold", str(tmp_path / "gate"))
    until(begun)
    first = b.nodes()[1].last_seen_at
    until(lambda: b.nodes()[1].last_seen_at > first + 4)
    (tmp_path / "gate").touch()
    assert [reply.result(30)] == begun()
    assert c.dead_letters() == []


def test_work_that_may_run_only_once_is_not_given_to_another(site, member, begun, tmp_path):
    a, b = site.node("a", pools=["worker"], timeout_s=2), member("b", 2, max_attempts=1)
    reply = a.ref("worker").submit("hold", str(tmp_path / "never"))
    until(begun)
    kill(b.pid)
    with pytest.raises(CallFailed, match="interrupted"):
        reply.result(30)
    assert begun() == ["b"]


def test_a_node_that_stops_gives_its_work_back_at_once(site, member, begun, tmp_path):
    b = member("b", 3600, shutdown_s=0)
    a = site.node("a", pools=["worker"], timeout_s=3600)
    reply = a.ref("worker").submit("hold", str(tmp_path / "gate"))
    until(begun)
    member("c", 3600)
    b.stop()
    (tmp_path / "gate").touch()
    assert reply.result(30) == "c"


def test_steps_outlast_a_pause_and_a_restart_of_the_node_that_took_them(site, member, tmp_path):
    a, b = site.node("a", pools=["worker"]), member("b")
    sent = a.ref("worker").send("charge", str(tmp_path / "paid"))
    until(lambda: b.status()["worker"].parked)
    b.pause("worker")
    b.resume("worker")
    assert b.status()["worker"].parked == 1
    b.stop()
    (tmp_path / "paid").touch()
    member("b")
    a.result(sent, 30)
    assert notes(tmp_path / "log") == ["charged", "tried", "tried"]


@pytest.mark.slow
def test_a_senders_own_run_may_be_cut_short_after_another_node_finished(site, member, begun, tmp_path):
    a = member("a", 2, shutdown_s=0)
    sent = a.ref("worker").send("hold_here", ["a", str(tmp_path / "gate")])
    until(lambda: begun() == ["a"])
    b = member("b", 2)
    kill(bridge := a.stats().bridge_pid, signal.SIGSTOP)
    until(lambda: b.status()["worker"].handled)
    kill(bridge, signal.SIGCONT)
    meet(a, b)
    with pytest.raises(UnknownActor):  # an answer that comes after that outcome
        a.ref("nobody@b").call("heard")
    a.stop()
    (tmp_path / "gate").touch()
    assert member("a", 2).result(sent, 30) in ("a", "b")


def test_work_from_a_forgotten_node_runs_once(site, member):
    a, b = site.node("a", pools=["worker"]), member("b", 3600)
    b.pause("worker")
    for number in range(20):
        a.ref("worker").send("keep", number)
    a.stop()
    until(lambda: state_of(b, "a") == "left")
    b.forget_node("a")
    b.resume("worker")
    until(lambda: b.status()["worker"].handled == 20)
    until(lambda: site.server.stored("bulkheads_pool_worker") == 0)


def test_the_queue_keeps_priorities(site, member):
    a = site.node("a", pools=["worker"])
    b = member("b")
    b.pause("worker")
    for priority in ("low", "normal", "high", "urgent"):
        last = a.ref("worker").send("keep", priority, priority=priority)
    a.stop()
    b.resume("worker")
    until(lambda: b.status()["worker"].handled == 4)
    assert b.ref("worker@b").call("heard") == ["urgent", "high", "normal", "low"]
    assert site.node("a", pools=["worker"]).result(last, 30) is None


def test_queued_work_is_queued_once_across_its_senders_restarts_unless_the_server_lost_it(site, member):
    a = site.node("a", pools=["worker"])
    for number in range(20):
        a.ref("worker").send("keep", number)
    a.stop()
    a = site.node("a", pools=["worker"])
    site.server.kill()
    shutil.rmtree(site.server.store)
    site.server.start()
    b = member("b")
    until(lambda: not waiting(a))
    assert sorted(b.ref("worker@b").call("heard")) == list(range(20))


@pytest.mark.parametrize("files", ["as they were", "gone"])
def test_a_server_that_is_killed_with_an_empty_queue_strands_no_later_work(site, member, files):
    a, _ = site.node("a", pools=["worker"]), member("b")
    assert [a.ref("worker").call("double", number) for number in range(5)] == [0, 2, 4, 6, 8]
    until(lambda: site.server.stored("bulkheads_pool_worker") == 0)
    (stream,) = site.server.store.glob("jetstream/*/streams/bulkheads_pool_worker")
    until(
        lambda: (stream / "obs/normal/o.dat").read_bytes()[2:4] == b"\5\5"
    )  # the consumer's place, as saved
    site.server.kill()
    if (
        files == "gone"
    ):  # what a kill sometimes does: the stream counts from 1 again, and its consumers do not
        shutil.rmtree(stream / "msgs")
    site.server.start()
    assert a.ref("worker").call("double", 21, timeout_s=20) == 42


def test_work_from_a_queue_that_was_lost_settles_nothing_in_the_new_one(site, member, begun, tmp_path):
    a, b = site.node("a", pools=["worker"]), member("b")
    first = a.ref("worker").send("hold", str(tmp_path / "gate"))
    until(begun)
    a.stop()
    site.server.kill()
    shutil.rmtree(site.server.store)
    site.server.start()
    c = site.node("c", pools=["worker"])
    second = c.ref("worker").send("double", 2)
    until(lambda: len(b.events(kind="joined")) == 2 and site.server.stored("bulkheads_pool_worker"))
    b.pause("worker")
    (tmp_path / "gate").touch()
    assert site.node("a", pools=["worker"]).result(first, 30) == "b"
    b.resume("worker")
    assert c.result(second, 30) == 4


def test_a_dead_letter_is_retried_through_the_pool(site, member):
    a, b = site.node("a", pools=["worker"]), member("b")
    sent = a.ref("worker").send("double", "two")
    until(b.dead_letters)
    b.pause("worker")
    c = member("c")
    b.retry_dead_letter(sent, payload=2)
    assert b.result(sent, 30) == 4
    assert c.status()["worker"].handled == 1


def test_a_pool_that_subscribes_gets_one_copy(member):
    nodes = [member(name, subscribe=["news"]) for name in "ab"]
    meet(*nodes)
    for number in range(50):
        nodes[0].publish("news", "keep", number)
    nodes[0].drain()
    heard = [
        number
        for node, name in zip(nodes, "ab", strict=True)
        for number in node.ref(f"worker@{name}").call("heard")
    ]
    assert sorted(heard) == list(range(50))


def test_what_the_queue_cannot_carry_runs_at_home_or_is_refused(site, member):
    a, b = site.node("a", pools=["worker"]), member("b")
    blob = os.urandom(2**20)
    assert b.ref("worker").call("echo", blob) == blob
    with pytest.raises(CallFailed, match=r"too_large.*max_payload"):
        a.ref("worker").call("echo", blob)
    a.ref("worker").send("echo", blob)
    assert [letter.payload for letter in until(a.dead_letters)] == [blob]


@pytest.mark.slow
def test_a_pool_that_nobody_lists_is_unknown(site):
    with pytest.raises(UnknownActor, match="no node lists 'wroker'"):
        site.node("a", timeout_s=2).ref("wroker@*").call("heard")


class Relay(Actor):
    def __init__(self, label: str, log: str):
        self.label, self.log = label, log

    @handler
    def hold(self, gate: str) -> str:
        note(self.log, self.label)
        wait_for_file(gate)
        self.ctx.ref("sink@a").send("keep", ord(self.label))
        return self.label

    @handler
    def pass_on(self, number: int) -> None:
        self.ctx.forward("sink@a", "keep")


@pytest.fixture
def relays(site, tmp_path):
    def start(name, **cluster):
        worker = Child("worker", Relay, args={"label": name, "log": str(tmp_path / "log")})
        return site.node(name, worker, pools=["worker"], **{"timeout_s": 2} | cluster)

    return site.node("a", Child("sink", Keeper), expose=["sink"], pools=["worker"], timeout_s=2), start


def test_a_job_that_runs_on_two_nodes_has_its_output_seen_once(relays, begun, tmp_path):
    a, b = relays[0], relays[1]("b")
    reply = a.ref("worker").submit("hold", str(tmp_path / "gate"))
    until(lambda: begun() == ["b"])
    kill(bridge := b.stats().bridge_pid, signal.SIGSTOP)
    c = relays[1]("c")
    until(lambda: begun() == ["b", "c"])
    (tmp_path / "gate").touch()
    reply.result(30)
    with contextlib.suppress(ProcessLookupError):  # it may have been replaced
        kill(bridge, signal.SIGCONT)
    until(lambda: (b.stats().queued, c.stats().queued) == (0, 0))
    assert (
        len(a.ref("sink").call("kept")) == b.status()["worker"].handled == c.status()["worker"].handled == 1
    )


def test_output_that_awaits_its_claim_outlives_the_supervisor_process(site, relays, begun, tmp_path):
    a, b = relays[0], relays[1]("b", timeout_s=30)
    message_id = a.ref("worker").send("hold", str(tmp_path / "gate"))
    until(begun)
    site.server.kill()
    (tmp_path / "gate").touch()
    until(lambda: not b.status()["worker"].running)
    b.inject_fault("kill_supervisor")
    until(lambda: b.events(kind="recovered"))
    site.server.start()
    assert a.result(message_id, 30) == "b"
    assert (until(lambda: a.ref("sink").call("kept")), begun()) == ([ord("b")], ["b"])


def test_a_pools_job_can_be_forwarded(relays):
    relays[1]("b")
    assert relays[0].ref("worker").call("pass_on", 7, timeout_s=30) == 1


def test_a_job_that_the_server_confirmed_and_lost_is_queued_again(site, member, tmp_path):
    a, b = site.node("a", pools=["worker"]), member("b", replicas=1)
    (gate := tmp_path / "gate").touch()
    b.pause("worker")
    kept = a.ref("worker").submit("hold", str(gate))
    until(lambda: site.server.stored("bulkheads_pool_worker") == 1)
    site.server.process.terminate()
    site.server.process.wait()
    shutil.copytree(site.server.store, synced := tmp_path / "synced")
    site.server.start()
    lost = a.ref("worker").submit("hold", str(gate))
    until(lambda: site.server.stored("bulkheads_pool_worker") == 2)
    a.flush()
    site.server.kill()
    shutil.rmtree(site.server.store)
    synced.rename(site.server.store)
    site.server.start()
    b.resume("worker")
    assert [kept.result(30), lost.result(30), len(notes(tmp_path / "log"))] == ["b", "b", 2]


def test_a_job_of_17_mb_is_taken_if_the_server_carries_it(site):
    site.serve("max_payload: 32MB")
    a = site.node("a", pools=["worker"])
    site.node("b", Child("worker", Keeper), pools=["worker"])
    assert [a.ref("worker").call("take", bytes(size), timeout_s=30) for size in (17_000_000, 1)] == [
        17_000_000,
        1,
    ]


def test_an_accounts_own_payload_limit_is_kept(site, monkeypatch):
    monkeypatch.setenv("NATS_WORD", "dummy")
    user = "users: [{ user: app, password: dummy }]"
    site.serve(f"accounts {{ A {{ jetstream: enabled, limits: {{ max_payload: 65536 }}, {user} }} }}")
    login = {"user": "app", "password_env": "NATS_WORD", "pools": ["worker"]}
    a = site.node("a", **login)
    site.node("b", Child("worker", Keeper), expose=["worker"], **login)
    assert a.ref("worker@b").call("take", bytes(100_000), timeout_s=30) == 100_000
    with pytest.raises(CallFailed, match="too_large"):
        a.ref("worker").call("take", bytes(100_000), timeout_s=30)
    assert a.ref("worker").call("take", b"x", timeout_s=30) == 1
