"""A backlog too long for memory waits in the journal, and behaves as any other."""

import pytest
from pydantic import BaseModel
from support import kill

from bulkheads import Actor, CallFailed, Child, handler
from bulkheads.supervisor.journal.spill import LANE_IN_MEMORY

COUNT = LANE_IN_MEMORY + 5000


class Seen(BaseModel):
    next: int = 0
    gaps: list[int] = []


class Counter(Actor):
    def __init__(self):
        self.seen = Seen()

    @handler
    def take(self, number: int) -> int:
        self.seen.gaps += [self.seen.next] * (number != self.seen.next)
        self.seen.next = number + 1
        return number

    @handler
    def report(self) -> Seen:
        return self.seen


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.slow
def test_shelved_mail_keeps_its_order_and_can_be_cancelled_and_awaited(run, killed):
    node = run(Child("a", Counter, mailbox_size=10**7, subscribe="news"))
    ref, ids = node.ref("a"), []
    node.pause("a")
    for number in range(COUNT):
        if number % 1000 == 500:
            ids.append(node.publish("news", "take", number))
        else:
            ids.append(ref.send("take", number, ttl_s=1000 if number % 1000 == 700 else None))
    node.flush()
    if killed:
        kill(node.pid)
    assert node.cancel(ids[-2000])
    assert node.status()["a"].queued == node.stats().queued == COUNT - 1
    node.resume("a")
    assert node.result(ids[-1]) == COUNT - 1
    assert ref.call(Counter.report) == Seen(next=COUNT, gaps=[COUNT - 2000])
    with pytest.raises(CallFailed, match="cancelled"):
        node.result(ids[-2000])
