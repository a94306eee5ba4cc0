"""Actors for the tests of several nodes."""

import os

from pydantic import BaseModel

from bulkheads import Actor, Child, Down, Park, Reject, Result, handler
from support import note, wait_for_file


class Heard(BaseModel):
    items: list = []


class Holder(Actor):
    def __init__(self, label: str = "", log: str = ""):
        self.label, self.log = label, log

    @handler
    def hold(self, gate: str) -> str:
        note(self.log, f"{self.label} {self.ctx.message.id}")
        wait_for_file(gate)
        return self.label


class Echo(Holder):
    """Keeps what it hears in its state, which is committed with each message."""

    state: Heard

    @handler
    def keep(self, item) -> None:
        self.state.items.append(item)

    @handler
    def heard(self) -> list:
        return self.state.items

    @handler
    def echo(self, item):
        return item

    @handler
    def about(self) -> dict:
        message = self.ctx.message
        return vars(message) | {"label": self.label, "traceparent": message.traceparent}

    @handler
    def double(self, number: int) -> int:
        return 2 * number

    @handler
    def refuse(self) -> None:
        raise Reject("not today")

    @handler
    def die(self) -> None:
        os._exit(3)

    @handler
    def hold_here(self, order: tuple[str, str]) -> str:
        return self.hold(order[1]) if order[0] == self.label else self.label

    @handler
    def charge(self, signal: str) -> None:
        self.ctx.step("charge", lambda: note(self.log, "charged"))
        note(self.log, "tried")
        if not os.path.exists(signal):
            raise Park(until="paid")

    @handler
    def ask(self, request: tuple[str, str, object]):
        return self.ctx.ref(request[0]).call(*request[1:])

    @handler
    def pass_on(self, to: str) -> None:
        self.ctx.forward(to, "about", None)

    @handler
    def count(self, up_to: int) -> str:
        for number in range(up_to):
            self.ctx.emit(number)
        return "done"

    @handler
    def watch(self, name: str) -> None:
        self.ctx.watch(name)

    @handler
    def down(self, down: Down) -> None:
        self.state.items.append([down.name, down.reason])

    @handler
    def result(self, result: Result) -> None:
        self.state.items.append([result.correlation_id, result.value, result.reason])


def echo(name="echo", label="", log="", **settings):
    return Child(name, Echo, args={"label": label, "log": str(log)}, **settings)


class Tally(BaseModel):
    next: dict[str, int] = {}
    wrong: list[str] = []
    results: int = 0
    total: int = 0


class Sink(Actor):
    """Expects each sender's numbers one by one, so a loss, a repeat or a swap is noted."""

    state: Tally

    @handler
    def take(self, number: int) -> None:
        sender = self.ctx.message.sender
        if number != (expected := self.state.next.get(sender, 0)) and len(self.state.wrong) < 20:
            self.state.wrong.append(f"{number} from {sender}, not {expected}")
        self.state.next[sender] = number + 1

    @handler
    def result(self, result: Result) -> None:
        self.state.results += 1
        self.state.total += result.value or 0

    @handler
    def tally(self) -> Tally:
        return self.state


class Source(Actor):
    @handler
    def burst(self, order: tuple[list[str], int, int]) -> None:
        nodes, first, count = order
        for number in range(first, first + count):
            for node in nodes:
                self.ctx.ref(f"sink@{node}").send("take", number)
            if number % 20 == 0:
                self.ctx.ref("worker").send("double", number, reply_to="sink")
