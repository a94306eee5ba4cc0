"""A journal of format 1 is read as it is, and is migrated whole by a start."""

import contextlib
import gzip
import sqlite3
from pathlib import Path

import journal_actors
import pytest
from support import until
from test_cli_rig import Project

from bulkheads import History
from bulkheads.supervisor.journal import schema

OLD = gzip.decompress((Path(__file__).parent / "journals" / "format-1.db.gz").read_bytes())
FOR_EVER = {"retention_s": 9e8, "idempotency_s": 9e8}


@pytest.fixture
def journal(tmp_path):
    path = tmp_path / "state" / "journal.db"
    path.parent.mkdir()
    path.write_bytes(OLD)
    return path


def layout(path):
    with contextlib.closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as db:
        return schema.format_of(db), sorted(db.execute("SELECT name, sql FROM sqlite_master"))


def parcel_in(history):
    (parcel,) = [trace for trace in history.traces() if trace.kind == "deliver"]
    return history.trace(parcel.id)[0]


def test_it_is_read_without_being_changed(journal, tmp_path):
    history = History(journal.parent)
    parcel = parcel_in(history)
    assert (parcel.state, parcel.attempts, parcel.activities) == ("pending", 1, [])
    assert [(failure.reason, failure.free) for failure in parcel.failures] == [("retries_exhausted", False)]
    assert [(letter.payload, letter.reason) for letter in history.dead_letters()] == [(-1, "rejected")]
    assert [(timer.kind, timer.every_s) for timer in history.timers()] == [("tick", 86_400)]
    sums = [trace.state for trace in history.traces() if trace.kind == "add"]
    assert sums == ["pending", "pending", "failed", "done"]
    assert list(history.activities()) == []

    cli = Project(tmp_path)
    assert "attempt 1 retries_exhausted" in cli("--state-dir", "state", "trace", parcel.id).stdout
    assert cli.json("--state-dir", "state", "usage")["total"]["requests"] == 0
    assert journal.read_bytes() == OLD
    assert layout(journal)[0] == 1


def test_a_start_migrates_it_whole(run, journal, tmp_path):
    history = History(journal.parent)
    before, letters, (timer,) = parcel_in(history), history.dead_letters(), history.timers()
    node = run(journal_actors.tree("new"), **FOR_EVER)

    assert node.result(before.id, 30) == ("old", 2)  # its step, and its count of attempts
    after = parcel_in(history)
    assert (after.failures, after.attempts) == (before.failures, 2)
    assert [record.name for record in after.activities] == ["opened"]
    until(lambda: node.status()["till"].handled == 3)
    assert node.ref("till").call("add", 5, idempotency_key="first") == 5
    assert node.ref("till").call("add", 0) == 42
    assert node.dead_letters() == letters
    until(lambda: node.status()["courier"].handled == 2)  # the tick that was overdue
    assert [found.id for found in history.timers()] == [timer.id]

    node.stop()
    schema.create(tmp_path / "fresh.db")
    assert layout(journal) == layout(tmp_path / "fresh.db")
    assert run(journal_actors.tree("new")).ref("till").call("add", 0) == 42
