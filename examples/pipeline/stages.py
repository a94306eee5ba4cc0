"""Six stages turn a file of orders into a report. The fourth has a bug, on purpose: see README.md."""

import csv
import io
from collections import defaultdict
from decimal import Decimal
from pathlib import Path

from pydantic import BaseModel

from bulkheads import Actor, handler

EUROS_PER = {"EUR": Decimal(1), "GBP": Decimal("1.15"), "USD": Decimal("0.92")}


class Order(BaseModel):
    number: int
    region: str
    amount: Decimal
    currency: str


class Read(Actor):
    @handler
    def run(self, path: str) -> None:
        self.ctx.ref("parse").send("run", Path(path).read_text(encoding="utf-8-sig"))


class Parse(Actor):
    @handler
    def run(self, text: str) -> None:
        orders = [Order.model_validate(row) for row in csv.DictReader(io.StringIO(text))]
        self.ctx.ref("dedupe").send("run", orders)


class Dedupe(Actor):
    @handler
    def run(self, orders: list[Order]) -> None:
        latest = {order.number: order for order in orders}
        self.ctx.ref("convert").send("run", list(latest.values()))


class Convert(Actor):
    @handler
    def run(self, orders: list[Order]) -> None:
        for order in orders:
            order.amount *= EUROS_PER[order.currency]  # the bug: one till writes "usd"
            order.currency = "EUR"
        self.ctx.ref("total").send("run", orders)


class Total(Actor):
    @handler
    def run(self, orders: list[Order]) -> None:
        totals: defaultdict[str, Decimal] = defaultdict(Decimal)
        for order in orders:
            totals[order.region] += order.amount
        self.ctx.ref("report").send("run", dict(totals))


class Report(Actor):
    @handler
    def run(self, totals: dict[str, Decimal]) -> None:
        lines = [f"{region}: {total:.2f} EUR\n" for region, total in sorted(totals.items())]
        Path("report.txt").write_text("".join(lines), encoding="utf-8")
