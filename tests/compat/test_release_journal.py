"""What each release stored opens with this code, and carries on. journals/README.md says what that is.

If this fails, mend the code or add a migration. An archive is never written again.
"""

import contextlib
import hashlib
import json
import sqlite3
import tarfile

import pytest
from journals import cast_0_1_0 as cast, cast_0_2_0
from support import TESTS, until

from bulkheads import Child, History, Supervisor, start
from bulkheads.agents.testing import ModelServer, say
from bulkheads.supervisor.journal import schema

SHA256 = {
    "0.1.0": "63eb83c7f08bb82bc2293a7ed34bb9b4e509401cbca098c6553309c7b8205dd5",
    "0.2.0": "643de6e2861e971be05d13abe4d5d0b4edbb508dba1542f86bd67fbc5e4a7fed",
}
each_release = pytest.mark.parametrize("release", SHA256)


def archive(release):
    return TESTS / "journals" / f"release-{release}.tar.xz"


def unpack(folder, release):
    """Returns the ids of its messages, by what became of each."""
    with tarfile.open(archive(release)) as tar:
        for entry in tar:
            (folder / entry.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / entry.name).write_bytes(tar.extractfile(entry).read())
    return json.loads((folder / "ids.json").read_text())


@each_release
def test_the_archive_is_the_one_that_was_released(release):
    assert hashlib.sha256(archive(release).read_bytes()).hexdigest() == SHA256[release]


@each_release
def test_it_is_read_with_no_node(tmp_path, release):
    ids, history = unpack(tmp_path, release), History(tmp_path / "state")

    crashed, rejected = sorted(history.dead_letters(), key=lambda letter: letter.reason)
    assert (crashed.id, crashed.reason, crashed.attempts) == (ids["crashed"], "crashed", 2)
    assert crashed.payload == {"eggs", "milk"}
    assert "ValueError: it slipped" in crashed.traceback
    assert (rejected.id, rejected.reason) == (ids["rejected"], "rejected")

    (announced,) = history.trace(ids["announced"])
    assert (announced.state, announced.payload) == ("forwarded", "Grüße")
    assert [(record.name, record.details) for record in announced.activities] == [("opened", {"floor": 3})]
    assert [(hop.recipient, hop.state, hop.reply) for hop in announced.children] == [
        ("chat/ann", "handled", 1)
    ]
    assert [line.text for line in history.logs("courier") if line.stream == "stdout"] == ["Grüße"]
    (line,) = history.logs(trace_id=rejected.trace_id)
    assert line.text.endswith("not today")

    states = [history.message(ids[what]).state for what in ("approved", "cancelled", "urgent")]
    assert states == ["handled", "cancelled", "pending"]
    assert [failure.reason for failure in history.message(ids["interrupted"]).failures] == ["refusal"]
    assert [record.details["cost_usd"] for record in history.activities(kind="model")] == [1, 1, 1, 0]
    assert [event.name for event in history.events(kind="crashed")] == ["courier", "courier"]
    assert {timer.id: timer.every_s for timer in history.timers() if timer.every_s} == {ids["timer"]: 86_400}
    assert [(one.message_id, one.details) for one in history.approvals()] == [(ids["parked"], {"cents": 500})]


def layout(path):
    with contextlib.closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as db:
        tables = db.execute("SELECT name, sql FROM sqlite_master")
        return schema.format_of(db), sorted((name, sql and "".join(sql.split())) for name, sql in tables)


@pytest.mark.parametrize(("release", "its_format"), [("0.1.0", 2), ("0.2.0", 3)])
def test_reading_leaves_its_format_and_a_start_gives_it_the_layout_of_a_new_journal(
    tmp_path, release, its_format
):
    unpack(tmp_path, release)
    journal = tmp_path / "state" / "journal.db"
    assert History(journal.parent).dead_letters() and layout(journal)[0] == its_format
    start(Supervisor("shop", [Child("diary", cast.Diary)]), state_dir=journal.parent).stop()
    schema.create(tmp_path / "fresh.db")
    assert layout(journal) == layout(tmp_path / "fresh.db")


@pytest.mark.parametrize(("release", "tree"), [("0.1.0", cast.tree), ("0.2.0", cast_0_2_0.tree)])
def test_a_node_carries_on_from_it(tmp_path, release, tree):
    """With the default retention, which its history is long past. Only its keys are kept for longer."""
    ids = unpack(tmp_path, release)
    with (
        ModelServer(say("The old one.").with_usage(output_tokens=1)) as server,
        server.sealed(),
        start(tree("new"), state_dir=tmp_path / "state", idempotency_s=cast.CENTURIES_S) as node,
    ):
        if release != "0.1.0":
            check_what_0_2_0_added(node, ids)
        check_mail(node, ids)
        check_steps_and_dead_letters(node, ids)
        check_approvals(node, ids)
        check_agent(node, ids, server)
        check_time(node, ids)
        check_children(node)


@pytest.mark.parametrize("is_told", [True, False])
def test_its_idempotency_keys_count_for_their_own_handlers_only(tmp_path, is_told):
    """A handle is told of only so many, and a handler's sends and other nodes' of none."""
    unpack(tmp_path, "0.1.0")
    tree = Supervisor("shop", [Child("diary", cast.Diary)])
    with start(tree, state_dir=tmp_path / "state", idempotency_s=cast.CENTURIES_S) as node:
        if not is_told:
            node._client.outgoing._former_keys = {}
        diary = node.ref("diary")
        joined = diary.submit("write", "twice", idempotency_key="second")
        node.resume("diary")
        assert diary.call("write", "again", idempotency_key="first") == 1
        diary.call("describe", "other", idempotency_key="first")
        written = lines(node, "diary")
        assert written[joined.result(60) - 1] == "once"
        assert not {"twice", "again"} & {*written} and "'other'" in written


def lines(node, name, key=None):
    return node.ref(name, key).call("read", timeout_s=60)[1]


def check_what_0_2_0_added(node, ids):
    assert node.ref("store").call("show") == list(map(repr, [*cast_0_2_0.PAGES, cast_0_2_0.CRATE]))
    assert [node.info(ids[what]).state for what in ("in a run", "mapping")] == ["queued", "parked"]
    node.resume("counter")
    assert (node.result(ids["in a run"], 60), node.result(ids["mapping"], 60)) == (-300, -3000)
    assert node.ref("counter").call("show") == list(map(repr, [*cast_0_2_0.BURST, 1000, 2000]))
    assert lines(node, "chat", "offline") == ["spooled"]
    assert lines(node, "chat", "calendar") == ["leap day"]
    assert node.cancel(ids["cron"])
    assert node.cancel(ids["limited"])  # it still waits for its rate limit


def test_transcripts_and_answers_are_read_with_no_node(tmp_path):
    ids, history = unpack(tmp_path, "0.2.0"), History(tmp_path / "state")
    assert "Hello, Ann." in repr(list(history.transcript("analyst")))
    (answered,) = history.approvals(answered=True)
    assert (answered.message_id, answered.decision.by) == (ids["approved"], "ann")


def check_mail(node, ids):
    diary = node.ref("diary")
    assert node.status()["diary"].handled == 1  # it is still paused
    assert diary.send("write", "twice", idempotency_key="second") == ids["keyed"]
    node.resume("diary")
    assert diary.call("write", "again", idempotency_key="first") == 1
    node.drain(60)
    normal = [repr(cast.VALUES), cast.LARGE, "once", "fresh", "published"]
    assert lines(node, "diary") == ["first", "urgent", "high", *normal, "low"]
    assert node.history.dead_letter(ids["expired"]).reason == "expired"


def check_steps_and_dead_letters(node, ids):
    assert node.result(ids["retrying"], 60) == ("old", 2, ["packed in the old era"])
    assert lines(node, "chat", "receipts") == ["old"]  # what the step had sent
    node.retry_dead_letter(ids["crashed"])
    assert node.result(ids["crashed"], 60) == ("old", {"eggs", "milk"})


def check_approvals(node, ids):
    (approval,) = node.approvals()
    node.approve(approval.id, by="bob")
    assert node.result(ids["parked"], 60) == ("old", True, "bob")

    # The workflow's sign-off ran out meanwhile. A retry asks again, of what its first stage had given.
    assert "approval_timeout" in node.history.dead_letter(ids["overdue"]).error
    node.retry_dead_letter(ids["overdue"])
    (approval,) = until(node.approvals)
    node.approve(approval.id)
    assert node.result(ids["overdue"], 60) == "Chapter, written in the old era"


def check_agent(node, ids, server):
    assert node.result(ids["interrupted"], 60) == "The old one."
    (request,) = server.requests
    said = json.dumps(request.messages)
    assert "Hello, Ann." in said  # its kept conversation
    assert "the model refused the task" in said  # its first attempt
    assert [block["content"] for block in request.messages[-1]["content"]] == ["old"]  # its tool's result
    assert server.violations == []
    report = node.ref("budget").call("report")
    assert (report["requests"], report["spent_usd"]) == (5, 4)  # one was never answered
    assert lines(node, "chat", "answers") == ["The old one."]


def check_time(node, ids):
    assert sorted(lines(node, "chat", "later")) == ["one hour", "two hours"]
    assert lines(node, "chat", "clock") == ["tick"]
    assert node.cancel(ids["not due"])
    assert node.cancel(ids["timer"])


def check_children(node):
    assert lines(node, "chat", "b/ü") == [[{3, 4}, *cast.VALUES["times"]]]
    node.terminate_child("budget")
    node.drain(60)
    assert node.ref("added").call("read") == ("added at run time", ["kept", "budget stopped"])
