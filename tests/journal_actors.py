"""The actors that wrote the journals in journals/. Their stored mail, state and steps name these classes."""

from pydantic import BaseModel

from bulkheads import Actor, Child, Reject, Retry, Supervisor, handler


class Books(BaseModel):
    total: int = 0


class Till(Actor):
    state: Books

    @handler
    def add(self, amount: int) -> int:
        if amount < 0:
            raise Reject("no refunds")
        self.state.total += amount
        return self.state.total


class Courier(Actor):
    def __init__(self, era: str):
        self.era = era

    @handler
    def deliver(self) -> tuple[str, int]:
        packed = self.ctx.step("pack", lambda: self.era)
        if self.era == "old":
            raise Retry("nobody is in", after_s=3600)
        self.ctx.record("door", "opened")
        return packed, self.ctx.message.attempt

    @handler
    def tick(self):
        pass


def tree(era):
    return Supervisor("shop", [Child("till", Till), Child("courier", Courier, args={"era": era})])


def fill(node):
    """Leave one of each thing in the journal of `tree("old")`."""
    till, courier = node.ref("till"), node.ref("courier")
    till.call("add", 5, idempotency_key="first")
    till.send("add", -1)
    node.drain()
    courier.every(86_400, "tick")
    parcel = courier.send("deliver")
    till.send("add", 7, delay_s=3600)
    till.send("add", 30, delay_s=7200)
    node.flush()
    return parcel
