"""Payloads and replies that are stored in files of their own."""

import os

import pytest
from support import kill, until

from bulkheads import Actor, CallFailed, Child, handler

DATA = os.urandom(300_000)


class Mirror(Actor):
    @handler
    def flip(self, data: bytes) -> bytes:
        return data[::-1]


def files(node):
    return sorted((node.state_dir / "journal.large").iterdir())


@pytest.mark.parametrize("fsync", [False, True])
def test_they_survive_a_kill_and_can_be_traced_and_replayed(run, fsync):
    node = run(Child("a", Mirror), fsync=fsync)
    node.pause("a")
    sent = node.ref("a").send("flip", DATA)
    node.flush()
    kill(node.pid)
    node.resume("a")
    node.drain(30)
    assert node.result(sent) == node.result(node.replay(sent).id) == DATA[::-1]
    assert [(span.payload, span.reply) for span in node.trace(sent)] == [(DATA, DATA[::-1])]
    assert {path.stat().st_mode & 0o777 for path in files(node)} == {0o600}


def test_they_count_towards_retention_and_unfinished_ones_stay(run):
    node = run(Child("a", Mirror), Child("later", Mirror), retention_mb=2)
    node.pause("later")
    waiting = node.ref("later").send("flip", DATA)
    for _ in range(30):
        node.ref("a").call("flip", DATA)
    until(lambda: node.stats().journal_bytes <= 2 * 2**20)
    assert sum(path.stat().st_size for path in files(node)) <= 2 * 2**20
    node.stop()
    node = run(Child("later", Mirror))
    node.resume("later")
    assert node.result(waiting) == DATA[::-1]


def test_a_file_cut_short_makes_a_dead_letter_and_a_stray_file_is_removed(run):
    node = run(Child("a", Mirror))
    node.pause("a")
    sent = node.ref("a").send("flip", DATA)
    node.stop()
    (path,) = files(node)
    os.truncate(path, 1000)
    path.with_name("999.payload").touch()
    node = run(Child("a", Mirror))
    with pytest.raises(CallFailed, match="payload_lost"):
        node.result(sent)
    assert files(node) == [path]
