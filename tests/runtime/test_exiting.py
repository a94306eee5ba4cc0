"""An actor's process ends as an interpreter does."""

import asyncio
import atexit
import contextlib
import csv
import gzip
import os
import tempfile
import threading
import time
import weakref
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import is_alive, note, notes, pid_of, until, wait_for_file

from bulkheads import Actor, CallFailed, Child, handler

GLOBALS = []


class Ledger:
    def __init__(self, file):
        self.file, self.cycle = file, self

    def __del__(self):
        self.file.write("closed\n")


class Writer(Actor):
    def __init__(self, folder: str):
        self.folder = here = Path(folder, str(os.getpid()))
        here.mkdir()
        self.plain = (here / "plain").open("w")
        self.packed = csv.writer(gzip.open(here / "rows.gz", "wt", newline=""))  # noqa: SIM115
        self.archive = zipfile.ZipFile(here / "rows.zip", "w")
        self.scratch = tempfile.TemporaryDirectory(dir=here), tempfile.NamedTemporaryFile(dir=here)  # noqa: SIM115
        GLOBALS.append(Ledger((here / "global").open("w")))
        atexit.register(note, here / "ends", "hook")
        weakref.finalize(self, note, here / "ends", "finalizer")

    @handler
    def row(self, text: str) -> str:
        for file in (self.plain, GLOBALS[0].file):
            file.write(f"{text}\n")
        self.packed.writerow([text])
        self.archive.writestr(text, text)
        return str(self.folder)

    @handler
    def run(self, code: str) -> None:
        exec(code, globals() | {"self": self})


def writer(folder, **settings):
    return Child("a", Writer, args={"folder": str(folder)}, max_attempts=1, **settings)


def check_all_is_written(folder):
    assert sorted(os.listdir(folder)) == ["ends", "global", "plain", "rows.gz", "rows.zip"]
    assert sorted(notes(folder / "ends")) == ["finalizer", "hook"]
    assert (notes(folder / "plain"), notes(folder / "global")) == (["one"], ["one", "closed"])
    assert gzip.decompress((folder / "rows.gz").read_bytes()) == b"one\r\n"
    with zipfile.ZipFile(folder / "rows.zip") as archive:
        assert archive.read("one") == b"one"


ENDINGS = {
    "stop": lambda node: node.stop(),
    "restart": lambda node: node.restart("a"),
    "reload": lambda node: node.reload(),
    "ctx.stop": lambda node: node.ref("a").call("run", "self.ctx.stop()"),
    "exception": lambda node: node.ref("a").send("run", "1 / 0"),
}


@pytest.mark.parametrize(
    ("ending", "method"), [*((ending, None) for ending in ENDINGS), ("stop", "fork"), ("stop", "exec")]
)
def test_hooks_and_finalizers_run_once_and_files_are_closed(run, tmp_path, capfd, ending, method):
    node = run(writer(tmp_path, start_method=method))
    folder = Path(node.ref("a").call("row", "one"))
    ENDINGS[ending](node)
    until(lambda: not is_alive(int(folder.name)))
    check_all_is_written(folder)
    assert capfd.readouterr().err == ""


def test_a_key_that_falls_asleep_ends_so_too(run, tmp_path):
    folder = Path(run(writer(tmp_path, keyed=True, idle_s=0)).ref("a", "key").call("row", "one"))
    until(lambda: not is_alive(int(folder.name)))
    check_all_is_written(folder)


class Sink(Actor):
    @handler
    def keep(self, path: str) -> None:
        note(path, "sent")


def finish_late(actor, path):
    threading.main_thread().join()
    note(path, "thread")
    actor.ctx.ref("sink").call("keep", path)


def start_late_work(actor, path):
    threading.Thread(target=finish_late, args=[actor, path]).start()
    actor.pool = ThreadPoolExecutor(1)
    actor.pool.submit(lambda: (until(lambda: threading._SHUTTING_DOWN), note(path, "pool")))
    atexit.register(note, path, "hook")


def test_threads_and_pools_are_joined_before_the_hooks_and_may_still_call(run, tmp_path):
    node = run(Child("sink", Sink), writer(tmp_path))
    node.ref("a").call("run", f"start_late_work(self, {str(tmp_path / 'late')!r})")
    node.stop()
    assert notes(tmp_path / "late") == ["pool", "thread", "sent", "hook"]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["stop", "ctx.stop"])
def test_a_slow_hook_has_all_of_shutdown_s(run, tmp_path, ending):
    node = run(writer(tmp_path, shutdown_s=60))
    pid, done = pid_of(node, "a"), tmp_path / "done"
    node.ref("a").call("run", f"atexit.register(lambda: (time.sleep(2.5), note({str(done)!r}, 'hook')))")
    ENDINGS[ending](node)
    until(lambda: not is_alive(pid))
    assert notes(done) == ["hook"]


def hang(folder):
    wait_for_file(folder / "never")
    time.sleep(600)


@pytest.mark.parametrize(
    "code",
    ["atexit.register(hang, self.folder)", "threading.Thread(target=hang, args=[self.folder]).start()"],
)
def test_what_hangs_is_killed_at_shutdown_s_and_loses_no_row(run, tmp_path, caplog, code):
    node = run(writer(tmp_path, shutdown_s=0.5))
    folder = Path(node.ref("a").call("row", "one"))
    node.ref("a").call("run", code)
    node.stop()
    assert notes(folder / "plain") == ["one"]
    assert "did not stop within shutdown_s=0.5" in caplog.text


def test_a_crash_waits_for_no_thread_and_not_for_shutdown_s(run, tmp_path):
    node = run(writer(tmp_path, shutdown_s=600))
    folder = Path(node.ref("a").call("row", "one"))
    node.ref("a").call("run", "threading.Thread(target=hang, args=[self.folder]).start()")
    node.ref("a").call("run", "atexit.register(hang, self.folder)")
    with pytest.raises(CallFailed, match="ZeroDivisionError"):
        node.ref("a").call("run", "1 / 0", timeout_s=30)
    assert notes(folder / "plain") == ["one"]


def test_a_daemon_thread_that_is_reading_holds_up_nothing(run, tmp_path, caplog):
    node = run(writer(tmp_path))
    folder = Path(node.ref("a").call("row", "one"))
    code = "threading.Thread(target=open(os.pipe()[0]).read, daemon=True).start()"
    node.ref("a").call("run", code)
    node.stop()
    check_all_is_written(folder)
    assert "killed" not in caplog.text


SHARED = """
import atexit, os, pathlib, tempfile
from bulkheads import Actor, handler
HERE = pathlib.Path(__file__).parent
FOLDER, FILE = tempfile.TemporaryDirectory(dir=HERE), open(HERE / "rows", "a")
FILE.write("imported\\n")
atexit.register(os.rmdir, FOLDER.name)

class Sharer(Actor):
    @handler
    def write(self) -> bool:
        FILE.write(self.ctx.name + "\\n")
        return os.path.isdir(FOLDER.name)
"""


def test_a_forked_actor_flushes_what_it_shares_and_removes_none_of_it(run, tmp_path, monkeypatch):
    (tmp_path / "sharer.py").write_text(SHARED)
    monkeypatch.syspath_prepend(tmp_path)
    node = run(*(Child(name, "sharer:Sharer", start_method="fork") for name in "ab"))
    for name in "ab":
        assert node.ref(name).call("write")
        node.terminate_child(name)
    assert notes(tmp_path / "rows") == ["imported", "a", "b"]


class Holder(Actor):
    @handler
    async def hold(self, path: str) -> None:
        @contextlib.asynccontextmanager
        async def session():
            try:
                yield
            finally:
                await asyncio.sleep(0)
                note(path, "closed")

        self.stack = contextlib.AsyncExitStack()
        await self.stack.enter_async_context(session())


def test_an_open_async_generator_is_closed_on_its_loop(run, tmp_path):
    node = run(Child("a", Holder))
    node.ref("a").call("hold", str(tmp_path / "log"))
    node.stop()
    assert notes(tmp_path / "log") == ["closed"]
