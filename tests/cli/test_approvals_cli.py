"""`approvals`, `approve`, `reject` and `draw`, and how a run reads in `trace`."""

import json
import os
import pwd
import re

import pytest
from support import until

from bulkheads import start
from bulkheads.cli import main

TREE = """
name = "app"
[[children]]
name = "flow"
actor = "bulkheads.agents:Workflow"
args.subsets = { quick = ["say"] }
args.stages = [
    { name = "say", actor = "bulkheads.agents:Program", args.command = ["echo", "hi"] },
    { name = "ship", type = "sign_off", question = "Ship\\u001b[31m it?", back_to = "say" },
]

[[children]]
name = "asker"
actor = "support.actors.workflows:Asker"
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    (tmp_path / "bulkheads.toml").write_text(TREE)
    monkeypatch.chdir(tmp_path)

    def run(*args, code=0):
        with pytest.raises(SystemExit) as caught:
            main(args)
        out, err = capsys.readouterr()
        assert caught.value.code == code, err
        assert "\x1b" not in out + err
        return err if code else out

    return run


def test_approvals_are_listed_answered_and_traced(cli):
    user = pwd.getpwuid(os.getuid()).pw_name
    with start("bulkheads.toml", state_dir=".bulkheads") as node:
        assert cli("approvals") == "Nothing waits for a person.\n"
        reply = node.ref("flow").submit("run", "x")
        (first,) = until(node.approvals)
        assert re.search(rf"{first.id} .* flow +Ship\\x1b\[31m it\?", cli("approvals"))
        assert "  stdout:\n  | hi\n" in cli("approvals", first.id)
        assert cli("reject", first.id, "--note", "louder") == f"Rejected {first.id}.\n"
        assert f"was rejected by {user}" in cli("approve", first.id, code=1)
        assert cli("approvals", "--answered").endswith(f"The note on {first.id}:\n  louder\n")
        assert cli("approve", until(node.approvals)[0].id).startswith("Approved")
        reply.result(60)
        node.ref("asker").send("ask", {"question": "Pay?", "details": "a\nb"})
        (last,) = until(node.approvals)
    assert (
        json.loads(cli("approvals", "--json"))
        == [json.loads(cli("approvals", last.id, "--json"))]
        == [vars(last)]
    )
    assert cli("approvals", last.id).endswith("question:\n  Pay?\ndetails:\n  | a\n  | b\n")
    assert "No node is running" in cli("approve", last.id, code=1)
    trace = cli("trace", reply.message_id)
    assert re.search(rf"approval {first.id}  ship: rejected by {user} after .*it\? \(note: louder\)", trace)
    assert "loop ship  back to say, 1 of 3: louder" in trace
    assert len(re.findall(r"program echo  took .*, exited with 0", trace)) == 2
    assert f"approved by {user}" in trace


def test_draw_needs_no_node(cli, tmp_path):
    assert 's2 -.->|"up to 3"| s1' in cli("draw", "flow")
    assert "ship" not in cli("draw", "flow", "bulkheads.toml", "--subset", "quick")
    assert "Did you mean 'quick'?" in cli("draw", "flow", "--subset", "quikc", code=1)
    assert "is not a Workflow" in cli("draw", "asker", code=1)
    assert "Its actors are: flow, asker." in cli("draw", "flo", code=1)
    assert not (tmp_path / ".bulkheads").exists()
