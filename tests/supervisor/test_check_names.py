"""`check` warns of each place where a spec names an actor that the tree lacks."""

import pytest

from bulkheads import Actor, Child, InvalidSpec, Router, Sandbox, Supervisor, check
from bulkheads.agents import SimpleAgent, Workflow


def router(to):
    return Child("asker", Router, args={"rules": [{"kind": "a", "to": "worker"}, {"to": to}]})


def observed_by(name):
    return Child("asker", Workflow, args={"stages": [{"name": "a", "to": "worker"}], "observer": name})


def warnings_of(child, caplog):
    others = [Child("worker", Actor), Child("chat", Actor, keyed=True)]
    check(Supervisor("app", [child, *others]))
    return caplog.messages


@pytest.mark.parametrize(
    ("place", "child"),
    [
        ("rule 2", router("wroker")),
        ("sandbox.recipients", Child("asker", Actor, sandbox=Sandbox(recipients=["worker", "wroker"]))),
        ("the stage 'a'", Child("asker", Workflow, args={"stages": [{"name": "a", "to": "wroker"}]})),
        ("observer", observed_by("wroker")),
        ("mcp", Child("asker", SimpleAgent, args={"mcp": [{"server": "wroker"}]})),
        ("budget", Child("asker", SimpleAgent, args={"budget": "wroker"})),
    ],
)
def test_an_unknown_name_is_reported_with_the_nearest(place, child, caplog):
    assert warnings_of(child, caplog) == [
        f"child 'asker': {place} names 'wroker', which is not in the tree, so it must be added at run time. "
        "Did you mean 'worker'?"
    ]


@pytest.mark.parametrize(("to", "why"), [("app", "is a supervisor"), ("worker/ann", "'worker' is not keyed")])
def test_a_listed_name_that_takes_no_mail_is_reported(to, why, caplog):
    [warning] = warnings_of(observed_by(to), caplog)
    assert why in warning


@pytest.mark.parametrize("to", ["worker", "chat/ann", "far@b", "far@b/ann"])
def test_keys_and_other_nodes_are_not_doubted(to, caplog):
    assert warnings_of(observed_by(to), caplog) == []


def test_a_misspelt_key_of_a_stage_is_refused():
    stages = [{"name": "a", "to": "worker", "timout_s": 5}]
    with pytest.raises(InvalidSpec, match=r"child 'asker'.*timout_s.*timeout_s"):
        check(Supervisor("app", [Child("asker", Workflow, args={"stages": stages})]))
