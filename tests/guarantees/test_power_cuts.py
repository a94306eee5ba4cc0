"""What is confirmed is on the disk, and a slow disk holds up nothing else. A shim sees every sync."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import wait

import pytest
from support import TESTS, note, notes, sized, until

from bulkheads import Actor, Child, Supervisor, handler, start

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not (shutil.which("cc") or os.environ.get("BULKHEADS_REQUIRE_CC")),
    reason="the shim needs Linux and a C compiler",
)


class Books(Actor):
    state: list[int] = []  # noqa: RUF012

    def __init__(self, log: str):
        self.log = log

    @handler
    def add(self, item: tuple[int, bytes]) -> None:
        self.state.append(item[0])

    @handler
    def once(self, number: int) -> None:
        note(self.log, f"ran message {number}")

    @handler
    def step(self, number: int) -> None:
        self.ctx.step("pay", lambda: note(self.log, f"ran step {number}"), repeat=False)

    @handler
    def read(self) -> list[int]:
        return self.state


def tree(log, **limits):
    args = {"log": str(log)}
    return Supervisor(
        "root", [Child("books", Books, args=args, **limits), Child("once", Books, args=args, max_attempts=1)]
    )


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    library = tmp_path_factory.mktemp("shim") / "disk.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, (TESTS / "support" / "disk_shim.c")], check=True)
    return library


@pytest.fixture
def syncs(shim, tmp_path, monkeypatch):
    """The folder in which the shim keeps what is synced under `tmp_path / "state"`."""
    (folder := tmp_path / "syncs").mkdir()
    for name, value in {"LD_PRELOAD": shim, "DISK_WATCHED": tmp_path / "state", "DISK_SYNCS": folder}.items():
        monkeypatch.setenv(name, str(value))
    yield folder
    shutil.rmtree(folder)


def work(node, log):
    def confirmed(numbers):
        for number in numbers:
            note(log, f"confirmed {number}")

    books = node.ref("books")
    for number in range(6):
        books.call("add", (number, bytes(300_000 * (number % 2))))  # every other one has a file of its own
        confirmed([number])
        node.ref("once").send("once", number)
        books.send("step", number)
        books.send("add", (100 + number, bytes(300_000 * (number % 3 == 0))))
        node.flush()
        confirmed([100 + number])
    for number in range(200, 250):  # enough for a checkpoint
        books.send("add", (number, bytes(200_000)))
    node.flush()
    confirmed(range(200, 250))
    for number in range(300, 303):
        books.call("add", (number, b""))
        confirmed([number])


def rebuild(syncs, latest, inode, folder):
    """As the disk would be after a power cut: nothing but what was synced."""
    folder.mkdir()
    for kind, number, name in map(str.split, notes(syncs / latest[inode]) if inode in latest else ()):
        if kind == "folder":
            rebuild(syncs, latest, number, folder / name)
        elif number in latest:
            shutil.copy(syncs / latest[number], folder / name)
        else:
            (folder / name).touch()


def cuts(syncs):
    """Just before each sync ends, and at the end: what is on the disk, and what has happened."""
    latest, events = {}, []
    for line in notes(syncs / "log"):
        if line.startswith("sync"):
            yield dict(latest), list(events)
            latest.update([line.split()[1:]])
        else:
            events.append(line)
    yield latest, events


@pytest.mark.cold
@pytest.mark.parametrize("every", [8, pytest.param(sized(2, 1), marks=pytest.mark.slow)])
def test_a_power_cut_at_any_point_loses_nothing_confirmed_and_repeats_nothing(
    syncs, tmp_path, monkeypatch, every
):
    with start(tree(syncs / "log"), state_dir=tmp_path / "state") as node:
        work(node, syncs / "log")
    monkeypatch.delenv("LD_PRELOAD")
    points = [cut for cut in cuts(syncs) if cut[1]][::-every]
    assert len(points) >= 40 // every
    for latest, events in points:
        rebuild(syncs, latest, str((tmp_path / "state").stat().st_ino), after := tmp_path / "after")
        with start(tree(after / "ran"), state_dir=after) as node:
            node.drain(60)
            added, reasons = node.ref("books").call("read"), {letter.reason for letter in node.dead_letters()}
        ran = [event for event in events if event.startswith("ran")] + notes(after / "ran")
        assert {int(event.split()[1]) for event in events if event.startswith("confirmed")} <= set(added)
        assert (len(added), len(ran)) == (len(set(added)), len(set(ran)))
        assert reasons <= {"interrupted"}
        shutil.rmtree(after)


@pytest.mark.cold
def test_without_fsync_a_call_is_confirmed_before_any_sync(syncs, tmp_path):
    with start(tree(tmp_path / "log"), state_dir=tmp_path / "state", fsync=False) as node:
        before = notes(syncs / "log")
        node.ref("books").call("add", (1, b""))
        assert notes(syncs / "log") == before


@pytest.mark.cold
@pytest.mark.parametrize("fsync", [True, False], ids=["a sync", "a checkpoint"])
def test_a_slow_disk_holds_up_neither_heartbeats_nor_status(syncs, tmp_path, fsync):
    limits = {"heartbeat_timeout_s": 0.5, "handler_timeout_s": 1}
    with start(tree(tmp_path / "log", **limits), state_dir=tmp_path / "state", fsync=fsync) as node:
        books, begun = node.ref("books"), len(list(syncs.iterdir()))
        books.call("add", (0, b""))
        pids = node.status()["books"].pids
        (syncs / "slow").touch()
        try:
            replies = []
            while not fsync and len(list(syncs.iterdir())) == begun + 1:
                replies.append(books.submit("add", (1, bytes(200_000))))
                wait(replies, 0.2)
            replies.append(books.submit("step", 2))
            until(lambda: len(list(syncs.iterdir())) > begun + 1)
            ends_at = time.monotonic() + 2  # twice the longest limit
            until(lambda: node.status(timeout_s=10)["books"].pids != pids or time.monotonic() > ends_at)
            assert not replies[-1].done()
        finally:
            (syncs / "slow").unlink()
        assert {reply.result(30) for reply in replies} == {None}
        assert (node.status()["books"].pids, node.events(kind="crashed")) == (pids, [])
