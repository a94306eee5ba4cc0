"""`bulkheads logs`, and the logging options of `run`."""

import contextlib
import json
import re
import signal

import pytest
from support.cli import Project, read_until

ACTORS = """
import logging
from bulkheads import Actor, handler

logging.basicConfig(level="INFO")
print("imported")

class Talker(Actor):
    @handler
    def say(self, text: str) -> str:
        print(text)
        logging.getLogger("shop").debug("detail")
        logging.getLogger("shop").warning("said %s", text, extra={"n": 1})
        return self.ctx.message.trace_id
"""
TREE = 'name = "app"\n' + "".join(f'[[children]]\nname = "{n}"\nactor = "actors:Talker"\n' for n in "ab")


@pytest.fixture
def cli(tmp_path):
    with contextlib.closing(Project(tmp_path).write(TREE, ACTORS)) as project:
        yield project


def test_logs_follows_a_detached_node_and_reads_a_stopped_one(cli):
    assert "journal" in cli.refusal("logs")
    cli.detach("--log-level", "debug")
    follower = cli.spawn("logs", "-f", "b")
    trace_id = cli.json("call", "a", "say", json.dumps("\x1b[2Jone\ntwo"))
    cli("call", "b", "say", '"followed"')
    assert re.search(r"stdout +b\[\d+\] followed$", read_until(follower.stdout, "] followed"))
    cli("stop")
    read_until(follower.stdout, "'b' stopped")
    follower.send_signal(signal.SIGINT)
    assert follower.wait() == 130

    text = cli("logs").stdout
    assert f"[trace {trace_id}] shop: said \\x1b[2Jone\n    two\n" in text
    assert "\x1b" not in text
    for once in ("The tree is up", "'a' stopped", "Stopped.", "said followed"):
        assert text.count(once) == 1
    assert re.findall(r"(\w*)\[\d+\] imported", text) == ["a", "b"]
    entries = [json.loads(line) for line in cli("logs", "--json", "--trace", trace_id).stdout.splitlines()]
    assert [(e["actor"], e["level"], e["extra"]) for e in entries] == [("a", 10, {}), ("a", 30, {"n": 1})]
    assert cli("logs", "-n", 2).stdout.splitlines() == text.splitlines()[-2:]
    assert "'absent'" in cli("logs", "absent").stderr


def said_in_the_foreground(cli, *flags):
    host = cli.spawn("run", *flags)
    read_until(host.stderr, "The tree is up")
    trace_id = cli.json("call", "a", "say", '"hello"')
    host.terminate()
    errors = host.stderr.read()
    return trace_id, host.stdout.read(), errors


def test_a_foreground_run_shows_each_record_once_and_passes_prints_through(cli):
    _, printed, errors = said_in_the_foreground(cli)
    assert printed == "imported\nimported\nhello\n"
    assert errors.count("said hello") == errors.count("WARNING a shop: said hello\n") == 1
    assert "detail" not in errors


def test_json_logs_hold_nothing_but_json(cli):
    trace_id, printed, errors = said_in_the_foreground(cli, "--log-format", "json")
    lines = {line["message"]: line for line in map(json.loads, errors.splitlines())}
    assert printed == ""
    said = lines["said hello"]
    assert (said["level"], said["actor"], said["trace_id"], said["extra"]) == (
        "WARNING",
        "a",
        trace_id,
        {"n": 1},
    )
    assert (lines["hello"]["logger"], lines["hello"]["pid"]) == ("bulkheads.output.stdout", said["pid"])
    assert "logs --json" in cli.refusal("run", "--detach", "--log-format", "json", code=2)
