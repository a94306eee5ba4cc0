"""Each bound holds under many senders, large mail and long waits."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import TESTS, kill, sized, until
from support.actors.node import Keeper
from support.machine import can_unshare

from bulkheads import CallFailed, Child, MailboxFull, NodeDown, Supervisor, connect
from bulkheads.monitoring import check_health
from bulkheads.protocols import frames
from bulkheads.runtime.client import room as room_wait
from bulkheads.supervisor.core.mail import parking
from bulkheads.supervisor.server import outflow, router_socket
from bulkheads.testing import Harness

MB = 2**20


@pytest.fixture(autouse=True)
def _short_wait_for_room(monkeypatch):
    monkeypatch.setattr(room_wait, "MAILBOX_WAIT_S", 1.0)


def send_until_full(send):
    with contextlib.suppress(MailboxFull):
        for number in range(100_000):
            send(number)
    return number


@pytest.mark.parametrize(
    ("limit", "size", "most"), [({"mailbox_size": 1000}, 0, 1050), ({"mailbox_mb": 8}, 3 * MB, 3)]
)
def test_many_handles_share_one_mailboxs_room(run, limit, size, most):
    node = run(Child("a", Keeper, **limit))
    node.pause("a")
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(sized(30, 200)) as threads:
        refs = [stack.enter_context(connect(node.state_dir)).ref("a") for _ in range(sized(30, 200))]
        sent = sum(threads.map(lambda ref: send_until_full(lambda _: ref.send("take", bytes(size))), refs))
    assert most * 0.9 <= node.status()["a"].queued == sent <= most


def test_credit_that_idle_handles_hold_is_given_to_one_that_needs_it(run):
    node = run(Child("a", Keeper, mailbox_size=8))
    with contextlib.ExitStack() as stack:
        for number in range(20):
            stack.enter_context(connect(node.state_dir)).ref("a").call("keep", number)
        node.pause("a")
        assert send_until_full(lambda _: node.ref("a").send("take")) == 8


def test_threads_that_share_a_handle_get_room_in_the_order_that_they_asked(run, monkeypatch):
    monkeypatch.setattr(room_wait, "MAILBOX_WAIT_S", 60.0)
    node = run(Child("a", Keeper, mailbox_size=1))
    node.pause("a")
    node.ref("a").send("take")
    line = node._client.outgoing.outbox.allowance("a").line
    with ThreadPoolExecutor(20) as threads:
        sends = []
        for count in range(1, 21):
            sends.append(threads.submit(node.ref("a").send, "take"))
            until(lambda count=count: len(line) == count)
        node.resume("a")
    ids = [send.result() for send in sends]
    assert ids == sorted(ids)


def test_long_keys_take_room(run):
    node = run(Child("a", Keeper, keyed=True, mailbox_mb=1))
    node.pause("a")
    assert send_until_full(lambda number: node.ref("a", f"{number:05}" * 20_000).send("take")) == 11


def test_delayed_mail_has_room_of_its_own(run):
    node = run(Child("a", Keeper, mailbox_size=5))
    assert send_until_full(lambda _: node.ref("a").send("take", delay_s=3600)) == 5
    with pytest.raises(MailboxFull, match="among its delayed and parked"):
        node.ref("a").send("take", delay_s=3600)
    assert node.ref("a").call("keep", 1, timeout_s=10) == 1


def test_parked_mail_keeps_nothing_out_and_comes_back_whole(run):
    node = run(Child("a", Keeper, mailbox_size=5, mailbox_mb=1))
    replies = [node.ref("a").submit("wait", bytes(size)) for size in range(100_000, 600_000, 10_000)]
    until(lambda: node.status()["a"].parked == 50)
    node.ref("a").call("keep", 1, timeout_s=10)
    node.wake("kept")
    assert [reply.result(30) for reply in replies] == list(range(100_000, 600_000, 10_000))


@pytest.mark.parametrize("kind", ["wait", "remind"])
def test_what_handlers_park_or_delay_past_the_mailboxs_size_is_not_held_in_memory(kind):
    with Harness(Supervisor("root", [Child("a", Keeper, mailbox_mb=1)])) as node:
        for _ in range(40):
            node.ref("a").send(kind, bytes(200_000) if kind == "wait" else 200_000, ttl_s=60)
        node.drain()
        assert sum(len(envelope.payload) for envelope in node._box("a")) < 1.3 * MB
        node.advance(61)
        letters = [len(letter.payload) for letter in node.dead_letters()]
        assert (letters, node.status()["a"].handled) == (([200_000] * 40, 0) if kind == "wait" else ([], 80))


def test_the_number_of_parked_messages_has_a_bound(monkeypatch):
    monkeypatch.setattr(parking, "MAX_PARKED", 3)
    with Harness(Supervisor("root", [Child("a", Keeper)])) as node:
        for _ in range(4):
            node.ref("a").send("wait", b"")
        node.drain()
        assert [letter.reason for letter in node.dead_letters()] == ["too_many_parked"]


STOPPED_CLIENT = """
import os, signal, sys, bulkheads
node = bulkheads.connect(sys.argv[1])
replies = [node.ref("a").submit("make", 200_000) for _ in range(400)]
node.flush()
os.kill(os.getpid(), signal.SIGSTOP)
print(sum(len(reply.result(60)) for reply in replies))
"""


def waiting_files(pid):
    links = (entry.path for entry in os.scandir(f"/proc/{pid}/fd"))
    return [
        link
        for link in links
        if os.path.islink(link) and os.readlink(link).endswith("(deleted)") and os.stat(link).st_size > MB
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("durable", [True, False])
def test_replies_for_a_stopped_client_wait_on_the_disk_and_all_arrive(run, durable):
    node = run(Child("a", Keeper, durable=durable))
    node.pause("a")
    with subprocess.Popen(
        [sys.executable, "-c", STOPPED_CLIENT, node.state_dir], stdout=subprocess.PIPE
    ) as process:
        try:
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            node.resume("a")
            node.drain(60)
            assert os.stat(*waiting_files(node.pid)).st_size > 30 * MB
        finally:
            kill(process.pid, signal.SIGCONT)
        assert int(process.stdout.read()) == 400 * 200_000


def test_a_handle_that_has_missed_frames_is_welcomed_anew(tmp_path, own_tmpdir, monkeypatch):
    monkeypatch.setattr(outflow, "MAX_WAITING_BYTES", 4 * MB)
    board = router_socket.RouterSocket(b"ipc://" + os.fsencode(os.environ["TMPDIR"] + "/s"), tmp_path)
    sent = []
    monkeypatch.setattr(board, "_send", lambda _, data: sent.append(len(data)) or True)
    board.send("a" * 12, frames.Welcome(frames.PROTOCOL, 1))
    for _ in range(100):
        board.send("a" * 12, frames.Goodbye("x" * MB))
    board.close()
    assert sum(sent) < 18 * MB
    assert board._hear_pong("a" * 12) == [("a" * 12, frames.Hello(frames.PROTOCOL))]


def disk_bytes(node):
    return sum(path.stat().st_size for path in node.state_dir.glob("journal.db"))


def test_a_few_delayed_messages_do_not_keep_the_history_around_them(run):
    node = run(Child("a", Keeper), retention_mb=2)
    delayed = []
    for number in range(3000):
        node.ref("a").send("take", bytes(10_000))
        if number % 20 == 0:
            delayed.append(node.ref("a").send("take", b"later", delay_s=3600))
    node.drain(60)
    until(lambda: node.stats().journal_bytes < 5 * MB)
    node.stop()
    node = run(Child("a", Keeper), retention_mb=2)
    assert (node.status()["a"].queued, node.history.message(delayed[70]).payload) == (150, b"later")


def test_kept_replies_have_a_bound_and_their_keys_stay(run):
    node = run(Child("a", Keeper), retention_mb=4)
    for number in range(200):
        node.ref("a").call("make", 100_000, idempotency_key=str(number))
    until(lambda: node.stats().journal_bytes < 7 * MB)
    assert len(node.ref("a").call("make", 1, idempotency_key="199")) == 100_000
    with pytest.raises(CallFailed, match=r"outcome_unknown.*was handled"):
        node.ref("a").call("make", 1, idempotency_key="0")
    assert node.status()["a"].handled == 200


def test_dead_letters_are_kept_and_reported_and_their_space_goes_back_to_the_disk(run):
    node = run(Child("a", Keeper), retention_mb=2)
    for _ in range(200):
        node.ref("a").send("refuse", bytes(100_000))
    node.drain(60)
    letters = node.dead_letters()
    assert len(letters) == 200
    assert check_health(node).reasons[0].startswith("Dead letters take 19.")
    until(lambda: disk_bytes(node) > 12 * MB)
    node.purge_dead_letters([letter.id for letter in letters])
    until(lambda: disk_bytes(node) < 7 * MB)
    assert check_health(node)


SMALL_VOLUME = """
import subprocess, sys, bulkheads, support.actors.node
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", sys.argv[1]], check=True)
tree = bulkheads.Supervisor("root", [bulkheads.Child("a", support.actors.node.Keeper)])

def works(size):
    try:
        return node.ref("a").call("take", bytes(size), timeout_s=30) == size
    except bulkheads.StorageFull:
        return False

with bulkheads.start(tree, state_dir=sys.argv[1] + "/state") as node:
    print(all(works(100_000) for _ in range(600)))
    support.until(lambda: works(8 * 2**20))
    node.pause("a")
    try:
        for _ in range(1000):
            node.ref("a").send("take", bytes(100_000))
            node.flush()
    except bulkheads.StorageFull:
        print(bool(node.stats().storage_error))
    node.resume("a")
    support.until(lambda: works(100_000))
    print(node.dead_letters())
"""


@can_unshare
def test_a_journal_on_a_small_volume_prunes_itself_and_goes_on(tmp_path):
    command = ["unshare", "-rm", sys.executable, "-c", SMALL_VOLUME, tmp_path]
    done = subprocess.run(command, cwd=TESTS, capture_output=True, text=True)
    assert done.stdout.split() == ["True", "True", "[]"], done.stderr


FEW_DESCRIPTORS = """
import resource, sys, bulkheads
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
with bulkheads.start(bulkheads.Supervisor("root"), state_dir=sys.argv[1]) as node:
    print(node.pid, flush=True)
    sys.stdin.read()
"""


@pytest.mark.skipif(
    resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 1024, reason="the handles need descriptors"
)
def test_handles_past_the_descriptor_limit_are_refused_even_all_at_once(tmp_path):
    def join(_):
        try:
            return connect(tmp_path, wait_s=0)
        except NodeDown as error:
            return str(error)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FEW_DESCRIPTORS, tmp_path], **pipes) as process:
        pid = int(process.stdout.readline())
        with ThreadPoolExecutor(40) as threads:
            found = list(threads.map(join, range(100)))
        handles = [each for each in found if not isinstance(each, str)]
        try:
            assert (len(handles), handles[0].stats().supervisor_pid) == (53, pid)
            assert all("ulimit -Hn" in each for each in found if isinstance(each, str))
            handles.pop().close()
            handles.append(connect(tmp_path, wait_s=0))
        finally:
            for handle in handles:
                handle.close()
