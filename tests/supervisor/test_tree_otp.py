"""The tree does what Erlang/OTP 29 was recorded doing."""

import json
from typing import Any

import pytest
from support import TESTS
from support.tree import Rig, worker

from bulkheads.protocols.specs import Spec, Supervisor
from bulkheads.supervisor.tree import Booted, Exit

CASES = [json.loads(line) for line in (TESTS / "support" / "otp_cases.jsonl").read_text().splitlines()]


def build(data: dict[str, Any], backoff_s: float) -> Spec:
    settings = {key: value for key, value in data.items() if key not in ("type", "children")}
    if data["type"] == "worker":
        return worker(**settings)
    children = [build(child, backoff_s) for child in data["children"]]
    return Supervisor(children=children, period_s=3600, backoff_s=backoff_s, **settings)


def perform(rig: Rig, step: dict[str, Any]) -> str:
    match step["op"]:
        case "kill":
            rig.end(step["name"], Exit.CRASHED)
        case "exit_normal":
            rig.end(step["name"], Exit.NORMAL)
        case "fail_next_starts":
            rig.failing[step["name"]] = step["count"]
        case "shutdown":
            rig.shutdown()
        case "start_child":
            return rig.do("start_child", step["supervisor"], build(step["spec"], 0))
        case operation:
            return rig.do(operation, step["name"])
    return "ok"


def observe(rig: Rig, result: str) -> dict[str, Any]:
    rig.settle(timers=True)
    assert not rig.tree.busy
    events, rig.events = rig.events, []
    return {
        "events": [event.split() for event in events],
        "result": result,
        "running": sorted(rig.live.values()),
        "root_alive": rig.ended is None,
    }


@pytest.mark.parametrize("backoff_s", [0, 0.1])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_trace(case: dict[str, Any], backoff_s: float) -> None:
    rig = Rig(build(case["tree"], backoff_s))
    rig.failing.update(case["fail_at_boot"])
    rig.boot()
    assert observe(rig, "ok" if rig.seen(Booted) else "start_failed") == case["boot"]
    for step in case["steps"]:
        assert observe(rig, perform(rig, step)) == step["expect"], step
