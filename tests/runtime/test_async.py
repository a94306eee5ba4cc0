"""The async twins: each works, and none holds the event loop or a thread of its pool."""

import asyncio
import contextlib
import inspect
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import is_alive, kill, until
from support.actors.streams import Keeper, Source

import bulkheads
from bulkheads import (
    CallTimeout,
    Child,
    InvalidMessage,
    MailboxFull,
    Node,
    NodeDown,
    Ref,
    Supervisor,
    UnknownMessage,
)
from bulkheads.runtime.client import room as room_wait

TREE = Supervisor("root", [Child("a", Keeper, subscribe=["news"]), Child("small", Keeper, mailbox_size=2)])


class NoThreads(ThreadPoolExecutor):
    def submit(self, *_, **__):
        raise AssertionError("it asked for a thread of the loop's pool")


def without_pool(main):
    with asyncio.Runner() as runner:
        runner.get_loop().set_default_executor(NoThreads())
        return runner.run(main)


async def all_pending(waits):
    """Start them, and show that the loop goes on while none ends."""
    tasks = [asyncio.ensure_future(wait) for wait in waits]
    done, _ = await asyncio.wait(tasks, timeout=0.1)
    assert [task.result() for task in done] == []
    return tasks


@pytest.mark.parametrize("cls", [Node, Ref])
def test_all_that_can_block_has_a_twin_with_the_same_parameters(cls):
    methods = {name for name, _ in inspect.getmembers(cls, inspect.isfunction) if name[0] != "_"} - {"ref"}
    twins = {name: "await_" if name == "wait" else f"a{name}" for name in methods if name[0] != "a"}
    twins |= {name: f"a{name}" for name in methods if name.startswith("approv")}
    assert {*twins, *twins.values()} == methods
    for name, twin in twins.items():
        assert (
            inspect.signature(getattr(cls, name)).parameters
            == inspect.signature(getattr(cls, twin)).parameters
        )


def test_the_twins_of_messages(run):
    async def main(node):
        a = node.ref("a")
        sent = await a.asend(Keeper.keep, 1)
        await node.apublish("news", "keep", 2)
        await node.aflush()
        assert await node.aresult(sent) == [1]
        assert await (await a.asubmit(Keeper.keep, 3)) == [1, 2, 3]
        assert (await node.areplay(sent)).payload == 1
        await node.adrain()
        assert await a.acall(Keeper.kept) == [1, 2, 3, 1]
        assert [span.id for span in await node.atrace(sent)] == [sent]
        assert await node.acancel(await a.aevery(3600, "kept")) is True
        assert await node.awake("nobody") == 0
        first, second = await a.asend("reject", True), await a.asend("reject", True)
        await node.adrain()
        assert [letter.id for letter in await node.adead_letters(recipient="a")] == [first, second]
        await node.aretry_dead_letter(first, payload=False)
        assert await node.aresult(first) is None
        assert await node.apurge_dead_letters([first, second]) == 1
        with pytest.raises(UnknownMessage):
            await node.aresult("nothing")
        with pytest.raises(InvalidMessage, match="timeout_s"):
            await node.adrain("soon")

    asyncio.run(main(run(TREE)))


def test_the_twins_of_the_tree_and_of_ending(tmp_path):
    async def state(node, name):
        return (await node.astatus())[name].state

    async def main():
        async with await bulkheads.astart(TREE, state_dir=tmp_path) as node:
            followed = asyncio.ensure_future(collect(node.afollow_events(0)))
            await node.astart_child("root", Child("new", Source))
            await node.apause("new")
            assert await state(node, "new") == "paused"
            await node.aresume("new")
            await node.aterminate_child("new")
            assert await state(node, "new") == "stopped"
            await node.arestart_child("new")
            assert await state(node, "new") == "running"
            await node.aterminate_child("new")
            await node.adelete_child("new")
            assert "new" not in await node.astatus()
            for replace in (
                lambda: node.arestart("a"),
                node.areload,
                lambda: node.ainject_fault("kill", "a"),
            ):
                (pid,) = (await node.astatus())["a"].pids
                await replace()
                until(lambda: not is_alive(pid))  # noqa: B023
            assert (await node.astats()).supervisor_pid == node.pid
            async with await bulkheads.aconnect(tmp_path) as leaver:
                assert not (await leaver.await_(0.01) or await node.await_(0.01))
            assert (leaver.alive, node.alive) == (False, True)
            stopper, onlooker = await bulkheads.aconnect(tmp_path), await bulkheads.aconnect(tmp_path)
            ends = await all_pending([node.await_(), onlooker.await_()])
            await stopper.astop()
            assert await asyncio.gather(*ends) == [True, True]
            await onlooker.aclose()
            assert await followed == await node.aevents(after=0) != []
            for use in (node.astatus, node.aflush, lambda: node.ref("a").asend("kept")):
                with pytest.raises(NodeDown):
                    await use()

    asyncio.run(main())


async def collect(items):
    return [item async for item in items]


@contextlib.contextmanager
def frozen(pid):
    kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        kill(pid)


def test_twins_wait_on_the_loop_while_the_supervisor_process_is_replaced(run):
    async def main(node):
        a, sent = node.ref("a"), await node.ref("a").asend("echo", 1)
        await node.aflush()
        threads = threading.active_count()
        with frozen(node.pid):
            await a.asend("echo", 2)
            waits = [node.aflush(), node.adrain(), node.astatus(), node.ref("small").acall("echo", 3)]
            waits += [collect(a.astream("points", 1)), *(node.aresult(sent) for _ in range(200))]
            tasks = await all_pending(waits)
            assert threading.active_count() == threads
            for late in (
                node.aflush(0.01),
                node.adrain(0.01),
                node.aresult(sent, 0),
                a.acall("kept", timeout_s=0),
            ):
                with pytest.raises(CallTimeout):
                    await late
        assert (await asyncio.gather(*tasks))[3:] == [3, [{"x": 0}], *[1] * 200]

    without_pool(main(run(TREE)))


def test_twins_wait_on_the_loop_for_room_and_send_nothing_once_cancelled(run, monkeypatch):
    async def main(node):
        small = node.ref("small")
        await node.apause("small")
        await small.asend("keep", 0)
        await small.asend("keep", 1)

        def sends(value):
            ways = (small.asend, small.acall, small.asubmit, small.astream)
            return [way("keep", value) for way in ways for _ in range(10)]

        for task in await all_pending(sends(-1)):
            task.cancel()
        with pytest.raises(MailboxFull):
            await small.acall("keep", -2, timeout_s=0.05)
        with monkeypatch.context() as patch, pytest.raises(MailboxFull):
            patch.setattr(room_wait, "MAILBOX_WAIT_S", 0.05)
            await small.asend("keep", -3)
        tasks = await all_pending(sends(2))
        await node.aresume("small")
        results = await asyncio.gather(*tasks)
        assert await small.acall("kept") == [0, 1, *[2] * len(results)]

    without_pool(main(run(TREE)))


def test_a_cancelled_wait_leaves_nothing_behind(run):
    async def main(node):
        await node.apause("a")
        reply = await node.ref("a").asubmit("echo", 1)
        with frozen(node.pid):
            await node.ref("a").asend("echo", 2)
            waits = [node.aresult(reply.message_id), node.adrain(), node.astats(), node.await_(), reply]
            tasks = await all_pending(waits)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            books = node._client.requests
            assert (books._asks, node._client.connection.changed._tasks) == ({}, {})
            assert [len(listeners) for listeners in books._listeners.values()] == [1]  # the reply's own
        await node.aresume("a")
        assert await reply == 1

    without_pool(main(run(TREE)))


def test_a_start_or_a_stop_that_is_cancelled_leaves_no_node(tmp_path):
    async def main():
        node = await bulkheads.astart(TREE, state_dir=tmp_path)
        for work in (node.astop, lambda: bulkheads.astart(TREE, state_dir=tmp_path)):
            task = asyncio.ensure_future(work())
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            until(lambda: not [t for t in threading.enumerate() if t not in before])
            assert not node.alive and not (tmp_path / "node.json").exists()

    before = threading.enumerate()
    without_pool(main())
