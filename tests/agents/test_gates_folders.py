"""A gate works where its stage did, and under its stage's sandbox."""

import sys

import pytest
from support.machine import can_confine

from bulkheads import Actor, CallFailed, Child, Sandbox, handler
from bulkheads.agents import Gate, Stage, Work, Workflow

WRITER, ECHO = f"{__name__}:Writer", Child("echo", "support.actors.workflows:Echo")
SPY = """
import os, pathlib, socket, sys
def works(act):
    try:
        return bool(act())
    except PermissionError:
        return False
seen = [
    works(pathlib.Path(sys.argv[1]).read_text),
    works(lambda: socket.socket(socket.AF_UNIX)),
    "GATE_SECRET" in os.environ,
]
sys.exit(f"could: {seen}")
"""


class Writer(Actor):
    def __init__(self, folder: str = ""):
        self.folder = folder

    @handler
    def run(self, work: Work[str]) -> dict:
        path = self.ctx.workspace / self.folder / "main.py"
        path.write_text(path.read_text().replace("1", "0") if work.findings else work.input)
        return {"evidence": {"exit_code": 0, "files": ["main.py"]}, "round": 2 if work.findings else 1}


def team(*stages):
    return Child("team", "bulkheads.agents:Workflow", args={"stages": list(stages)})


GATE = Gate("gate", command=[sys.executable, "main.py"], files=["main.py"], back_to="build")


class ByClass(Workflow):
    stages = (Stage("build", Writer), GATE)


class ByChild(Workflow):
    stages = (Stage("build", Child("author", Writer)), GATE)


class ByName(Workflow):
    stages = (Stage("build", "writer"), GATE)


class Inner(Workflow):
    stages = (Stage("build", Writer),)


class Nested(Workflow):
    stages = (Stage("inner", Inner), Gate("gate", command=GATE.command))


@pytest.mark.parametrize("flow", [ByClass, ByChild, ByName])
def test_a_gate_with_no_cwd_checks_the_workspace_of_its_stage_in_every_round(harness, flow):
    node = harness(Child("writer", Writer), Child("team", flow))
    assert node.ref("team").call("run", "raise SystemExit(1)")["round"] == 2


def test_it_finds_that_of_a_nested_workflows_stage(harness):
    assert harness(Nested).ref("nested").call("run", "pass")["round"] == 1


def test_if_the_stage_put_nothing_there_it_checks_the_working_directory(harness, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here.txt").write_text("text")
    flow = harness(team(Stage("claim", ECHO), Gate("gate", files=[]))).ref("team")
    assert flow.call("run", {"evidence": {"files": ["here.txt"]}})


@can_confine
@pytest.mark.parametrize("stage", ["own", "listed", "earlier", "nested", "none"])
def test_a_gate_runs_what_a_sandboxed_stage_wrote_under_that_sandbox(run, tmp_path, monkeypatch, stage):
    monkeypatch.setenv("GATE_SECRET", "1")
    (secret := tmp_path / "secret").write_text("text")
    (out := tmp_path / "out").mkdir()
    is_in_workspace = stage in ("own", "listed")
    sandbox = None if stage == "none" else Sandbox(write=[out])
    writer = Child("writer", WRITER, args={"folder": "" if is_in_workspace else str(out)}, sandbox=sandbox)
    stages = [Stage("build", "writer" if stage == "listed" else writer)]
    if stage == "earlier":
        stages.append(Stage("polish", ECHO))
    elif stage == "nested":
        stages = [Stage("inner", team(*stages))]
    gate = Gate(
        "gate", command=[sys.executable, "main.py", str(secret)], cwd=None if is_in_workspace else out
    )
    node = run(*[writer] * (stage == "listed"), team(*stages, gate))
    with pytest.raises(CallFailed, match=rf"could: \[{', '.join([str(stage == 'none')] * 3)}\]"):
        node.ref("team").call("run", SPY)


@can_confine
def test_a_command_that_the_sandbox_cannot_start_is_the_fault_of_the_gate(run):
    writer = Child("writer", WRITER, sandbox=Sandbox())
    node = run(team(Stage("build", writer), Gate("gate", command=["no-such-program"], back_to="build")))
    with pytest.raises(CallFailed, match=r"cannot_run.*no-such-program"):
        node.ref("team").call("run", "pass")
