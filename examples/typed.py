"""Name a handler by its method, and a type checker knows its payload and its reply: mypy --strict typed.py"""

import asyncio
from collections.abc import Iterator
from typing import assert_type

from pydantic import BaseModel

from bulkheads import Actor, Child, Ref, Reply, Retried, Supervisor, handler, start


class Order(BaseModel):
    item: str
    count: int


class Receipt(BaseModel):
    number: int
    order: Order


class Ledger(BaseModel):
    receipts: list[Receipt] = []


class Shop(Actor):
    state: Ledger

    @handler
    def buy(self, order: Order) -> Receipt:
        self.state.receipts.append(Receipt(number=len(self.state.receipts) + 1, order=order))
        return self.state.receipts[-1]

    @handler
    async def sold(self, item: str) -> int:
        return sum(receipt.order.count for receipt in self.state.receipts if receipt.order.item == item)

    @handler
    def receipts_after(self, number: int) -> Iterator[Receipt]:
        yield from self.state.receipts[number:]

    @handler
    def sales(self) -> int:
        return len(self.state.receipts)


def use(shop: Ref) -> None:
    shop.send(Shop.buy, Order(item="tea", count=2))  # shop.send(Shop.buy, "tea") is a type error
    receipt = assert_type(shop.call(Shop.buy, Order(item="jam", count=1)), Receipt)
    sales = assert_type(shop.submit(Shop.sales, timeout_s=10), Reply[int])
    print(f"receipt {receipt.number} of {sales.result()}")
    assert_type(shop.call(Shop.receipts_after, 0), list[Receipt])
    for each in shop.stream(Shop.receipts_after, 0):
        if not isinstance(each, Retried):
            print(assert_type(each, Receipt).order.item)


async def use_async(shop: Ref) -> None:
    await shop.asend(Shop.buy, Order(item="tea", count=3))
    print(assert_type(await shop.acall(Shop.sold, "tea"), int))


if __name__ == "__main__":
    with start(Supervisor("app", [Child("shop", Shop)])) as node:
        use(node.ref("shop"))
        asyncio.run(use_async(node.ref("shop")))
