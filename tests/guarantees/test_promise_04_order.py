"""Promise 4: messages from one sender to one actor are handled in the order sent."""

from support.actors.faults import Keeper


def test_order_holds_across_crashes_and_retries_of_sender_and_recipient(stage):
    stage.add("sink", Keeper, retry_backoff_s=0.01)
    stage.add("a", retry_backoff_s=0.01)
    trouble = {3: [("first", 1, "die")], 17: [("first", 2, "retry")], 29: [("first", 1, "die", "raise")]}
    for number in range(200):
        onward = ("send", "sink", ("keep", number), *trouble.get(number % 70, []))
        stage.send("a", onward, *trouble.get(number % 50, []))
    stage.drain()
    assert stage.call("sink", ("kept",)) == list(range(200))


def test_order_holds_between_sends_and_calls_of_one_handle(stage):
    stage.add("a", Keeper)
    for number in range(0, 300, 3):
        stage.send("a", ("keep", number))
        stage.submit("a", ("keep", number + 1))
        assert stage.call("a", ("keep", number + 2)) == number + 3
