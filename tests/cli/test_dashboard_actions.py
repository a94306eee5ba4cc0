"""What the dashboard's actions refuse, and what they carry on past."""

import pytest
from support import until
from support.dashboard import dashboard, tree

import bulkheads
from bulkheads.cli.dashboard.actions import ACTIONS


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with bulkheads.start(tree(), state_dir=tmp_path_factory.mktemp("actions"), idempotency_s=0.1) as node:
        yield node


@pytest.fixture(scope="module")
def web(node):
    with dashboard(node.state_dir) as web:
        yield web


def bury(node, **options):
    message_id = node.ref("worker").send("reject", "no", **options)
    with pytest.raises(bulkheads.CallFailed):
        node.result(message_id)
    return message_id


def test_a_misspelt_key_is_refused_and_nothing_is_done(web, node):
    message_id = bury(node)
    before = node.history.dead_letter(message_id)
    error = web.post("retry", 400, id=message_id, paylod='"mended"')["error"]
    assert "'paylod'" in error and "Did you mean 'payload'?" in error
    node.drain()
    assert node.history.dead_letter(message_id) == before
    for name in ACTIONS:
        assert "'colour'" in web.post(name, 400, colour="red")["error"]


def test_one_letter_that_cannot_be_retried_does_not_hold_up_the_page(web, node):
    node.purge_dead_letters(letter.id for letter in node.dead_letters())
    _, other = bury(node, idempotency_key="k"), bury(node)
    node.pause("worker")
    died_at = node.history.dead_letter(other).dead_at
    # Once its key is forgotten, a new message can take it.
    worker = node.ref("worker")
    until(lambda: worker.send("reject", "no", idempotency_key="k") and node.status()["worker"].queued)
    error = web.post("retry-matching", 409, through=node.history.dead_letter(other).position)["error"]
    assert error.startswith("Queued 1 message again. 1 could not be retried. A new message with the key")
    node.resume("worker")
    until(lambda: any(letter.id == other and letter.dead_at > died_at for letter in node.dead_letters()))
