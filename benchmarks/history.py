"""Searching and erasing in a journal of a million messages, and a turn's cost in a long conversation."""

from __future__ import annotations

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from bulkheads import Actor, Child, Node, Supervisor, handler, start
from bulkheads.agents import Agent, Conversation
from bulkheads.agents.testing import ModelServer, say

TURNS = 2000
SAMPLE = 200


class Orders(Actor):
    @handler
    def take(self, order: dict[str, Any]) -> None:
        pass


class Chat(Agent):
    state: Conversation
    max_context_tokens = 8000

    @handler
    def say(self, text: str) -> str:
        return self.ask(text)


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def search_and_erase(node: Node, count: int) -> None:
    orders = node.ref("orders")
    for number in range(count):
        orders.send("take", {"order": f"ZX-{number:07}", "note": "x" * 70})
    node.drain()
    size_mb = node.stats().journal_bytes / 2**20
    for name, word in {"A word in every message": "zx-", "A word in the oldest alone": "zx-0000000"}.items():
        took_s = seconds(lambda: list(itertools.islice(node.history.search(word), 20)))  # noqa: B023
        print(f"| {name}, first page of {count:,} | {took_s:.2f} s |")
    print(f"| Counting those that were handled | {seconds(lambda: node.count(state='handled')):.2f} s |")
    node.ref("users", "alice").call("take", {})
    took_s = seconds(lambda: node.erase("users", "alice"))
    print(f"| Erasing a key from those {size_mb:,.0f} MB | {took_s:.2f} s |")


def long_conversation(node: Node) -> None:
    chat, supervisor = node.ref("chat"), psutil.Process(node.pid)
    samples = []
    for first in range(0, TURNS, SAMPLE):
        written = supervisor.io_counters().write_chars
        texts = (f"Message {number}. " + "More detail. " * 40 for number in range(first, first + SAMPLE))
        took_s = statistics.median(seconds(lambda: chat.call("say", text)) for text in texts)  # noqa: B023
        samples.append((took_s, supervisor.io_counters().write_chars - written))
    (early_s, early_bytes), (late_s, late_bytes) = samples[1], samples[-1]
    print(f"| A turn near number {TURNS:,}, against one near {SAMPLE * 3 // 2} | ", end="")
    print(f"{late_s / early_s:.2f} times the time, {late_bytes / early_bytes:.2f} times the bytes written |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=1_000_000)
    parser.add_argument("--dir", type=Path, default=Path("/var/tmp"), help="where journals go")
    options = parser.parse_args()
    print("| Work | Took |", "|---|--:|", sep="\n")
    with tempfile.TemporaryDirectory(prefix="bench-", dir=options.dir) as folder:
        children = [Child("orders", Orders), Child("users", Orders, keyed=True)]
        with start(Supervisor("app", children), state_dir=Path(folder, "orders")) as node:
            search_and_erase(node, options.messages)
        server, tree = ModelServer(say("Noted."), max_records=1), Supervisor("app", [Child("chat", Chat)])
        with server, server.sealed(), start(tree, state_dir=Path(folder, "chat")) as node:
            long_conversation(node)


if __name__ == "__main__":
    main()
