"""Messages that travel as a run behave as any others."""

import itertools
import os
import random
import signal

import pytest
from support import kill

from bulkheads import Actor, CallFailed, Child, Reject, handler
from bulkheads.protocols import frames, runs
from bulkheads.protocols.envelope import DAMAGED, Envelope, Headers, count_ids

COUNT = 3000


@pytest.mark.parametrize("seed", range(10))
def test_gathered_mail_opens_as_it_was(seed):
    chance, mail = random.Random(seed), []
    ids = itertools.islice(count_ids("0123456789ab"), chance.randrange(300), None)
    for _ in range(20):
        name, kind, priority = chance.choice("ab"), chance.choice("xy"), chance.choice([1, 1, 2])
        for message_id in itertools.islice(ids, chance.choice([1, 9, 400])):
            payload = chance.randbytes(chance.randint(1, 20))
            envelope = Envelope(
                message_id, "", name, kind, payload, message_id, "", chance.random(), priority
            )
            envelope.headers = Headers(due_at=1) if chance.random() < 0.002 else None
            mail += [envelope] * (chance.random() > 0.002)  # a send that raised leaves a gap
    sent = frames.unpack_for_node(frames.pack(frames.SendBatch(1, runs.gather(mail))))
    assert runs.has_runs(sent.mail)
    assert runs.opened(sent.mail) == mail
    assert runs.count_of(sent.mail) == len(mail)


@pytest.mark.parametrize("body", [b"junk", b"\x92\x91\xc4\x01\xc0\x91\x01"], ids=["junk", "too few"])
def test_a_bad_body_opens_as_messages_that_no_handler_takes(body):
    run = runs.Run("0" * 18, 0, 3, "a", "take", 1, 0, "", "", 5.0, 3, body)
    assert [(e.payload, e.sent_at) for e in run.open()] == [(DAMAGED, 5.0)] * 3


class Taker(Actor):
    state: list[int]

    @handler
    def take(self, number: int) -> int:
        if number == 1500:
            raise Reject("not that one")
        if number == 2000 and self.ctx.message.attempt == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        self.state.append(number)
        return -number

    @handler
    def taken(self) -> list[int]:
        return self.state


@pytest.mark.parametrize("killed", [False, True])
def test_one_of_many_can_fail_crash_be_cancelled_and_be_looked_up(run, killed):
    node = run(Child("a", Taker))
    node.pause("a")
    ids = [node.ref("a").send("take", number) for number in range(COUNT)]
    node.flush()
    if killed:
        kill(node.pid)
    assert node.cancel(ids[700])
    assert node.info(ids[2500]).state == "queued"
    assert node.status()["a"].oldest_wait_s > 0
    assert node.stats().queued == COUNT - 1
    node.resume("a")
    assert node.ref("a").call("taken") == [n for n in range(COUNT) if n not in (700, 1500)]
    assert [letter.id for letter in node.dead_letters()] == [ids[1500]]
    assert [node.info(each).attempts for each in ids[1999:2002]] == [1, 2, 1]
    assert [(span.payload, span.reply) for span in node.trace(ids[2900])] == [(2900, -2900)]


@pytest.mark.parametrize("durable", [False, True])
def test_each_call_of_many_gets_its_own_reply(run, durable):
    node = run(Child("a", Taker, durable=durable))
    replies = [node.ref("a").submit("take", number) for number in range(COUNT)]
    with pytest.raises(CallFailed, match="not that one"):
        replies.pop(1500).result(60)
    assert [reply.result(60) for reply in replies] == [-n for n in range(COUNT) if n != 1500]
