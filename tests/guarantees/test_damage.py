"""Files that are damaged, removed or copied: nothing wrong is delivered, and the truth is told."""

import os
import shutil
import signal
import sqlite3
import subprocess
import threading
from contextlib import closing

import pytest
from support import is_alive, kill, until
from support.actors.node import Keeper
from warm import COMMAND

from bulkheads import CallFailed, Child, JournalError, NodeDown, StartFailed, backup, connect
from bulkheads.monitoring import check_health
from bulkheads.runtime.system import statedir

MARK = 0x11223344


def flip(path, old=b"\x11\x22\x33\x44"):
    data = path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, old[:-1] + b"!"))


def socket_folder(node):
    return statedir.socket_of(statedir.read_address(node.state_dir).endpoint).parent


def stopped(run, use, *children):
    node = run(*children or [Child("a", Keeper)])
    use(node)
    node.flush()
    node.stop()
    return node.state_dir / "journal.db"


def test_damaged_mail_stops_the_start_and_names_the_file(run):
    flip(stopped(run, lambda node: (node.pause("a"), node.ref("a").send("keep", MARK))))
    with pytest.raises(StartFailed, match=r"journal\.db is damaged"):
        run(Child("a", Keeper))


def test_a_damaged_large_payload_fails_that_message_alone(run):
    def use(node):
        node.pause("a")
        node.ref("a").send("take", b"\x11\x22\x33\x44" + bytes(300_000))
        node.ref("a").send("keep", 1)

    flip(*stopped(run, use).with_suffix(".large").iterdir())
    node = run(Child("a", Keeper))
    node.resume("a")
    assert (node.ref("a").call("kept"), [letter.reason for letter in node.dead_letters()]) == (
        [1],
        ["payload_lost"],
    )


def test_a_damaged_state_fails_that_key_alone_until_it_is_reset(run):
    child = Child("a", Keeper, keyed=True)
    journal = stopped(run, lambda node: [node.ref("a", key).call("keep", 7) for key in "xy"], child)
    with closing(sqlite3.connect(journal)) as db, db:
        (body,) = db.execute("SELECT body FROM states WHERE name = 'a/x'").fetchone()
        db.execute("UPDATE states SET body = ? WHERE name = 'a/x'", (body[:-1] + b"\x08",))
    node = run(child)
    with pytest.raises(CallFailed, match=r"journal\.db is damaged.*restart a/x --reset-state"):
        node.ref("a", "x").call("kept")
    node.restart("a/x", reset_state=True)
    assert [node.ref("a", key).call("kept") for key in "xy"] == [[], [7]]


def test_a_damaged_step_fails_that_message_and_a_retry_runs_it_again(run):
    flip(stopped(run, lambda node: (node.ref("a").send("pay", "cents"), node.drain())), b"CENTS")
    node = run(Child("a", Keeper))
    (letter,) = node.dead_letters()
    assert (letter.reason, "'quote'" in letter.error) == ("damaged", True)
    node.retry_dead_letter(letter.id)
    node.drain()
    assert (node.status()["a"].parked, node.dead_letters()) == (1, [])


def test_damage_that_is_met_later_stops_the_node_at_once_and_is_no_full_disk(run):
    journal = stopped(run, lambda node: node.ref("a").submit("refuse", b"x").exception())
    with closing(sqlite3.connect(journal)) as db:
        (page,) = db.execute("SELECT rootpage FROM sqlite_schema WHERE name = 'dead_by_trace'").fetchone()
    node = run(Child("a", Keeper))
    with open(journal, "r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(bytes(4096))
    with pytest.raises(NodeDown, match=r"journal\.db is damaged"):
        node.ref("a").call("refuse", b"y")
    assert node.history.events(kind="recovered") == []


def test_a_log_that_is_cut_short_is_refused_until_the_mark_is_removed(run, tmp_path):
    node = run(Child("a", Keeper))
    for number in range(50):
        node.ref("a").call("keep", number)
    shutil.copytree(
        node.state_dir, copy := tmp_path / "copy", ignore=shutil.ignore_patterns("bulkheads-*", "*-shm")
    )
    os.truncate(copy / "journal.db-wal", (copy / "journal.db-wal").stat().st_size // 2)
    with pytest.raises(StartFailed, match=r"journal\.db-wal is cut short.*journal\.mark"):
        run(Child("a", Keeper), state_dir=copy)
    (copy / "journal.mark").unlink()
    assert len(run(Child("a", Keeper), state_dir=copy).ref("a").call("kept")) < 50


@pytest.mark.parametrize("pattern", ["journal.*", "journal.db-wal", "journal.db"])
def test_a_journal_that_is_removed_is_written_again_whole(run, pattern):
    node = run(Child("a", Keeper))
    node.ref("a").call("keep", 1)
    pid = node.pid
    for path in node.state_dir.glob(pattern):
        path.unlink()
    node.ref("a").call("keep", 2)
    until(lambda: node.pid != pid)
    assert node.ref("a").call("kept") == [1, 2]


def test_if_its_supervisor_process_dies_first_no_empty_journal_takes_its_place(run):
    node = run(Child("a", Keeper))
    kill(node.pid, signal.SIGSTOP)
    for path in node.state_dir.glob("journal.db*"):
        path.unlink()
    kill(node.pid)
    with pytest.raises(NodeDown, match=r"journal\.db is missing"):
        node.wait(30)
    with pytest.raises(StartFailed, match=r"journal\.db is missing"):
        run(Child("a", Keeper))


def test_a_journal_that_is_replaced_stops_the_node_and_both_are_kept(run, tmp_path):
    node = run(Child("a", Keeper))
    node.ref("a").call("keep", 1)
    backup(node.state_dir, tmp_path / "old")
    node.ref("a").call("keep", 2)
    (tmp_path / "old/journal.db").replace(node.state_dir / "journal.db")
    with pytest.raises(NodeDown, match="was replaced while its node ran"):
        node.wait(30)
    (node.state_dir / "journal.rescued").replace(node.state_dir / "journal.db")
    assert run(Child("a", Keeper)).ref("a").call("kept") == [1, 2]


def test_the_socket_the_address_and_the_lock_are_made_again(run):
    node = run(Child("a", Keeper))
    shutil.rmtree(socket_folder(node))
    for name in ("node.json", "lock", "journal.mark"):
        (node.state_dir / name).unlink()
    until(lambda: len(node.events(kind="file_restored")) == 4)
    node.inject_fault("kill", "a")
    with connect(node.state_dir) as guest:
        assert guest.ref("a").call("keep", 1) == 1
    with pytest.raises(StartFailed, match="already running"):
        run(Child("a", Keeper))


def test_health_names_what_cannot_be_made_again(run):
    node = run(Child("a", Keeper))
    folder = socket_folder(node)
    folder.chmod(0o777)
    next(folder.glob("*.sock")).unlink()
    (reason,) = until(lambda: check_health(node).reasons)
    assert "cannot be made again" in reason
    folder.chmod(0o700)
    until(lambda: check_health(node.state_dir))


def test_a_node_on_a_plain_copy_leaves_the_original_alone(run, tmp_path):
    node = run(Child("a", Keeper))
    node.ref("a").call("keep", 1)
    pids = [node.pid, *node.status()["a"].pids]
    shutil.copytree(node.state_dir, copy := tmp_path / "copy", ignore=shutil.ignore_patterns("*.sock"))
    with pytest.raises(NodeDown):
        connect(copy, wait_s=0)
    assert run(Child("a", Keeper), state_dir=copy).ref("a").call("keep", 2) == 2
    with connect(node.state_dir) as guest:
        assert (guest.ref("a").call("kept"), all(map(is_alive, pids))) == ([1], True)


def test_a_backup_under_load_is_of_one_moment_and_a_node_starts_from_it(run, tmp_path):
    node, done = run(Child("a", Keeper), Child("held", Keeper), retention_mb=4), threading.Event()
    node.pause("held")
    large = node.ref("held").send("take", bytes(400_000))
    (workspace := node.state_dir / "workspaces/a").mkdir(parents=True)
    (workspace / "notes").write_text("mine")

    def load():
        for number in range(10**6):
            node.ref("a").send("take", bytes(300_000))
            node.ref("a").call("keep", number)
            if done.is_set():
                return

    (thread := threading.Thread(target=load)).start()
    try:
        least = until(lambda: (count := len(node.ref("a").call("kept"))) > 20 and count)
        subprocess.run([COMMAND, "backup", tmp_path / "copy", "--state-dir", node.state_dir], check=True)
    finally:
        done.set()
        thread.join()
    copy = run(Child("a", Keeper), Child("held", Keeper), state_dir=tmp_path / "copy")
    copy.resume("held")
    copy.drain(30)
    kept = copy.ref("a").call("kept")
    assert (kept[:least], len(kept), copy.dead_letters()) == (list(range(least)), kept[-1] + 1, [])
    assert (copy.result(large), (tmp_path / "copy/workspaces/a/notes").read_text()) == (400_000, "mine")
    with pytest.raises(JournalError, match="exists already"):
        backup(node.state_dir, tmp_path / "copy")
