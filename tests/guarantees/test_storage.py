"""Faults of the disk, the journal, the socket and the descriptor table."""

import contextlib
import os
import random
import shutil
import sqlite3
import subprocess
import sys
import time

import pytest
import zmq
from support import TESTS, full_disk, until
from support.actors.faults import Keeper, Stage, puppet

import bulkheads
from bulkheads import JournalError, StartFailed, StorageFull
from bulkheads.protocols import frames
from bulkheads.protocols.envelope import new_origin
from bulkheads.runtime.system.statedir import read_address
from bulkheads.supervisor.journal.schema import FILE_NAME, FORMAT

PRELUDE = """
import os, resource, sys
from pathlib import Path
import bulkheads
from support.actors.faults import Keeper, Stage, puppet
from bulkheads.runtime.system.statedir import read_address
from support import until

folder = Path.cwd()

def start(*children):
    return bulkheads.start(bulkheads.Supervisor("root", children), state_dir="disk/state")
"""

SMALL_DISK = """
with start(puppet("a", folder, Keeper)) as node:
    stage = Stage(node, folder)
    stage.call("a", ("keep", "before"))
    with open("disk/filler", "wb", buffering=0) as filler:
        try:
            while True:
                filler.write(bytes(4096))
        except OSError:
            pass
    try:
        stage.call("a", ("evaluate", "0 #" + "x" * 500_000), ("keep", "refused"))
    except bulkheads.StorageFull:
        print("refused")
    if "kill" in sys.argv:
        stage.kill_supervisor()
        second = node.pid
        until(lambda: node.pid != second or read_address(node.state_dir).supervisor_pid == second)
    os.unlink("disk/filler")
    until(lambda: node.stats().storage_error is None)
    print(until(lambda: stage.call_if_room("a", ("keep", "after"), ("kept",))))
"""

FEW_DESCRIPTORS = """
resource.setrlimit(resource.RLIMIT_NOFILE, (160, 160))
with start(puppet("a", folder)) as node:
    stage, pid = Stage(node, folder), node.pid
    try:
        for number in range(100):
            stage.add(f"child{number}")
    except bulkheads.ChildError as error:
        print(repr(error))
    print(stage.call("a", ("catch", "spawn", "helper")))
    node.terminate_child("child0")
    node.delete_child("child0")
    stage.call("a", ("spawn", "helper"))
    print(stage.call("helper", ("note", "there is room again")))
    assert node.pid == pid
"""


def run_host(folder, code, *args, prefix=()):
    done = subprocess.run(
        [*prefix, sys.executable, "-c", PRELUDE + code, *args],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(TESTS)},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_a_full_disk_refuses_mail_and_work_resumes_with_room(run, tmp_path):
    stage = Stage(run(puppet("a", tmp_path, Keeper)), tmp_path)
    node, pid = stage.node, stage.node.pid
    stage.call("a", ("keep", "before"))
    with full_disk(node):
        stage.send("a", ("note", "buffered"), ("keep", "buffered"))
        with pytest.raises(StorageFull):
            node.flush()
        with pytest.raises(StorageFull):
            stage.send("a", ("keep", "refused"))
        with pytest.raises(StorageFull):
            stage.call("a", ("keep", "refused"))
        assert node.stats().storage_error
        assert node.status()["a"].state == "running"
        assert stage.log() == []
    assert until(lambda: stage.call_if_room("a", ("kept",))) == ["before", "buffered"]
    assert (node.pid, node.stats().storage_error) == (pid, None)


def test_a_call_that_a_full_disk_refused_never_runs(run, tmp_path):
    stage = Stage(run(puppet("a", tmp_path, Keeper)), tmp_path)
    stage.call("a", ("keep", "before"))
    with full_disk(stage.node), pytest.raises(StorageFull):
        stage.call("a", ("keep", "refused"))
    assert until(lambda: stage.call_if_room("a", ("kept",))) == ["before"]


@pytest.mark.parametrize("ending", ["room", "kill"])
def test_a_full_disk_holds_back_a_reply_and_output_that_it_cannot_store(run, tmp_path, ending):
    stage = Stage(run(puppet("sink", tmp_path), puppet("a", tmp_path, Keeper)), tmp_path)
    reply = stage.submit("a", ("hold", "gate"), ("send", "sink", ("note", "output")), ("keep", 1))
    stage.arrival("gate")
    with full_disk(stage.node):
        stage.open("gate")
        until(lambda: stage.node.stats().storage_error)
        stage.node.status()
        assert (reply.done(), stage.log()) == (False, [])
        if ending == "kill":
            stage.kill_supervisor()
    assert reply.result() == 1
    stage.drain()
    assert stage.log() == ["output"]


@pytest.mark.slow
def test_a_step_waits_out_a_full_disk_and_its_handler_is_not_killed_for_it(run, tmp_path):
    stage = Stage(run(puppet("a", tmp_path, handler_timeout_s=2)), tmp_path)
    reply = stage.submit("a", ("step", "s", ("hold", "gate")), ("note", "past the step"), ("attempt",))
    stage.arrival("gate")
    with full_disk(stage.node):
        stage.open("gate")
        until(lambda: stage.node.stats().storage_error)
        time.sleep(2.5)  # the outage itself, longer than the deadline
        assert stage.log() == []
    assert reply.result() == 1
    assert stage.events("crashed") == []


@pytest.mark.slow
def test_a_node_on_a_full_disk_can_be_stopped_and_loses_nothing(run, tmp_path):
    child = puppet("a", tmp_path, Keeper)
    stage = Stage(run(child), tmp_path)
    stage.send("a", ("hold", "gate"), ("keep", 1))
    stage.arrival("gate")
    with contextlib.suppress(ProcessLookupError), full_disk(stage.node):
        stage.open("gate")
        until(lambda: stage.node.stats().storage_error)
        stage.node.stop()
    assert Stage(run(child), tmp_path).call("a", ("kept",)) == [1]


@pytest.mark.parametrize("also", ["nothing", "kill"])
@pytest.mark.slow
def test_a_really_full_file_system(tmp_path, also):
    (tmp_path / "disk").mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=4m none disk && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], cwd=tmp_path).returncode:
        pytest.skip("a private tmpfs cannot be mounted here")
    assert run_host(tmp_path, SMALL_DISK, also, prefix=mounted) == ["refused", "['before', 'after']"]


@pytest.fixture(scope="module")
def journal(tmp_path_factory):
    """The bytes of a sound journal that has mail waiting."""
    folder = tmp_path_factory.mktemp("sound")
    with bulkheads.start(bulkheads.Supervisor("root", [puppet("a", folder)]), state_dir=folder) as node:
        node.pause("a")
        for number in range(500):
            node.ref("a").send("do", [("note", number)])
    return (folder / FILE_NAME).read_bytes()


def overwrite(path, offset, length):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(random.Random(0).randbytes(length))


def execute(path, sql):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(sql)


DAMAGE = {
    "header": lambda path: overwrite(path, 0, 100),
    "pages": lambda path: overwrite(path, 8192, path.stat().st_size - 8192),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "foreign": lambda path: (path.unlink(), execute(path, "CREATE TABLE theirs (x)")),
    "newer": lambda path: execute(path, f"PRAGMA user_version = {FORMAT + 1}"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_or_newer_journal_is_reported_and_left_untouched(run, tmp_path, journal, damage):
    path = tmp_path / "state" / FILE_NAME
    path.parent.mkdir()
    path.write_bytes(journal)
    DAMAGE[damage](path)
    before, word = path.read_bytes(), "newer" if damage == "newer" else "damaged"
    with pytest.raises(StartFailed, match=word) as raised:
        run(puppet("a", tmp_path))
    assert str(path) in str(raised.value)
    with pytest.raises(JournalError, match=word):
        bulkheads.reset_state(path.parent, "a")
    assert path.read_bytes() == before


def test_malformed_frames_are_dropped_and_counted(run, tmp_path):
    stage = Stage(run(puppet("a", tmp_path)), tmp_path)
    node, pids = stage.node, stage.processes()
    hello = frames.pack(frames.Hello(frames.PROTOCOL, 0))
    bad = [
        [b""],
        [b"\xc1"],
        [hello[:-1]],
        [hello, hello],
        [b"\x91" * 100_000],
        [b"\xdd\xff\xff\xff\xff"],
        [frames.pack(frames.Connected())],
        *([random.Random(seed).randbytes(64)] for seed in range(20)),
    ]
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.identity = 0, new_origin().encode()
        socket.connect(os.fsdecode(read_address(node.state_dir).endpoint))
        for parts in bad:
            socket.send_multipart(parts)
        until(lambda: node.stats().malformed_frames >= len(bad))
    assert stage.call("a", ("note", "unharmed")) == "unharmed"
    assert (node.stats().malformed_frames, stage.processes()) == (len(bad), pids)


@pytest.mark.slow
def test_near_the_descriptor_limit_spawns_are_refused(tmp_path):
    refusal, spawned, later = run_host(tmp_path, FEW_DESCRIPTORS)
    assert "file descriptors" in refusal
    assert spawned == "['ChildError', 'start_failed']"
    assert later == "there is room again"
