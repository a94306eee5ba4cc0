"""`search`, `keys`, `state`, `erase` and `trace --transcript`."""

import json
import subprocess

import pytest
from support.actors.agents import Chat
from support.agents import sealed_server
from support.cli import COMMAND

from bulkheads import Actor, Child, handler
from bulkheads.agents.testing import use
from bulkheads.cli.arguments import arguments_of

pytestmark = pytest.mark.sdk


def test_a_conversation_is_followed_found_read_and_erased(run):
    def cli(*args, code=0):
        done = subprocess.run(
            [COMMAND, "--state-dir", node.state_dir, *args], capture_output=True, text=True, timeout=60
        )
        assert done.returncode == code, done.stderr
        return done.stderr if code else done.stdout

    with sealed_server() as server:
        server.script = [use("add", a=1), "It is \x1b[31m2.", "Hello."]
        node = run(Child("chat", Chat, keyed=True))
        following = [COMMAND, "trace", "-f", "--json", "chat/a b", "--state-dir", node.state_dir]
        with subprocess.Popen(following, stdout=subprocess.PIPE, text=True) as follower:
            try:
                sent = node.ref("chat", "a b").send("run", "Order 4417?")
                entries = map(json.loads, follower.stdout)
                assert next(entry for entry in entries if entry["kind"] == "assistant")["message_id"] == sent
            finally:
                follower.kill()
        node.ref("chat", "z").call("run", "Hi.")
        shown = cli("trace", "-t", sent)
        assert shown == cli("trace", "chat/a b") and "  user:\n    Order 4417?\n" in shown
        assert '  call add:\n    {"a": 1}\n  result add:\n    2\n' in shown and "It is \\x1b[31m2." in shown
        assert f"--transcript {sent}" in cli("trace", sent)
        assert "has no transcript" in cli("trace", "-t", "chat", code=1)
        assert [m["id"] for m in json.loads(cli("search", "4417", "--since", "1h", "--json"))] == [sent]
        assert cli("search", "4417", "--actor", "chat/z") == "No message matches.\n"
        assert "is not a time" in cli("search", "--until", "noon", code=2)
        assert (cli("keys", "chat"), cli("keys", "chat", "--after", "a b")) == ("a b\nz\n", "z\n")
        assert "4417" in cli("state", "chat", "a b")
        assert cli("erase", "chat/a%20b") == "Erased.\n"
        node.stop()
    assert (cli("keys", "chat"), cli("search", "4417")) == ("z\n", "No message matches.\n")
    assert "No state is stored" in cli("state", "chat", "a b", code=1)


class Refunds(Actor):
    @handler
    def refund(self) -> None:
        self.ctx.approval("Refund 1003?", {"why": "damaged"})


def test_an_approval_is_found_and_shows_in_its_trace_before_its_handler_has_heard_the_answer(run):
    node = run(Child("refunds", Refunds))
    sent = node.ref("refunds").send("refund")
    node.drain()
    node.pause("refunds")
    assert [(match.id, match.where) for match in node.history.search("damaged")] == [(sent, "approval")]
    node.approve(node.approvals()[0].id, "Just this once.", by="ada")
    assert [match.id for match in node.history.search("this once")] == [sent]
    shown = subprocess.check_output([COMMAND, "--state-dir", node.state_dir, "trace", sent], text=True)
    assert "approved by ada" in shown and "Refund 1003? (Just this once.)" in shown


def test_no_argument_hides_behind_a_long_one():
    details = {"body": "x" * 200, "edits": [{"diff": "-a\n+b", "path": "f"}], "to": "5", "count": 5}
    assert arguments_of(details) == [
        *(("edits[0].path", '"f"', False), ("to", '"5"', False), ("count", "5", False)),
        *(("body", "x" * 200, True), ("edits[0].diff", "-a\n+b", True)),
    ]
