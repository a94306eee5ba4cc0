"""The log in the state directory: what is kept, its bounds, and reading it."""

import os
import resource
import sys
import threading

import psutil
import pytest
from support import kill, until
from support.actors.talking import Talker
from support.forkserver import open_rig

import bulkheads
from bulkheads import Child, History, JournalError, LogEntry, Supervisor
from bulkheads.runtime.logs import writer
from bulkheads.runtime.logs.reader import LogReader
from bulkheads.runtime.logs.writer import LogWriter

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and prlimit")


@pytest.fixture(scope="module")
def node():
    children = [Child("a", Talker), Child("b", Talker), Child("chat", Talker, keyed=True)]
    with bulkheads.start(Supervisor("root", children)) as node:
        yield node


def printed(node, name, last):
    """What an actor has printed, once this line is among it."""

    def lines():
        found = [entry for entry in History(node.state_dir).logs(name, lines=None) if entry.level is None]
        return found if any(entry.text.endswith(last) for entry in found) else None

    return until(lines)


def read(directory, name=None, lines=None, goes_on=lambda: False):
    return LogReader(directory, name, None).read(lines, goes_on)


def size_of(directory):
    return sum(path.stat().st_size for path in (directory / writer.DIRECTORY).iterdir())


def test_both_streams_are_kept_and_still_reach_the_terminal(run, capfd):
    node = run(Child("a", Talker))
    code = "print('out'); subprocess.run('echo child >&2', shell=True); log.error('bad', extra={'n': 1})"
    pid, trace_id, message_id = node.ref("a").call("run", code)
    node.stop()
    assert capfd.readouterr() == ("out\n", "child\n")
    history = History(node.state_dir)
    kept = {(entry.stream, entry.text, entry.pid == pid) for entry in history.logs("a")}
    assert kept >= {("stdout", "out", True), ("stderr", "child", True), ("node", "'a' stopped.", False)}
    (record,) = history.logs(trace_id=trace_id)
    assert record == LogEntry(
        record.at, "a", pid, "log", "bad", 40, "shop.till", trace_id, message_id, {"n": 1}
    )


def test_partial_huge_and_undecodable_lines(node):
    ref = node.ref("chat/lines")
    ref.call("run", "os.write(1, b'waiting... \\xc3')")
    assert [entry.text for entry in printed(node, ref.name, "waiting... ")] == ["waiting... "]
    ref.call("run", "os.write(1, b'\\xa9 \\xff\\0\\n\\n'); print('a' + 'é' * 150_000 + 'z')")
    _, mended, empty, *pieces = [entry.text for entry in printed(node, ref.name, "z")]
    assert (mended, empty) == ("é \\xff\0", "")
    assert "".join(pieces) == "a" + "é" * 150_000 + "z"
    assert len(pieces) > 1


def test_a_keyed_child_stands_for_its_keys_however_long(node):
    long = "chat/" + "k" * 100_000
    for name in ("chat/a b", long + "1", long + "2"):
        node.ref(name).call("run", f"print('from {name[-1]}')")
    assert [entry.text for entry in printed(node, long + "2", "from 2")] == ["from 2"]
    assert [entry.actor for entry in printed(node, "chat/a b", "from b")] == ["chat/a%20b"]
    assert {"from b", "from 1", "from 2"} <= {entry.text for entry in printed(node, "chat", "from 1")}


@pytest.mark.slow
def test_a_flood_is_bounded_keeps_its_end_and_rotates_nobody_else_away(run):
    with open(os.devnull, "w") as sink:
        saved = os.dup(1)
        os.dup2(sink.fileno(), 1)
        try:
            node = run(Child("quiet", Talker), Child("loud", Talker))
        finally:
            os.dup2(saved, 1)
            os.close(saved)
    node.ref("quiet").call("run", "print('before')")
    flood = node.ref("loud").submit("run", "for n in range(60_000): print(n, 'x' * 1000)")
    said = 0
    while not flood.done() and said < 100:
        node.ref("quiet").call("run", f"print({said})")
        said += 1
    flood.result()
    node.stop()
    assert [entry.text for entry in printed(node, "quiet", "before")] == ["before", *map(str, range(said))]
    numbers = [int(entry.text.split()[0]) for entry in printed(node, "loud", "x")]
    assert numbers[-5000:] == list(range(55_000, 60_000))
    assert size_of(node.state_dir) < 14 * 2**20


def test_the_log_goes_on_through_a_reload_and_the_supervisors_death(node):
    history = History(node.state_dir)
    followed = history.logs(lines=0, follow=True)
    node.ref("a").call("run", "print('old')")
    node.reload()
    node.ref("a").call("run", "print('new')")
    assert [next(e.text for e in followed if e.stream == "stdout") for _ in range(2)] == ["old", "new"]
    kill(node.pid)
    node.ref("a").call("run", "print('recovered')")
    assert "SIGKILL" in next(entry.text for entry in followed if entry.level == 40)
    assert next(entry.text for entry in followed if entry.stream == "stdout") == "recovered"


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(writer, "FILE_BYTES", 20_000)


def test_writers_side_by_side_lose_nothing_that_a_follower_keeps_up_with(tmp_path, small_files):
    books = [LogWriter(tmp_path), LogWriter(tmp_path)]
    followed = read(tmp_path, lines=0, goes_on=lambda: True)

    def write(book, name, first):
        for number in range(first, first + 100):
            book.keep([LogEntry(number, name, 1, "stdout", str(number))])

    for first in range(0, 800, 100):
        threads = [
            threading.Thread(target=write, args=[*pair, first]) for pair in zip(books, "ab", strict=True)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        entries = [next(followed) for _ in range(200)]
        for name in "ab":
            assert [int(e.text) for e in entries if e.actor == name] == list(range(first, first + 100))
    assert writer.numbers_in(str(tmp_path / writer.DIRECTORY), "main")[0] > 1


def test_any_number_of_keys_share_one_bound_and_one_allowance(tmp_path):
    book = LogWriter(tmp_path)
    book.keep([LogEntry(0, "quiet", 1, "stdout", "still here")])
    book.keep(LogEntry(key, f"chat/{key}", 1, "stdout", "x" * 5000) for key in range(10_000))
    assert size_of(tmp_path) < 18 * 2**20
    assert [entry.text for entry in read(tmp_path, "quiet")] == ["still here"]
    assert [entry.actor for entry in read(tmp_path, lines=2)] == ["chat/9998", "chat/9999"]


@linux_only
def test_a_disk_that_takes_no_more_harms_nobody_and_the_gap_is_noted():
    with open_rig() as rig:
        rig.start()
        actor = rig.fork()
        actor.run("print('first')")
        until(lambda: list(read(rig.directory)))
        limits, room = resource.getrlimit(resource.RLIMIT_FSIZE), size_of(rig.directory) + 30
        resource.prlimit(rig.server.pid, resource.RLIMIT_FSIZE, (room, limits[1]))
        actor.run("print('torn')")
        until(lambda: size_of(rig.directory) == room)
        actor.run("print('refused')")
        assert rig.kill().code == -9
        resource.prlimit(rig.server.pid, resource.RLIMIT_FSIZE, limits)
        rig.fork("b").run("print('later')")
        rig.kill("b")
        first, notice, later = [entry.text for entry in read(rig.directory)]
        assert (first, later) == ("first", "later")
        assert "bytes of this log could not be written" in notice


@linux_only
def test_a_slow_reader_of_stdout_loses_nothing_and_actors_hold_no_log_file():
    reading, writing = os.pipe()
    with open_rig() as rig, open(reading, "rb", buffering=0) as pipe:
        rig.start(output_fd=writing)
        os.close(writing)
        actor = rig.fork()
        actor.begin("for n in range(4000): print(n, 'x' * 1000)")
        expected = "".join(f"{n} {'x' * 1000}\n" for n in range(4000)).encode()
        got = bytearray()
        while len(got) < len(expected) and b"dropped" not in got[-200:]:
            got += pipe.read(64)
        assert got == expected
        assert [f for f in psutil.Process(rig.fork("b").pid).open_files() if "node.logs" in f.path] == []


def test_a_wrong_directory_or_count_is_refused_at_once(tmp_path, node):
    with pytest.raises(JournalError, match="absent"):
        History(tmp_path / "absent").logs()
    with pytest.raises(ValueError, match="from 0 up"):
        History(node.state_dir).logs(lines=-1)
