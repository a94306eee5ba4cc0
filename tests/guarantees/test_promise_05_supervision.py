"""Promise 5: supervision is OTP's. Real processes do what Erlang/OTP 29 was recorded doing.

The named traces run by default. `make test-full` adds the random ones.
"""

import json
import os
from pathlib import Path

import pytest
from support import TESTS, is_alive, kill, note, notes, sized, until
from support.actors.faults import Stage, puppet

from bulkheads import Actor, Child, ChildError, NodeDown, StartFailed, Supervisor, handler

CASES = [json.loads(line) for line in (TESTS / "support" / "otp_cases.jsonl").read_text().splitlines()]

CASES = sized([case for case in CASES if not case["id"].startswith("random_")], CASES)


class Worker(Actor):
    def __init__(self, folder: str) -> None:
        self.events = Path(folder, "events")
        failures = Path(folder, f"{self.ctx.name}.failures")
        if failures.exists() and (left := int(failures.read_text())):
            failures.write_text(str(left - 1))
            note(self.events, f"start_failed {self.ctx.name} {os.getpid()}")
            raise RuntimeError("told to fail")
        note(self.events, f"start {self.ctx.name} {os.getpid()}")

    def on_stop(self) -> None:
        note(self.events, f"stop {self.ctx.name} {os.getpid()}")

    @handler
    def finish(self) -> None:
        self.ctx.stop()


class Trace:
    def __init__(self, folder):
        self.folder = folder
        self.node = None
        self.pids = {}
        self.events_read = 0

    def build(self, data):
        settings = {key: value for key, value in data.items() if key not in ("type", "children")}
        if data["type"] == "worker":
            return Child(actor=Worker, args={"folder": str(self.folder)}, **settings)
        children = [self.build(child) for child in data["children"]]
        return Supervisor(children=children, period_s=3600, backoff_s=0, **settings)

    def fail_next_starts(self, name, count):
        (self.folder / f"{name}.failures").write_text(str(count))

    def perform(self, step):
        try:
            match step["op"]:
                case "kill":
                    kill(pid := self.pids[step["name"]])
                    until(lambda: not is_alive(pid))  # or it could still answer the drain
                case "exit_normal":
                    self.node.ref(step["name"]).send("finish")
                case "fail_next_starts":
                    self.fail_next_starts(step["name"], step["count"])
                case "shutdown":
                    self.node.stop()
                case "start_child":
                    self.node.start_child(step["supervisor"], self.build(step["spec"]))
                case operation:
                    getattr(self.node, operation)(step["name"])
        except ChildError as error:
            return error.reason
        return "ok"

    def observe(self, result):
        listed = self.settle()
        events = [line.split() for line in notes(self.folder / "events")[self.events_read :]]
        self.events_read += len(events)
        self.pids.update({name: int(pid) for kind, name, pid in events if kind == "start"})
        running = sorted(name for name, pid in self.pids.items() if is_alive(pid))
        assert listed == {name: [self.pids[name]] for name in running}
        return {
            "events": [event[:2] for event in events],
            "result": result,
            "running": running,
            "root_alive": bool(self.node and self.node.alive),
        }

    def settle(self):
        """Wait for quiet, and return the pids that the node lists."""
        if self.node is None:
            return {}
        try:
            self.node.drain()
            return {name: status.pids for name, status in self.node.status().items() if status.pids}
        except NodeDown:
            return {}


def test_supervision_charges_bad_input_to_the_message_and_still_applies_the_strategy(stage):
    children = [puppet("a", stage.folder), puppet("b", stage.folder)]
    stage.add_group("group", children=children, strategy="one_for_all", max_restarts=0)
    message = stage.send("a", ("die",))
    stage.drain()
    assert stage.fates() == [(message, "crashed", 3)]
    assert len(stage.events("started", "b")) == 4
    assert stage.events("escalated") == []


def test_supervision_backs_off_failed_starts_and_counts_them_whatever_the_period(run, tmp_path):
    (tmp_path / "works").touch()
    child = puppet("a", tmp_path, starting=[("unless", "works", "die", "raise")])
    stage = Stage(run(Supervisor("root", [child], max_restarts=4, period_s=0.001, backoff_s=0.1)), tmp_path)
    (tmp_path / "works").unlink()
    kill(stage.pid("a"))
    with pytest.raises(NodeDown, match="the puppet broke"):
        stage.node.wait(60)
    _, *failed_starts = stage.events("crashed")
    assert len(failed_starts) == 4
    assert failed_starts[-1].at - failed_starts[0].at >= 0.3


def test_supervision_brings_added_children_back_with_the_node_but_not_with_their_supervisor(run, tmp_path):
    tree = Supervisor("root", [Supervisor("group")])
    with run(tree) as node:
        Stage(node, tmp_path).add("added", under="group")
    stage = Stage(run(tree), tmp_path)
    assert stage.call("added", ("note", "back")) == "back"
    stage.node.restart("group")
    assert "added" not in stage.node.status()
    stage.kill_supervisor()
    assert "added" not in stage.node.status()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_trace(case, run, tmp_path):
    trace = Trace(tmp_path)
    for name, count in case["fail_at_boot"].items():
        trace.fail_next_starts(name, count)
    try:
        trace.node, result = run(trace.build(case["tree"])), "ok"
    except StartFailed:
        result = "start_failed"
    assert trace.observe(result) == case["boot"]
    for step in case["steps"]:
        assert trace.observe(trace.perform(step)) == step["expect"], step
