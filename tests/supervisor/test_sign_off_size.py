"""A result that is too large for an approval is shown in part, and goes on whole."""

import pytest

from bulkheads import Child
from bulkheads.agents import SignOff, Workflow


class Flow(Workflow):
    stages = (SignOff("ship"),)


@pytest.mark.parametrize("character", ["x", "\N{ROCKET}"])
def test_a_large_result_can_be_signed_off(harness, character):
    h = harness(Child("flow", Flow))
    reply = h.ref("flow").submit("run", result := character * 2**20)
    h.drain()
    [approval] = h.approvals()
    assert approval.details["note"].startswith("Only the beginning is shown.")
    assert approval.details["beginning"] == character * (2**17 - 3) + "..."
    h.approve(approval.id)
    assert h.result(reply.message_id) == result
