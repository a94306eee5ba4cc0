"""The build loop, as its README runs it, on the scripted model and with real test runs."""

import json
import runpy
import subprocess
import sys
import threading
from collections import Counter

import pytest
from support import ROOT

from bulkheads import History, connect
from bulkheads.agents.testing import ModelServer

pytestmark = [pytest.mark.sdk, pytest.mark.slow]

EXAMPLE = ROOT / "examples" / "build_loop"
BUILD = EXAMPLE / "build.py"
SCRIPT = runpy.run_path(EXAMPLE / "offline.py")["script"]


def python(folder, *args, answer="", code=0):
    command = [sys.executable, *args]
    done = subprocess.run(command, cwd=folder, input=answer, capture_output=True, text=True, timeout=100)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


def tasks(server, role):
    """The prompt of each conversation that agents of this role began."""
    return [r.prompt for r in server.requests if r.system.startswith(role) and r.turn == 0]


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_full_loop_catches_each_mistake_and_outlives_a_kill_and_a_restart(tmp_path):
    state_dir, original = tmp_path / ".bulkheads" / "live", files_of(EXAMPLE / "repo")
    killed = threading.Event()

    def script(request):
        if request.system.startswith("You try to break") and not killed.is_set():
            killed.set()
            with connect(state_dir) as node:
                node.inject_fault("kill_supervisor")
        return SCRIPT(request)

    with ModelServer(script) as server, server.sealed():
        assert "Run it again" in python(
            tmp_path, BUILD, code=1
        )  # nobody answers, so it stops at the sign-off
        (asked,) = History(state_dir).approvals()
        assert "+    words[:1] = " in asked.details["stdout"]
        assert not (tmp_path / "slugs.pyz").exists()
        requests = len(server.requests)

        assert "Released" in python(tmp_path, BUILD, answer="y\n")
        assert len(server.requests) == requests
    assert not server.violations
    assert not History(state_dir).approvals()
    assert [event.kind for event in History(state_dir).events()].count(
        "approval"
    ) == 1  # it was not asked anew

    # The reviews that blocked, and the gate that refused, sent the work back with their findings.
    assert ["mid-word" in prompt for prompt in tasks(server, "You write the spec")] == [False, True]
    first, second, third = tasks(server, "You build")
    assert '"findings":[]' in first
    assert "There is no evidence of success" in second
    assert "One long word gives an empty slug" in third

    # The kill cost the request that was in flight, and no stage that had finished.
    assert [event.kind for event in History(state_dir).events()].count("recovered") == 1
    assert len(tasks(server, "You try to break")) <= 3
    assert len(tasks(server, "You attack a spec")) == 2
    (root,) = History(state_dir).trace(asked.message_id)
    stages = Counter(span.kind for span in root.children)
    assert stages == Counter(
        write=2, review=2, build=3, attack=2, document=1, check=5, run=3, settings=1, observe=1
    )

    assert python(tmp_path, "slugs.pyz", "--max-length", "5", "Extraordinary day") == "extra\n"
    assert "Ran 4 tests" in python(tmp_path / "work", "-m", "unittest")
    assert files_of(EXAMPLE / "repo") == original


def test_a_bug_fix_and_its_deployment_run_offline(tmp_path):
    assert "Accents are kept" in python(tmp_path, BUILD, "bug_fix", "--offline")
    assert not (tmp_path / "slugs.pyz").exists()
    assert "Released" in python(tmp_path, BUILD, "deploy", "--offline", answer="y\n")
    assert python(tmp_path, "slugs.pyz", "Café au lait") == "cafe-au-lait\n"


def test_file_tools_stay_in_the_copy_and_the_readme_has_the_drawing(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "link").symlink_to(tmp_path)
    paths = ["../out", str(tmp_path / "out"), "link/out", "../work2/out", "in/file"]
    code = f"""
import json, sys
sys.path.insert(0, {str(EXAMPLE)!r})
import loop, team
from bulkheads.agents import ToolError, mermaid

def attempt(tool, *args):
    try:
        return tool(None, *args)
    except ToolError:
        return None

tried = [[attempt(team.Editor.write_file, p, "text"), attempt(team.Editor.read_file, p)] for p in {paths!r}]
print(json.dumps([tried, mermaid(loop.BuildLoop)]))
"""
    tried, drawing = json.loads(python(tmp_path, "-c", code))
    assert tried == [[None, None]] * 4 + [["Written.", "text"]]
    assert [path.name for path in tmp_path.iterdir()] == ["work"]
    assert drawing in (EXAMPLE / "README.md").read_text()
