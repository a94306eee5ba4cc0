"""Promise 2: an accepted message ends handled, cancelled or dead-lettered."""

from support.actors.faults import Stage, puppet

from bulkheads import CallFailed


def test_nothing_vanishes_and_every_call_ends(run, tmp_path):
    stage = Stage(run(puppet("a", tmp_path, max_attempts=2)), tmp_path)
    scripts = [[("pid",)], [("reject",)], [("die",)], [("pid",)], [("retry",)]] * 6
    replies = [stage.submit("a", *script) for script in scripts]
    stage.node.cancel(stage.send("a", delay_s=1000))
    replies[10].exception()
    stage.kill_supervisor()
    failed = {reply.message_id for reply in replies if isinstance(reply.exception(), CallFailed)}
    assert all(reply.result() for reply in replies if reply.message_id not in failed)
    assert failed == {letter.id for letter in stage.dead()}
    stats = stage.node.stats()
    assert (stats.accepted, stats.handled, stats.dead, stats.cancelled, stats.queued) == (31, 12, 18, 1, 0)
