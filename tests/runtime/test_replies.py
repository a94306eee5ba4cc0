"""A `Reply` makes its parts late, and is a whole `Future` all the same."""

import asyncio
import threading
from concurrent import futures

import pytest

from bulkheads import Reply


@pytest.mark.parametrize("is_watched", [False, True])
def test_it_ends_once_whether_or_not_anybody_waited(is_watched):
    reply, called = Reply(), []
    if is_watched:
        with pytest.raises(TimeoutError):
            reply.result(0)
        reply.add_done_callback(called.append)
    assert not reply.done()
    reply.set_result(7)
    reply.add_done_callback(called.append)
    assert (reply.done(), reply.result(), reply.exception(), reply.cancelled()) == (True, 7, None, False)
    assert called == [reply] * (1 + is_watched)
    with pytest.raises(futures.InvalidStateError):
        reply.set_result(8)


def test_it_raises_its_exception():
    (reply := Reply()).set_exception(KeyError("x"))
    with pytest.raises(KeyError):
        reply.result()


async def gathered(replies):
    return await asyncio.wait_for(asyncio.gather(*replies), 30)


@pytest.mark.parametrize(
    "results",
    [
        lambda replies: [reply.result(30) for reply in replies],
        lambda replies: [reply.result(0) for reply in futures.wait(replies, 30).done],
        lambda replies: [reply.result(0) for reply in futures.as_completed(replies, 30)],
        lambda replies: asyncio.run(gathered(replies)),
    ],
    ids=["result", "wait", "as_completed", "await"],
)
def test_no_end_is_missed_by_a_waiter_in_another_thread(results):
    replies = [Reply() for _ in range(20_000)]
    ender = threading.Thread(target=lambda: [reply.set_result(n) for n, reply in enumerate(replies)])
    ender.start()
    assert sorted(results(replies)) == list(range(len(replies)))
    ender.join()
