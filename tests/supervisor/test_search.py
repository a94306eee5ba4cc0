"""Finding messages, and what a trace says of them."""

import datetime
import time
import uuid
from typing import Any

import pytest
from pydantic import BaseModel
from support import until, wait_for_file

import bulkheads
from bulkheads import Actor, CallFailed, Child, History, Reject, Retry, Supervisor, UnknownMessage, handler
from bulkheads.agents import SignOff, Stage, Task, Workflow, delegate
from bulkheads.protocols.traces import payload_at
from bulkheads.protocols.words import preview

ID = uuid.UUID("0f8fad5b-d9cb-469f-a165-70867728950e")


class Order(BaseModel):
    number: int
    note: str = ""


class Desk(Actor):
    @handler
    def take(self, value: Any) -> None:
        pass

    @handler
    def join(self, parts: list[str]) -> str:
        return "".join(parts)

    @handler
    def reject(self, parts: list[str]) -> None:
        raise Reject("".join(parts))

    @handler
    def stumble(self, parts: list[str]) -> None:
        if self.ctx.message.attempt == 1:
            raise Retry("".join(parts), after_s=0)

    @handler
    def later(self) -> None:
        raise Retry(after_s=1000)

    @handler
    def hold(self, path: str) -> None:
        wait_for_file(path)

    @handler
    def ask(self, text: str) -> bool:
        return bool(self.ctx.approval(f"{text}?", {"text": text}))

    @handler
    def halve(self, number: int) -> float:
        return 1 / number

    @handler
    def catch(self) -> None:
        with pytest.raises(CallFailed):
            self.ctx.ref("other").call("reject", ["no"])

    @handler
    def relay(self) -> None:
        self.ctx.ref("other").call("reject", ["no"])

    @handler
    def tell(self) -> None:
        self.ctx.ref("other").send("reject", ["no"])

    @handler
    def pass_on(self) -> None:
        self.ctx.forward("other", "reject", ["no"])

    @handler
    def once(self, failed: bool) -> None:
        if failed:
            raise Reject("not yet")

    @handler
    def lead(self) -> None:
        delegate(
            self.ctx,
            [Task("other", lambda e: e.failure is None, kind="once"), Task("other", False, kind="once")],
        )


class Writer(Actor):
    @handler
    def run(self, text: str) -> str:
        return text


class Flow(Workflow):
    stages = (Stage("draft", Writer), SignOff("legal", "Publish?"), Stage("print", Writer))


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    desks = [Child(name, Desk, max_attempts=2, retry_backoff_s=0.001) for name in ("desk", "other")]
    children = [*desks, Child("keys", Desk, keyed=True, concurrency=9), Child("flow", Flow)]
    with bulkheads.start(Supervisor("root", children), state_dir=tmp_path_factory.mktemp("search")) as node:
        yield node


def found(node, word="", **filters):
    return [(match.id, match.where) for match in node.history.search(word, **filters)]


@pytest.mark.parametrize(
    ("payload", "word", "line"),
    [
        ({"order": "See ZX-4417, please"}, "zx-4417", "order: See ZX-4417, please"),
        (Order(number=98765), "98765", "number: 98765"),
        ([1.5, 2**40 + 3], str(2**40 + 3), str(2**40 + 3)),
        ({"total": 19.99}, "19.99", "total: 19.99"),
        ("Grüße aus KÖLN", "köln", "Grüße aus KÖLN"),
        ({"id": ID}, str(ID), f"id: {ID}"),
        ({"unusual_field": None}, "unusual_field", "unusual_field"),
        ("a.b*c (d) 50%", "b*c (d) 50%", "a.b*c (d) 50%"),
        ("x" * 300_000 + " needle-in-file", "needle-in-file", f"…{'x' * 39} needle-in-file"),
        (b"\xff raw-bytes", "raw-bytes", "� raw-bytes"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_word_of_a_payload_is_found(node, payload, word, line):
    sent = node.ref("desk").send("take", payload)
    node.drain()
    assert [(m.id, m.where, m.line, m.state) for m in node.history.search(word)] == [
        (sent, "payload", line, "handled")
    ]


def test_replies_errors_keys_and_ids_are_found_newest_first_and_once_each(node):
    desk, ids = node.ref("desk"), []
    for kind, parts in [
        ("join", []),
        ("join", ["y" * 300_000]),
        ("reject", []),
        ("stumble", []),
        ("join", ["parrot"]),
    ]:
        ids.append(desk.send(kind, ["par", "rot", *parts]))
        node.drain()
    ids.append(node.ref("keys", "parrot").send("take", 1))
    node.drain()
    places = ["reply", "reply", "error", "error", "reply", "key"]
    assert found(node, "PARROT") == list(zip(ids, places, strict=True))[::-1]
    assert found(node, f" {ids[2]} ")[0] == (ids[2], "id")
    assert found(node, "parrot", state="dead") == found(node, "parrot", kind="reject") == [(ids[2], "error")]
    assert (
        found(node, "parrot", actor="keys") == found(node, "parrot", actor="keys/parrot") == [(ids[5], "key")]
    )
    at = node.history.message(ids[3]).sent_at
    assert found(node, "parrot", since=at, until=at) == [(ids[3], "error")]
    assert len(found(node, "parrot", since=datetime.datetime.fromtimestamp(at - 1e-5))) == 3
    assert found(node, "no-such-word") == []
    with pytest.raises(ValueError, match="Did you mean 'dead'"):
        node.history.search(state="ded")


def test_a_long_search_tells_how_far_it_has_got(node):
    first = node.ref("desk").send("take", "the-oldest")
    for _ in range(20):
        node.ref("desk").call("take", "z" * 100_000)
    told = list(node.history._search("the-oldest", actor=None, kind=None, state=None, since=None, until=None))
    shares = [each for each in told if isinstance(each, float)]
    assert [each.id for each in told if each not in shares] == [first]
    assert len(set(shares)) > 2 and shares == sorted(shares) and 0 <= shares[0] <= shares[-1] <= 1


def test_a_pending_message_says_what_it_is_doing(node, tmp_path):
    def send(key, *message, **options):
        return node.ref("keys", key).send(*message, **options)

    ids = {
        "running": send("a", "hold", str(tmp_path / "gate")),
        "queued": send("a", "take", 1),
        "delayed": send("b", "take", 1, delay_s=1000),
        "retrying": send("c", "later"),
        "parked": send("d", "ask", "Go"),
    }
    until(lambda: [node.trace(each)[0].phase for each in ids.values()] == list(ids))
    for phase, message_id in ids.items():
        assert [match.id for match in node.history.search(state=phase)] == [message_id]
    assert len(found(node, state="pending")) == 5
    assert History(node.state_dir).message(ids["running"]).phase == "queued"
    (tmp_path / "gate").touch()
    for message_id in ids.values():
        node.cancel(message_id)
    node.drain()
    assert {t.state for t in node.history.traces(limit=3)} == {"cancelled"}


@pytest.mark.parametrize(
    ("kind", "outcome"),
    [
        ("catch", ("done", None, 0)),
        ("lead", ("done", None, 1)),
        ("relay", ("failed", "other", 0)),
        ("tell", ("failed", "other", 0)),
        ("pass_on", ("failed", "other", 0)),
    ],
)
def test_a_trace_fails_only_if_nobody_dealt_with_the_failure(node, kind, outcome):
    reply = node.ref("desk").submit(kind)
    reply.exception(30)
    node.drain()
    (summary,) = node.history.traces(limit=1)
    assert (summary.id, summary.state, summary.failed_at, summary.redone) == (reply.message_id, *outcome)
    assert (summary in node.history.traces(failed=True)) == (summary.state == "failed")


def test_a_call_to_nobody_has_failed(node):
    assert node.ref("nobody").submit("take", {"order": 7}).exception(30).reason == "unknown_actor"
    (summary,) = node.history.traces(limit=1)
    assert (summary.state, summary.reason, summary.preview) == ("failed", "unknown_actor", "order: 7")


def test_an_edited_payload_keeps_the_original_for_the_failures_that_it_caused(node):
    sent = node.ref("desk").send("halve", 0)
    for payload in ("four", 4):
        node.drain()
        node.retry_dead_letter(sent, payload=payload)
    assert node.result(sent) == 0.25
    for span in (node.history.message(sent), *node.trace(sent)):
        assert (span.payload, [edit.details["before"] for edit in span.activities]) == (4, [0, "four"])
        assert [payload_at(span, failure.at) for failure in span.failures] == [0, 0]


def test_a_workflows_stages_and_sign_off_have_their_names(node):
    reply = node.ref("flow").submit("run", "text")
    (asked,) = until(lambda: node.approvals(actor="flow"))
    assert (asked.label, node.trace(asked.id)[0].id) == ("legal", reply.message_id)
    node.approve(asked.id)
    reply.result(30)
    assert [child.label for child in node.trace(asked.id)[0].children] == ["draft", "print"]


def test_approvals_are_paged_filtered_and_kept_with_the_answer_that_stood(node):
    replies = [node.ref("keys", f"k{n}").submit("ask", f"Case {n}") for n in range(5)]
    until(lambda: len(node.approvals(actor="keys")) == 5)
    pages = [first := node.approvals(limit=2), node.approvals(after=first[-1])]
    assert [*pages[0], *pages[1]] == node.approvals() and len(pages[1]) == 3
    (one,), (other,) = node.approvals(word="case 3"), node.approvals(actor="keys/k1")
    note, began = "Too much.\n" * 900, time.time()
    node.reject(one.id, note, by="ops")
    node.approve(other.id, by="lead")
    assert (replies[3].result(30), replies[1].result(30)) == (False, True)
    with pytest.raises(UnknownMessage, match="was rejected by ops at") as second:
        node.approve(one.id)
    assert str(second.value).endswith(note)
    latest, earlier = node.approvals(answered=True, actor="keys")
    assert (latest.id, earlier.details, earlier.decision.by, earlier.decision.note) == (
        other.id,
        {"text": "Case 3"},
        "ops",
        note,
    )
    assert began <= earlier.answered_at <= latest.answered_at
    assert (
        node.approvals(answered=True, after=latest, limit=1)
        == node.approvals(answered=True, word="too much")
        == [earlier]
    )
    assert found(node, one.id)[0] == (one.message_id, "id")
    for reply in replies:
        node.cancel(reply.message_id)


def test_a_preview_is_one_short_line():
    deep = [[]]
    for _ in range(5000):
        deep = [deep]
    assert preview({"to": "a\nb", "items": [1, 2], "file": b"12"}) == "to: a b, items: 1, 2, file: [2 bytes]"
    assert max(len(preview(value)) for value in (deep, "x" * 10**6, [0] * 10**6, 1 << 10**6)) < 200
