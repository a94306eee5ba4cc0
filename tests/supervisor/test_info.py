"""`node.info`, `ctx.progress`, and listing and counting messages."""

import asyncio
import time

import pytest
from support import until, wait_for_file

import bulkheads
from bulkheads import (
    Actor,
    CallFailed,
    Child,
    History,
    Park,
    Progress,
    Reject,
    Retry,
    UnknownMessage,
    handler,
)
from bulkheads.supervisor.journal import blobs, spill
from bulkheads.testing import Harness


class Jobs(Actor):
    @handler
    def echo(self, value: object) -> object:
        return value

    @handler
    def slow(self, steps: int) -> None:
        for step in range(steps):
            self.ctx.progress(step, steps, f"step {step}")
            self.ctx.sleep(10)

    @handler
    def flaky(self) -> None:
        self.ctx.progress(1, 2)
        raise Retry("not yet", after_s=30)

    @handler
    def refuse(self) -> None:
        raise Reject("no", reason="bad_input")

    @handler
    def park(self) -> None:
        raise Park(until="go", after_s=500)

    @handler
    def pass_on(self, steps: int) -> None:
        self.ctx.forward("other", "slow")

    @handler
    def spin(self, gate: str) -> None:
        for done in range(200_001):
            self.ctx.progress(done, 400_000)
        wait_for_file(gate)

    @handler
    def report(self, done: object) -> None:
        self.ctx.progress(done)


@pytest.fixture
def h():
    with Harness(Child("jobs", Jobs), Child("other", Jobs)) as harness:
        yield harness


def test_a_message_is_told_in_each_of_its_states(h):
    jobs, began = h.ref("jobs"), h.now()
    parked, later = jobs.send("park"), jobs.send("echo", 1, delay_s=100)
    running, queued, withdrawn = jobs.send("slow", 3), jobs.send("echo", 2), jobs.send("echo", 3)
    dead, flaky = h.ref("other").send("refuse"), h.ref("other").send("flaky")
    h.cancel(withdrawn)
    h.advance(15)
    found = {
        message_id: (info.state, info.attempts, info.next_try_at and round(info.next_try_at - began))
        for message_id in (parked, later, running, queued, withdrawn, dead, flaky)
        for info in [h.info(message_id)]
    }
    assert found == {
        parked: ("parked", 0, 500),
        later: ("delayed", 0, 100),
        running: ("running", 1, None),
        queued: ("queued", 0, None),
        withdrawn: ("cancelled", 0, None),
        dead: ("dead", 1, None),
        flaky: ("retrying", 1, 30),
    }
    assert {(m.id, m.state, m.attempts) for m in h.messages()} == {(id, *v[:2]) for id, v in found.items()}
    assert h.info(running).progress == h.messages(state="running")[0].progress == Progress(1, 3, "step 1")
    assert h.info(running).started_at == pytest.approx(began, abs=0.1)
    assert (h.info(flaky).progress, h.info(flaky).error) == (None, "Retry: not yet")
    assert (h.info(dead).reason, h.info(dead).error) == ("bad_input", "Reject: no")
    h.advance(100)
    done = h.info(running)
    assert (done.state, done.attempts, round(done.ended_at - done.started_at)) == ("handled", 1, 30)
    assert (h.info(flaky).state, h.info(flaky).attempts) == ("dead", 3)


def test_it_follows_a_forward(h):
    message_id = h.ref("jobs").send("pass_on", 2)
    info = h.info(message_id)
    assert (info.id, info.recipient, info.state, info.progress.total) == (message_id, "other", "running", 2)
    h.drain()
    assert (h.info(message_id).id, h.info(message_id).state) == (message_id, "handled")


def test_lists_are_filtered_counted_and_paged(h):
    done = [h.ref("jobs").send("echo", n) for n in range(7)]
    dead = [h.ref("other").send("refuse") for _ in range(3)]
    h.pause("jobs")
    queued = [h.ref("jobs").send("echo", n) for n in range(600)]

    def paged(**filters):
        found = []
        while page := h.messages(
            after=found[-1] if found else None, limit=2 if len(found) < 6 else 97, **filters
        ):
            found += page
        assert h.count(**filters) == len(found)
        return [each.id for each in reversed(found)]

    assert paged() == done + dead + queued
    assert (paged(state="queued"), paged(state="handled"), paged(state="dead")) == (queued, done, dead)
    assert (paged(actor="other"), paged(kind=Jobs.refuse), paged(actor="other", kind="echo")) == (
        dead,
        dead,
        [],
    )
    h.pause("other")
    h.retry_dead_letter(dead[0])
    h.purge_dead_letters(dead[1:2])
    assert [(m.id, m.state) for m in h.messages(actor="other")] == [(dead[0], "queued"), (dead[2], "dead")]
    with pytest.raises(ValueError, match="handled, dead"):
        h.count(state="failed")
    assert asyncio.run(h.acount(state="dead")) == 1


@pytest.mark.parametrize("done", ["3", -1, float("nan"), None])
def test_progress_that_is_no_number_is_refused(h, done):
    with pytest.raises(CallFailed, match=r"ctx\.progress needs a number"):
        h.ref("jobs").call("report", done)


def test_a_busy_loop_is_told_within_a_hundredth(run, tmp_path):
    node = run(Child("jobs", Jobs))
    message_id = node.ref("jobs").send("spin", str(tmp_path / "gate"))
    assert node.info(message_id).state in ("queued", "running")
    until(lambda: (progress := node.info(message_id).progress) and progress.done > 196_000)
    (tmp_path / "gate").touch()


def test_no_large_payload_or_reply_is_read(run, monkeypatch):
    node = run(Child("jobs", Jobs))
    node.pause("jobs")
    message_id = node.ref("jobs").send("echo", bytes(2**20))
    monkeypatch.setattr(blobs.BlobStore, "read", None)
    assert (node.info(message_id).state, node.count(state="queued")) == ("queued", 1)
    node.resume("jobs")
    node.drain()
    assert [node.info(message_id).state] == [m.state for m in node.messages()] == ["handled"]


def test_mail_that_is_not_durable_is_told_while_it_is_pending(run):
    node = run(Child("jobs", Jobs, durable=False))
    assert node.info(node.ref("jobs").send("echo", 1, delay_s=100)).state == "delayed"
    with pytest.raises(UnknownMessage):
        node.info("0" * 20)


def test_with_no_node_it_is_read_from_the_journal_and_from_any_handles_spool(run):
    node = run(Child("jobs", Jobs))
    flaky, done = node.ref("jobs").send("flaky", priority="low"), node.ref("jobs").send("echo", 1)
    until(lambda: node.info(flaky).state == "retrying" and node.info(done).state == "handled")
    node.stop()
    with bulkheads.connect(node.state_dir, offline=True) as offline:
        sent = [offline.ref("jobs").send("echo", 2, **more) for more in ({}, {"idempotency_key": "k"})]
        states = [History(node.state_dir).info(each).state for each in (done, *sent)]
        assert states == ["handled", "queued", "queued"]
        assert offline.info(flaky).attempts == 1
        assert (
            time.time() - 60 < offline.info(flaky).sent_at < (offline.info(flaky).next_try_at or time.time())
        )


@pytest.mark.slow
def test_a_backlog_that_waits_in_the_journal_alone_is_counted(run):
    node = run(Child("jobs", Jobs, mailbox_size=200_000))
    node.pause("jobs")
    ids = [node.ref("jobs").send("echo", n) for n in range(spill.LANE_IN_MEMORY + 5000)]
    assert (node.count(state="queued"), node.info(ids[-1]).state) == (len(ids), "queued")


def test_the_async_twins_read_schedule_and_erase(run):
    node = run(Child("jobs", Jobs), Child("each", Jobs, keyed=True))

    async def main():
        sent = await node.ref("jobs").asend("echo", 1)
        await node.aresult(sent)
        assert (await node.ainfo(sent)).state == "handled"
        assert [each.id for each in await node.amessages(actor="jobs", state="handled")] == [sent]
        assert node.cancel(await node.ref("jobs").acron("0 0 29 2 *", "echo", 2))
        node.pause("each")
        await node.ref("each", "ann").asend("echo", 3)
        assert await node.akeys("each") == node.keys("each") != []
        await node.aerase("each", "ann")
        assert await node.akeys("each") == []

    asyncio.run(main())
