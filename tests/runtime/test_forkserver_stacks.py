"""`Dump`: the stack of a living actor, which carries on as if nobody had looked."""

import signal
import sys

import pytest
from support.forkserver import METHODS, open_rig

from bulkheads.protocols.control_frames import Dump, Dumped, Exited, Frozen, Signal

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and prctl")

# `poll` is never restarted after a signal. It returns 1 for the test's next word, and -1 if interrupted.
WAIT_IN_C = """
import ctypes, struct, threading
def aside(): started.set(); time.sleep(600)
started = threading.Event()
threading.Thread(target=aside, name="helper", daemon=True).start()
started.wait()
def culprit():
    libc, watched = ctypes.{}(None), ctypes.create_string_buffer(struct.pack("ihh", sock.fileno(), 1, 0))
    libc.write(sock.fileno(), b"0", 1)
    return libc.poll(watched, 1, -1)
result = culprit()
"""


@pytest.fixture(scope="module")
def rig():
    with open_rig() as rig:
        rig.start()
        yield rig


@pytest.mark.parametrize(
    ("method", "library"),
    [("fork", "CDLL"), ("fork", "PyDLL"), ("exec", "PyDLL")],
    ids=["released", "holding the GIL", "exec, holding the GIL"],
)
def test_a_dump_interrupts_no_system_call_and_leaves_no_mark_on_a_later_crash(rig, method, library):
    actor = rig.fork(start_method=method)
    actor.run(WAIT_IN_C.format(library))
    dumped = rig.dump()
    assert dumped.problem == ""
    assert "in culprit" in dumped.stack
    assert "in aside" in dumped.stack
    assert "forkserver" not in dumped.stack
    assert actor.run("def later(): ctypes.string_at(0)\nlater()") == 1
    crash = rig.expect(Exited, "a").stack
    assert "in later" in crash
    assert "culprit" not in crash
    assert "forkserver" not in crash


def test_busy_threads_survive_many_dumps(rig):
    actor = rig.fork()
    actor.run("""
        import threading
        def dive(depth): return depth and dive(depth - 1)
        def churn():
            while True: dive(500)
        threading.Thread(target=churn, name="busy", daemon=True).start()
    """)
    assert all("Thread busy" in rig.dump().stack for _ in range(30))
    assert actor.value("1") == 1
    rig.kill()


def test_a_dump_shows_what_each_task_awaits(rig):
    rig.fork().run("""
        import asyncio
        async def inner():
            asyncio.get_running_loop().call_soon(sock.send, b"0")
            await asyncio.sleep(600)
        async def outer(): await inner()
        asyncio.run(outer())
    """)
    task = rig.dump().stack.partition("Task ")[2]
    assert task.index("in sleep") < task.index("in inner") < task.index("in outer")
    rig.kill()


def test_a_stopped_or_ended_actor_gets_a_plain_answer(rig):
    rig.fork()
    rig.channel.send(Signal("a", "SIGSTOP"))
    rig.expect(Frozen, "a")
    stopped = rig.dump()
    assert (stopped.stack, "SIGSTOP" in stopped.problem) == ("", True)
    rig.channel.send(Signal("a", "SIGCONT"))
    rig.expect(Frozen, "a")
    assert "in run" in rig.dump().stack
    assert rig.kill().stack == ""
    assert "ended" in rig.dump().problem


def test_each_question_is_answered_though_the_actor_dies_first(rig):
    rig.fork().run("import ctypes; c = ctypes.PyDLL(None); c.write(sock.fileno(), b'0', 1); c.pause()")
    for note in (Dump("a"), Dump("a"), Signal("a", "SIGKILL")):
        rig.channel.send(note)
    assert ["ended" in rig.expect(Dumped, "a").problem for _ in range(2)] == [True, True]
    assert rig.expect(Exited, "a").code == -signal.SIGKILL


@METHODS
def test_an_actor_that_is_asked_as_it_starts_comes_up(rig, method):
    rig.request("a", start_method=method)
    dumped = rig.dump()
    assert dumped.stack.startswith("Thread") or "starting" in dumped.problem
    rig.listener.accept()[0].close()
    assert rig.expect(Exited, "a").code == 7
