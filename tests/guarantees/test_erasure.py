"""After `erase`, what a key held is in no file of the state directory."""

import contextlib
import logging
import sqlite3
import threading

import pytest
from support import kill, until, wait_for_file
from support.agents import failure_of, sealed_server

import bulkheads
from bulkheads import (
    Actor,
    Child,
    ChildError,
    Down,
    Event,
    History,
    Reject,
    Result,
    handler,
)
from bulkheads.agents import Agent, Budget, Conversation, subagent, tool
from bulkheads.agents.testing import use
from bulkheads.testing import Harness

MARKER = "zebra-7f3a91"
KEY = "alice-0c55de"
KEPT = "walrus-22b8e0"


def files_with(state_dir, text):
    found = []
    for path in state_dir.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            if text in path.name or (path.is_file() and text.encode() in path.read_bytes()):
                found.append(str(path.relative_to(state_dir)))
    return found


def assert_gone(node):
    assert files_with(node.state_dir, MARKER) + files_with(node.state_dir, KEY) == []


class User(Actor):
    state: list[str]

    @handler
    def keep(self, text: str) -> str:
        self.state.append(text[:100])
        print("printed", text[:100])
        logging.getLogger("app").warning("logged %s", text[:100])
        self.ctx.record("note", "kept", text=text[:100])
        (self.ctx.workspace / "file").write_text(text)
        return self.ctx.step("step", lambda: text)

    @handler
    def read(self) -> list[str]:
        return self.state

    @handler
    def fail(self, text: str) -> None:
        self.ctx.step("step", lambda: text)
        raise ValueError(text)

    @handler
    def ask(self, text: str) -> None:
        self.ctx.approval("May I?", {"text": text})

    @handler
    def tell(
        self,
        text: str,
    ) -> None:
        self.ctx.ref("other").send("take", text, reply_to=self.ctx.name)
        self.ctx.ref("other").send("take", text, delay_s=1000)
        self.ctx.ref("other").send("refuse", text)
        self.ctx.ref("other").every(1000, "take", text, name=text)
        self.ctx.watch("other")

    @handler
    def pass_to(self, pair: list[str]) -> None:
        self.ctx.ref("other").send(*pair)

    @handler
    def result(self, result: Result) -> None:
        self.state.append(result.value)

    @handler
    def hold(self, texts: list[str]) -> None:
        self.ctx.step("step", lambda: texts)
        wait_for_file(texts[0])

    def on_stop(self):
        print("stopping with", self.state)


class Other(Actor):
    state: int

    @handler
    def take(self, text: str) -> str:
        print("took", text)
        self.state += 1
        return text

    @handler
    def refuse(self, text: str) -> None:
        raise Reject(text)

    @handler(batch_size=2, batch_wait_s=60)
    def gather(self, texts: list[str]) -> None:
        for text in texts:
            self.ctx.ref("front").send("refuse" if text.startswith("bad") else "take", text)

    @handler
    def fail(self, text: str) -> None:
        raise ValueError(text)

    @handler
    def hire(self, text: str) -> None:
        helper = self.ctx.spawn(Child(f"helper-{self.ctx.message.id}", User, keyed=True), now=True)
        self.ctx.ref(helper.name, "0").call("keep", text)

    @handler
    def gate(self, path: str) -> None:
        wait_for_file(path)

    @handler
    def front(self, pair: list[str]) -> str:
        return self.ctx.ref("user", pair[0]).call("keep", pair[1])

    @handler
    def spread(self, texts: dict[str, str]) -> None:
        for key, text in texts.items():
            self.ctx.ref("user", key).send("keep", text)

    @handler
    def event(self, event: Event) -> None:
        pass

    @handler
    def down(self, down: Down) -> None:
        pass


def tree(**options):
    user = Child("user", User, keyed=True, max_attempts=2, **options)
    return user, Child("other", Other), Child("front", Other, subscribe=["system.*"])


def fill(node, key, text):
    user = node.ref("user", key)
    user.call("keep", text, idempotency_key="first")
    user.call("keep", text * 40_000)
    user.send("keep", text, delay_s=1000)
    user.every(1000, "keep", text)
    for kind in ("fail", "ask", "ask", "tell"):
        user.send(kind, text)
    assert node.ref("front").call("front", [key, text]) == text
    node.drain()
    node.reject(node.approvals(actor=user.name)[0].id, text)
    node.drain()


@pytest.mark.parametrize("options", [{}, {"concurrency": 10}], ids=["alone", "shared"])
def test_all_of_a_key_goes_and_all_of_another_stays(run, options):
    node = run(*tree(**options))
    fill(node, "bob", KEPT)
    fill(node, KEY, MARKER)
    before = node.history.state("user", "bob")
    assert {name.partition("/")[0] for name in files_with(node.state_dir, MARKER)} >= {
        "journal.db-wal",
        "journal.large",
        "node.logs",
        "workspaces",
    }
    assert (node.keys("user"), node.erase("user", KEY)) == ([KEY, "bob"], True)
    assert_gone(node)
    assert (node.keys("user"), node.history.state("user", KEY), node.erase("user", KEY)) == (
        ["bob"],
        None,
        False,
    )
    assert sorted(letter.payload for letter in node.dead_letters()) == [KEPT] * 2
    assert [a.actor for a in node.approvals() + node.approvals(answered=True)] == ["user/bob"] * 2
    assert len(node.history.timers()) == 2 and len(node.events(kind="erased")) == 2
    assert f"logged {KEPT}" in [entry.text for entry in node.history.logs("user/bob")]
    assert node.ref("user", "bob").call("keep", "again", idempotency_key="first") == KEPT
    assert (node.ref("user", "bob").call("read"), node.ref("user", KEY).call("read")) == (before, [])
    assert (
        failure_of(node.ref("user", KEY).submit("keep", MARKER, idempotency_key="first")).reason == "erased"
    )
    stats = node.stats()
    assert stats.accepted == stats.handled + stats.dead + stats.cancelled + stats.queued
    node.stop()
    assert (run(*tree(**options)).ref("user", "bob").call("read"), files_with(node.state_dir, MARKER)) == (
        before,
        [],
    )


@pytest.mark.parametrize("order", [1, -1])
def test_what_a_batch_made_of_its_item_goes_and_another_keys_dead_letter_stays(run, order):
    node = run(*tree())
    for key, text in [(KEY, MARKER), ("bob", f"bad {KEPT}")][::order]:
        node.ref("user", key).call("pass_to", ["gather", text])
    node.drain()
    node.erase("user", KEY)
    assert_gone(node)
    assert [letter.payload for letter in node.dead_letters()] == [f"bad {KEPT}"]


def test_another_actors_last_error_and_its_helpers_workspace_go_too(run):
    node = run(*tree())
    for kind in ("fail", "hire"):
        node.ref("user", KEY).call("pass_to", [kind, MARKER])
    node.drain()
    assert MARKER in node.status()["other"].last_error
    node.erase("user", KEY)
    assert_gone(node)
    assert MARKER not in repr(node.status())


def test_what_was_pruned_or_overwritten_long_ago_goes_too(run):
    node = run(*tree(), retention_s=0.1)
    for _ in range(20):
        node.ref("user", KEY).call("keep", MARKER * 500)
        node.ref("user", "bob").call("keep", KEPT * 500)
    node.ref("user", KEY).call("keep", MARKER, idempotency_key="kept")
    node.restart(f"user/{KEY}", reset_state=True)
    until(lambda: not any(node.history.search(actor="user")))
    node.erase("user", KEY)
    assert_gone(node)


def test_running_and_waiting_mail_is_cancelled_and_what_it_sent_is_still_handled(run, tmp_path):
    node = run(*tree())
    user = node.ref("user", KEY)
    node.ref("other").send("gate", str(tmp_path / "gate"))
    user.call("tell", MARKER)
    replies = [user.submit("hold", [str(tmp_path / "never"), MARKER]), user.submit("keep", MARKER)]
    until(lambda: node.status()["user"].running)
    with pytest.raises(TimeoutError):
        node.erase("user", KEY, timeout_s=0.01)
    assert [failure_of(reply).reason for reply in replies] == ["cancelled"] * 2
    assert node.events(kind="erased") == []
    (tmp_path / "gate").touch()
    node.erase("user", KEY)
    node.drain()
    assert_gone(node)
    assert (node.history.state("other"), node.history.timers(), node.status()["other"].queued) == (1, [], 0)


@pytest.mark.parametrize("how", ["paused", "stopped", "deleted"])
def test_a_child_that_takes_no_mail_does_not_hold_it_up(run, how):
    node = run(*tree())
    fill(node, KEY, MARKER)
    node.pause("user") if how == "paused" else node.terminate_child("user")
    node.ref("user", KEY).send("keep", MARKER)
    if how == "deleted":
        node.delete_child("user")
    assert node.erase("user", KEY)
    assert_gone(node)


def test_an_idle_handles_spool_is_blanked_and_still_works(run):
    node = run(*tree())
    with bulkheads.connect(node.state_dir) as handle:
        # The file is emptied at most four times a second, and only as a send is confirmed.
        until(
            lambda: (
                [handle.ref("user", KEY).send("keep", MARKER), handle.drain()]
                and files_with(node.state_dir / "spool", MARKER)
            )
        )
        node.erase("user", KEY)
        assert_gone(node)
        assert handle.result(handle.ref("other").send("take", "later")) == "later"
    assert node.events(kind="damaged") == []


def test_a_blank_in_a_spool_hides_only_the_sends_that_are_stored(tmp_path):
    from bulkheads.protocols.envelope import Envelope
    from bulkheads.runtime.client import spool

    own = spool.Spool(tmp_path, "0" * 12)
    for stored, text in enumerate(["one", "two", "three"]):
        own.append(Envelope(text, "", "a", "k", text.encode(), "", "", 0))
        spool.blank(path := own.paths()[0], stored)
        assert [(number, sent.id) for number, sent in spool.read(path.read_bytes())] == [(stored + 1, text)]
    own.close(3)


def test_a_trace_that_it_shares_keeps_the_other_keys_part(run):
    node = run(*tree())
    trace_id = node.ref("front").send("spread", {KEY: MARKER, "bob": KEPT})
    node.drain()
    node.erase("user", KEY)
    assert_gone(node)
    assert [(span.recipient, span.reply) for span in node.trace(trace_id)] == [("user/bob", KEPT)]


@pytest.mark.parametrize("seed", range(4))
def test_a_kill_midway_is_finished_by_the_next_start(run, seed):
    node = run(*tree())
    fill(node, KEY, MARKER)
    asked = "SELECT count(*) FROM erasures" + " WHERE address = ''" * (seed % 2)
    with (
        contextlib.closing(sqlite3.connect(node.state_dir / "journal.db")) as db,
        contextlib.closing(sqlite3.connect(node.state_dir / "journal.db")) as reader,
    ):
        reader.execute("BEGIN").execute("SELECT * FROM states").fetchone()  # so that it cannot end first
        with contextlib.suppress(TimeoutError):
            node.erase("user", KEY, timeout_s=0.001)
        until(lambda: db.execute(asked).fetchone()[0])
        kill(node.pid)
        if seed >= 2:
            node.stop()
    node = run(*tree()) if seed >= 2 else node
    with contextlib.closing(sqlite3.connect(node.state_dir / "journal.db")) as db:
        until(lambda: not db.execute("SELECT count(*) FROM erasures").fetchone()[0])
    assert_gone(node)


def test_other_work_goes_on_unharmed_through_many_erasures(run):
    node, is_done, sent = run(*tree(concurrency=20)), threading.Event(), []

    def load():
        while not is_done.is_set():
            sent.append(node.ref("other").call("take", KEPT))

    (thread := threading.Thread(target=load)).start()
    try:
        for number in range(5):
            keys = [f"{KEY}{number}{n}" for n in range(3)]
            for key in keys:
                node.ref("user", key).send("keep", MARKER)
            erasing = [threading.Thread(target=node.erase, args=("user", key)) for key in keys]
            [each.start() for each in erasing], [each.join() for each in erasing]
    finally:
        is_done.set()
        thread.join()
    assert_gone(node)
    assert node.history.state("other") == len(sent)


def test_mistakes_are_named():
    with Harness(*tree()) as node:
        node.ref("user", "").call("keep", MARKER)
        for name, key, words in [("usr", "a", "Did you mean 'user'"), ("other", "a", "not keyed")]:
            with pytest.raises(ChildError, match=words):
                node.erase(name, key)
        with pytest.raises(bulkheads.InvalidMessage, match="needs a key"):
            node.erase("user", None)
        assert (node.keys("user"), node.erase("user", ""), node.keys("user")) == ([""], True, [])


def test_keys_are_paged_and_read_with_the_node_down(run):
    node = run(*tree(concurrency=50))
    keys = ["", "a", "a b", "a/b", "a%2Fb", "é", "\ud800", "Z" * 5000]
    for key in keys[2:]:
        node.ref("user", key).send("keep", "x")
    node.ref("user", keys[0]).send("keep", "x", delay_s=1000)
    node.ref("user", keys[1]).send("no_such_kind")
    node.drain()
    node.stop()
    history, found = History(node.state_dir), []
    while page := history.keys("user", after=found[-1] if found else None, limit=3):
        found += page
    assert sorted(found) == sorted(keys) and found == history.keys("user", limit=None)
    assert [history.state("user", key) for key in keys] == [None] * 2 + [["x"]] * 6


# Agents


class Researcher(Agent):
    max_tool_result_tokens = 10

    @tool
    def fetch(self, text: str) -> str:
        """Fetch."""
        logging.getLogger("app").warning("fetching %s", text)
        print("fetching", text)
        (self.ctx.workspace / "scratch").write_text(text) if self.ctx.key else None
        return text * 50

    @handler
    def run(self, task: str) -> str:
        return self.ask(task)


class Lead(Agent):
    state: Conversation
    helper = subagent(Researcher)
    listed = subagent("researcher")

    @handler
    def run(self, task: str) -> str:
        return self.ask([task, b"\x89PNG\r\n\x1a\n" + task.encode()])


def script(request):
    text = MARKER if MARKER in request.prompt else KEPT
    if request.turn:
        return f"Done with {text}."
    return (
        use("helper", task=text) + use("listed", task=text)
        if "helper" in str(request.tools)
        else use("fetch", text=text)
    )


@pytest.mark.sdk
def test_an_agents_transcript_and_sub_agents_go_with_it(run):
    with sealed_server() as server:
        server.script = script
        node = run(Child("budget", Budget), Child("researcher", Researcher), Child("chat", Lead, keyed=True))
        for key, text in (("bob", KEPT), (KEY, MARKER)):
            assert node.ref("chat", key).call("run", text, timeout_s=90) == f"Done with {text}."
        kept, workspaces = (
            list(node.history.transcript("chat/bob")),
            files_with(node.state_dir / "workspaces", KEPT),
        )
        assert len(files_with(node.state_dir / "workspaces", MARKER)) == len(workspaces) == 4
        node.erase("chat", KEY)
    assert_gone(node)
    assert (list(node.history.transcript("chat/bob")), files_with(node.state_dir / "workspaces", KEPT)) == (
        kept,
        workspaces,
    )
    assert KEPT in [entry.text for entry in node.history.transcript("researcher")]


@pytest.mark.sdk
def test_a_turn_in_a_batch_is_not_written_back():
    with (
        sealed_server() as server,
        Harness(Child("chat", Researcher, keyed=True, args={"batch_api": True})) as node,
    ):
        server.script = lambda request: request.prompt
        with server.holding_batches():
            erased, other = (
                node.ref("chat", key).submit("run", text) for key, text in ((KEY, MARKER), ("bob", KEPT))
            )
            node.advance(100)
            assert len(server.batches) == 1 and node.erase("chat", KEY)
        assert (failure_of(erased).reason, other.result()) == ("cancelled", KEPT)
        assert_gone(node)
