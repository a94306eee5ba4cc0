"""The commands that read the journal of a node that is down."""

import contextlib
import os
from types import SimpleNamespace

import pytest
from support.cli import Project

import bulkheads

HOSTILE = "[bold]x[/red] \x1b]0;title\x07 \x9b2J \u202e" + "long " * 60 + "end"
CHAIN = 1200


@pytest.fixture(scope="module")
def past(tmp_path_factory):
    with contextlib.closing(Project(tmp_path_factory.mktemp("past")).write()) as cli:
        with contextlib.chdir(cli.folder), bulkheads.start("bulkheads.toml", state_dir=cli.state_dir) as node:
            worker = node.ref("worker")
            dead, chain = worker.send("fail", HOSTILE), worker.send("chain", CHAIN - 1)
            timer = worker.every(1000, "echo")
            node.drain()
        yield SimpleNamespace(cli=cli, dead=dead, chain=chain, timer=timer)


@pytest.mark.parametrize("line", ["dlq list", "dlq show ID", "trace ID -v", "events", "replay ID --dry-run"])
def test_text_stays_text_and_is_never_cut_in_a_pipe(past, line):
    shown = past.cli(*line.replace("ID", past.dead).split(), env={"COLUMNS": "40", "FORCE_COLOR": "1"}).stdout
    assert "[bold]x[/red]" in shown
    assert "long " * 60 + "end" in shown
    assert not set(shown) & set("\x1b\x07\x9b\u202e")


def test_json_keeps_the_text_exactly(past):
    assert past.cli.json("dlq", "show", past.dead)["payload"] == HOSTILE
    assert past.cli.json("replay", past.dead, "--dry-run", "--to", "keeper")["recipient"] == "keeper"
    assert [timer["id"] for timer in past.cli.json("timers")] == [past.timer]


def test_trace_shows_each_attempt_and_lists_the_failure(past):
    assert "attempt 2 crashed: ValueError" in past.cli("trace", past.dead).stdout
    assert "worker (crashed)" in past.cli("trace").stdout


def test_a_long_chain_is_drawn_whole(past):
    lines = past.cli("trace", past.chain).stdout.splitlines()
    assert len(lines) == CHAIN + 1
    assert max(map(len, lines)) < 200
    assert [span["depth"] for span in past.cli.json("trace", past.chain)] == list(range(CHAIN))


def test_a_closed_pipe_is_quiet(past):
    reading, writing = os.pipe()
    os.close(reading)
    command = past.cli.spawn("trace", past.chain, stdout=writing)
    os.close(writing)
    assert command.communicate()[1] == ""


def test_the_state_dir_may_stand_anywhere_on_the_line(past, tmp_path):
    for place in range(3):
        args = ["dlq", "list"]
        args[place:place] = ["--state-dir", past.cli.state_dir]
        assert len(past.cli.json(*args, cwd=tmp_path)) == 1


def test_what_needs_a_node_or_a_known_id_says_so(past):
    assert "bulkheads run" in past.cli.refusal("dlq", "retry", past.dead)
    assert "'nope'" in past.cli.refusal("trace", "nope")
    assert "no journal" in past.cli.refusal("dlq", "list", "--json", "--state-dir", "elsewhere")
