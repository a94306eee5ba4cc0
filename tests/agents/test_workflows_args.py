"""A stage's `args` are checked with the rest of its workflow, and not at its first run."""

import pytest
from support.actors.workflows import Held, flow

from bulkheads import Child, InvalidSpec, StartFailed
from bulkheads.agents import Parallel, SimpleAgent, Stage, Workflow, mermaid


def test_a_misspelt_argument_fails_the_start(harness):
    stages = [{"name": "hold", "actor": "support.actors.workflows:Held", "args": {"lable": "x"}}]
    with pytest.raises(StartFailed, match=r"stage 'hold'.* no argument 'lable'. Did you mean 'label'"):
        harness(Child("flow", Workflow, args={"stages": stages}))


@pytest.mark.parametrize(
    ("to", "why"),
    [
        (Held, "needs the argument 'label'"),
        (Child("x", SimpleAgent, args={"sytem": "Be brief."}), "Did you mean 'system'"),
        (Child("x", Workflow, args={"stages": [Stage("inner", Held)]}), "stage 'inner'.* needs the argument"),
    ],
)
def test_in_tracks_agents_and_nested_workflows(to, why):
    with pytest.raises(InvalidSpec, match=why):
        mermaid(flow(Parallel("both", {"only": [Stage("x", to)]})))
