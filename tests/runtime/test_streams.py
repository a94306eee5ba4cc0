"""Streams, on real processes."""

import asyncio
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import kill, notes, until
from support.actors.streams import Job, Point, Source

import bulkheads
from bulkheads import BulkheadsError, CallFailed, CallTimeout, Child, InvalidMessage, NodeDown, Retried
from bulkheads.protocols.frames import ITEMS_AHEAD
from bulkheads.runtime.client.stream_buffer import WINDOW_ITEMS

CHILDREN = [
    Child("plain", Source, retry_backoff_s=0.001),
    Child("front", Source),
    Child("hasty", Source, handler_timeout_s=4, max_attempts=1),
    Child("pool", Source, replicas=2, retry_backoff_s=0.001),
    Child("keyed", Source, keyed=True, retry_backoff_s=0.001),
    Child("fleeting", Source, durable=False, retry_backoff_s=0.001),
]
TARGETS = ["plain", "pool", "keyed/a", "fleeting"]
POINTS = [Point(x=x) for x in range(40)]
DICTS = [point.model_dump() for point in POINTS]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    tree = bulkheads.Supervisor("root", CHILDREN, max_restarts=None)
    with bulkheads.start(tree, state_dir=tmp_path_factory.mktemp("s"), max_supervisor_restarts=100) as node:
        yield node


@pytest.fixture
def log(tmp_path):
    return str(tmp_path / "log")


def read(stream, count):
    return [next(stream) for _ in range(count)]


def open_gate(log):
    open(f"{log}.gate", "w").close()


def assert_cancelled(node, message_id):
    with pytest.raises(CallFailed) as caught:
        node.result(message_id, 30)
    assert caught.value.reason == "cancelled"
    assert message_id not in [letter.id for letter in node.dead_letters()]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("kind", "items", "result"),
    [
        (Source.points, POINTS, None),
        (Source.apoints, POINTS, None),
        ("points", DICTS, None),
        (Source.emits, DICTS, True),
        ("aemits", DICTS, True),
    ],
)
def test_every_kind_of_handler_streams_to_both_kinds_of_caller(node, target, kind, items, result):
    async def read_async():
        async with node.ref(target).astream(kind, 40) as stream:
            return [item async for item in stream], stream.result

    stream = node.ref(target).stream(kind, 40)
    assert (list(stream), stream.result, stream.missed) == (items, result, False)
    assert list(stream) == []
    assert asyncio.run(read_async()) == (items, result)


def test_a_call_gets_a_list_from_a_generator_and_nothing_that_was_emitted(node):
    assert node.ref("plain").call(Source.apoints, 40) == POINTS
    assert node.ref("plain").call(Source.emits, 40) is False


@pytest.mark.parametrize(("size", "ahead"), [(1, ITEMS_AHEAD), (2**19, 2)])
def test_a_handler_waits_for_its_reader(node, log, size, ahead):
    with node.ref("plain").stream("endless", (log, size)) as stream:
        for rounds in (1, 2, 3):
            until(lambda: len(notes(log)) >= ahead * rounds)  # noqa: B023
            for number in range(30):  # round trips in which it could have run on
                node.ref("front").call("echo", number)
            assert len(notes(log)) == ahead * rounds
            read(stream, ahead)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("trouble", ["crash", "retry"])
def test_a_retry_is_marked(node, log, target, trouble):
    stream = node.ref(target).stream(Source.job, Job(log=log, trouble=trouble))
    assert list(stream) == [0, 1, 2, Retried(2), *range(6)]


@pytest.mark.parametrize("detach", [False, True])
@pytest.mark.parametrize("victim", ["actor", "supervisor", "fork_server"])
def test_a_kill_is_marked(node, log, victim, detach):
    stream = node.ref("plain").stream("job", Job(log=log, trouble="hold"), detach=detach)
    assert read(stream, 3) == [0, 1, 2]
    kill(int(notes(log)[0])) if victim == "actor" else node.inject_fault(f"kill_{victim}")
    assert list(stream) == [Retried(2 if victim == "actor" else 1), *range(6)]
    assert not stream.missed


def test_kills_at_any_moment_leave_one_whole_run_after_the_last_mark(node, log):
    items, faults = [], ["kill_supervisor", "kill_fork_server", "kill_supervisor"]
    for item in node.ref("plain").stream("job", Job(log=log, count=200)):
        items = [] if isinstance(item, Retried) else [*items, item]
        assert items == list(range(len(items)))
        if len(items) == 50 and faults:
            node.inject_fault(faults.pop())
    assert (len(items), faults) == (200, [])


def test_a_stream_that_is_not_durable_fails_with_the_supervisor_process(node, log):
    stream = node.ref("fleeting").stream("job", Job(log=log, trouble="hold"))
    assert read(stream, 3) == [0, 1, 2]
    node.inject_fault("kill_supervisor")
    with pytest.raises(CallFailed, match="interrupted"):
        next(stream)


def test_an_error_comes_after_the_items_before_it(node, log):
    for stream, items, reason in [
        (node.ref("plain").stream("job", Job(log=log, trouble="reject")), [0, 1, 2], "rejected"),
        (node.ref("plain").stream("mistyped"), [1], "invalid_reply"),
        (node.ref("plain").stream("points", "many"), [], "invalid_payload"),
        (node.ref("nobody").stream("points", 1), [], "unknown_actor"),
    ]:
        assert read(stream, len(items)) == items
        with pytest.raises(CallFailed, match=reason):
            next(stream)


@pytest.mark.parametrize("options", [{"detach": "no"}, {"timeout_s": -1}])
def test_a_bad_option_is_refused(node, options):
    with pytest.raises(InvalidMessage, match=next(iter(options))):
        node.ref("plain").stream("points", 1, **options)


CALLER = """
import sys, bulkheads
ref = bulkheads.connect(sys.argv[1]).ref("plain")
stream = ref.stream("job", {"log": sys.argv[2], "count": 100}, detach=sys.argv[3] == "True")
print(next(stream), stream.message_id, flush=True)
sys.stdin.read()
"""


def leave(node, how, job, detach):
    """Begin to read a stream, go away, and return its message's id."""
    if how == "kill":
        command = [sys.executable, "-c", CALLER, node.state_dir, job.log, str(detach)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as caller:
            message_id = caller.stdout.readline().split()[1]
            caller.kill()
        return message_id
    handle = bulkheads.connect(node.state_dir) if how == "close_handle" else node
    stream = handle.ref("plain").stream("job", job, detach=detach)
    next(stream)
    message_id = stream.message_id
    if how == "close":
        stream.close()
    elif how == "close_handle":
        handle.close()
        with pytest.raises(NodeDown):
            list(stream)
    elif how == "collect":
        stream.cycle = stream
        del stream
        gc.collect()
    return message_id


@pytest.mark.parametrize("detach", [False, True])
@pytest.mark.parametrize("how", ["close", "drop", "collect", "close_handle", "kill"])
def test_a_caller_that_goes_away_cancels_the_work_unless_it_detached(node, log, how, detach):
    message_id = leave(node, how, Job(log=log, count=100), detach)
    if detach:
        assert node.result(message_id, 30) == list(range(100))
    else:
        assert_cancelled(node, message_id)
    assert len(notes(log)) == 1


def test_a_break_cancels_the_work_and_the_streams_that_it_reads(node, log):
    before = node.stats().cancelled
    for _ in node.ref("front").stream("relay_endless", log):
        break
    node.drain(30)
    assert node.stats().cancelled == before + 2


def test_a_close_cancels_a_handler_that_has_stopped_emitting_and_one_that_has_not_begun(node, log):
    running = node.ref("plain").stream("job", Job(log=log, trouble="hold"))
    assert read(running, 3) == [0, 1, 2]
    with node.ref("plain").stream("job", Job(log=log)) as queued, ThreadPoolExecutor() as threads:
        reader = threads.submit(list, queued)
        queued.close()
        assert reader.result(30) == []
    running.close()
    assert_cancelled(node, running.message_id)
    assert_cancelled(node, queued.message_id)
    assert len(notes(log)) == 1


def test_a_close_while_the_supervisor_process_is_replaced_still_cancels(node, log):
    stream = node.ref("plain").stream("endless", (log, 1))
    next(stream)
    kill(node.pid)
    stream.close()
    assert_cancelled(node, stream.message_id)


def test_cancelling_a_task_cancels_the_work_though_its_traceback_is_kept(node, log):
    async def main():
        stream = node.ref("plain").astream("job", Job(log=log, trouble="hold"))
        assert [await anext(stream) for _ in range(3)] == [0, 1, 2]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)
        await asyncio.to_thread(assert_cancelled, node, stream.message_id)
        with pytest.raises(BulkheadsError, match="async with"):
            await anext(stream)

    asyncio.run(main())


def test_inside_async_with_a_read_can_time_out_and_be_made_again(node, log):
    async def main():
        async with node.ref("plain").astream("job", Job(log=log, trouble="hold")) as stream:
            assert [await anext(stream) for _ in range(3)] == [0, 1, 2]
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(stream), 0.01)
            open_gate(log)
            assert [item async for item in stream] == [3, 4, 5]

    asyncio.run(main())


@pytest.mark.parametrize("detach", [False, True])
def test_a_timeout_is_a_caller_that_goes_away(node, log, detach):
    stream = node.ref("plain").stream("job", Job(log=log, trouble="hold"), timeout_s=0.2, detach=detach)
    with pytest.raises(CallTimeout, match="not cancelled" if detach else "is cancelled"):
        list(stream)
    if detach:
        open_gate(log)
        assert node.result(stream.message_id, 30) == list(range(6))
    else:
        assert_cancelled(node, stream.message_id)


@pytest.mark.parametrize("kind", ["relay", "arelay"])
def test_an_actor_reads_a_stream(node, kind):
    assert list(node.ref("front").stream(kind, 40)) == list(range(0, 80, 2))


def test_a_stream_follows_a_forward_which_voids_what_the_forwarder_emitted(node):
    stream = node.ref("front").stream("pass_on", (40, False))
    assert (list(stream), stream.result) == (DICTS, True)
    assert list(node.ref("front").stream("pass_on", (2, True))) == ["mine", Retried(1), *DICTS[:2]]


def test_streams_of_one_handle_do_not_hold_each_other_up(node, log):
    with node.ref("keyed", "stuck").stream("endless", (log, 1)):
        until(lambda: len(notes(log)) == ITEMS_AHEAD)
        streams = [node.ref("keyed", str(key)).stream(Source.points, 40) for key in range(3)]
        assert list(zip(*streams, strict=True)) == [(point,) * 3 for point in POINTS]


def test_a_repeated_key_runs_once_and_gets_the_items_or_is_told_that_it_missed_them(node, log):
    def begin(kind):
        return node.ref("plain").stream(kind, Job(log=log, trouble="hold"), idempotency_key=log)

    first = begin(Source.job)
    assert read(first, 3) == [0, 1, 2]
    joined, impatient = begin(Source.job), begin(Source.job)
    impatient.close()
    open_gate(log)
    assert (list(first), list(joined), list(begin(Source.job))) == ([3, 4, 5], [*range(6)], [*range(6)])
    by_name = begin("job")
    assert (list(by_name), by_name.missed, by_name.result) == ([], True, [*range(6)])
    assert len(notes(log)) == 1


def test_a_detached_stream_that_is_closed_and_opened_again_has_no_gap(node, log):
    for number in range(10):
        options = {"idempotency_key": f"{log}{number}", "detach": True}
        with node.ref("plain").stream(Source.points, 40, **options) as first:
            next(first)
        assert list(node.ref("plain").stream(Source.points, 40, **options)) == POINTS


def test_a_close_lets_the_handler_go_though_this_handle_still_waits_for_the_outcome(node, log):
    options = {"idempotency_key": log}
    stream = node.ref("plain").stream("endless", (log, 1), **options)
    reply = node.ref("plain").submit("endless", (log, 1), **options)
    until(lambda: len(notes(log)) == ITEMS_AHEAD)
    stream.close()
    assert reply.exception(30).reason == "cancelled"


def test_detached_work_outlasts_a_stalled_reader_which_then_gets_every_item(node):
    stream = node.ref("hasty").stream(Source.points, 40, detach=True)
    assert node.result(stream.message_id, 30) == DICTS
    items = list(stream)
    heard = items.index(Retried(1))
    assert heard >= WINDOW_ITEMS
    assert items == [*POINTS[:heard], Retried(1), *POINTS]


@pytest.mark.slow
def test_a_timeout_says_that_the_handler_waited_for_its_reader(node):
    with (
        node.ref("hasty").stream(Source.points, 40) as stream,
        pytest.raises(CallFailed, match="stream to be read"),
    ):
        node.result(stream.message_id, 30)


def test_a_slow_generator_is_unwound_and_not_killed(node, log):
    with node.ref("plain").stream("dawdle", log) as stream:
        pid = next(stream)
    assert_cancelled(node, stream.message_id)
    assert (notes(log), node.status()["plain"].pids) == (["unwound"], [pid])
