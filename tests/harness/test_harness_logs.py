"""Under the harness, a log record says whose it is, as in a real node."""

import logging

from bulkheads import Actor, Child, handler

log = logging.getLogger("talker")


class Talker(Actor):
    def __init__(self) -> None:
        log.warning("starting")

    @handler
    def talk(self) -> tuple[str, str]:
        log.warning("handling")
        return self.ctx.message.trace_id, self.ctx.message.id


def test_records_name_the_actor_and_the_message(harness, caplog):
    trace_id, message_id = harness(Child("ann", Talker)).ref("ann").call("talk")
    log.warning("outside")
    starting, handling, outside = (record for record in caplog.records if record.name == "talker")
    assert (starting.actor, starting.trace_id, starting.message_id) == ("ann", None, None)
    assert (handling.actor, handling.trace_id, handling.message_id) == ("ann", trace_id, message_id)
    assert not hasattr(outside, "actor")
