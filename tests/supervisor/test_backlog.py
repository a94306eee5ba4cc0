"""A backlog too long for memory waits in the journal, and behaves as any other."""

import pytest
from pydantic import BaseModel
from support import kill

from bulkheads import Actor, CallFailed, Child, handler
from bulkheads.protocols.envelope import UNLOADED, Envelope
from bulkheads.supervisor.core.mail.mailbox import Mailbox
from bulkheads.supervisor.core.mail.mailboxes import Mailboxes
from bulkheads.supervisor.journal.spill import BYTES_IN_MEMORY, LANE_IN_MEMORY, shelve_backlog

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


class Uploads(Actor):
    state: list[int]

    @handler
    def take(self, data: bytes) -> list[int]:
        self.state.append(data[0])
        return self.state


def test_large_sends_wait_in_the_journal_and_come_back_one_at_a_time():
    stored = {
        n: Envelope(str(n), "", "a", "take", bytes(BYTES_IN_MEMORY + 1), "", "", n) for n in range(1, 4)
    }
    for serial, envelope in stored.items():
        envelope.serial = serial
    box = Mailbox(Child("a", Uploads), lambda spilled: [stored.pop(n) for n in spilled.serials])
    assert [list(item.serials) for item in shelve_backlog(stored.values(), ())] == [[1], [2], [3]]
    assert box.put_all(list(stored.values())) == []
    assert box.waiting_since() == 1
    assert box.used[1] > 3 * BYTES_IN_MEMORY
    assert [e.id for e in box.take(box.next_lane(), 10)] == ["1"]
    assert list(stored) == [2, 3]


@pytest.mark.parametrize("killed", [False, True])
def test_large_sends_keep_their_order_and_can_be_cancelled(run, killed):
    node = run(Child("a", Uploads))
    node.pause("a")
    ids = [node.ref("a").send("take", bytes([n]) * (BYTES_IN_MEMORY // 3 if n % 2 else 1)) for n in range(10)]
    node.flush()
    if killed:
        kill(node.pid)
    assert node.cancel(ids.pop(7))
    assert node.status()["a"].queued == 9
    node.resume("a")
    assert node.result(ids[-1]) == [0, 1, 2, 3, 4, 5, 6, 8, 9]


@pytest.mark.slow
@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize(
    ("key", "options"),
    [(None, {}), ("ann", {}), (None, {"label": "upload"}), (None, {"delay_s": 0.01})],
    ids=["call", "keyed", "option", "delayed"],
)
def test_large_calls_come_back_from_the_journal_in_order(run, key, options, killed):
    node = run(Child("a", Uploads, keyed=bool(key)))
    node.pause("a")
    ref, size = node.ref("a", key), BYTES_IN_MEMORY // 3
    replies = [ref.submit("take", bytes([n]) * size, **options) for n in range(6)]
    node.flush()
    if killed:
        kill(node.pid)
    assert node.cancel(replies.pop(3).message_id)
    node.resume("a")
    assert replies[-1].result(60) == [0, 1, 2, 4, 5]


def test_a_large_payload_leaves_memory_unless_it_is_delivered_and_takes_its_room_all_the_same():
    size, boxes, box = BYTES_IN_MEMORY, Mailboxes(), Mailbox(Child("a", Uploads), list)
    mail = [
        Envelope(str(n), "", "a", "take", bytes(size), "", "", n, reply_to="me", serial=n) for n in (1, 2, 3)
    ]
    boxes.note_arrival(box, box.put_all(mail))
    boxes.note_delivery(box.take(box.next_lane(), 1))
    used = box.used
    boxes.unload()
    assert [envelope.payload == UNLOADED for envelope in mail] == [False, True, True]
    assert box.used == used and used[1] > 2 * size
    for envelope in mail[1:]:
        box.withdraw(envelope)
    assert box.used == (0, 0, 0, 0)
