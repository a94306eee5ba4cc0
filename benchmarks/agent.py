"""What an agent's process costs once it has worked: the real SDK, over HTTP, against a scripted model."""

from __future__ import annotations

import gc
import os
from typing import Any

import psutil
from pydantic import BaseModel
from work import Figures, Setup, expect

from bulkheads import Child, Supervisor, handler, start
from bulkheads.agents import Agent, Budget, tool

TASKS = 20
_LIMITS = {"max_spend_usd": 100}


class Report(BaseModel):
    path: str


class Analysis(BaseModel):
    score: int


class Analyst(Agent):
    system = "You review quarterly reports."

    @tool
    def read_file(self, path: str) -> str:
        return "Revenue rose. " * 1000

    @handler
    def analyze(self, task: Report) -> Analysis:
        return self.ask(task, output=Analysis)

    @handler
    def collect(self) -> int:
        """A full collection comes sooner or later, and it copies each shared page that it writes to."""
        gc.collect()
        return os.getpid()


def memory(
    setup: Setup, budget: bool = False, failures: bool = False, added: bool = False, **options: Any
) -> Figures:
    """Each task takes three turns: a tool call, an invalid result, and a valid one."""
    from bulkheads.agents.testing import ModelServer, broken, fail, refuse, say, use

    script = [fail(529), broken("dropped"), refuse()] if failures else []
    script += [use("read_file", path="q3.txt"), say("Three."), say({"score": 3})] * TASKS
    children = [Child("budget", Budget, args=_LIMITS)] if budget else []
    child = Child("analyst", Analyst, **options)
    tree = Supervisor("root", children if added else [*children, child])
    with (
        ModelServer(script) as server,
        server.sealed(),
        start(tree, state_dir=setup.scratch / "state") as node,
    ):
        if added:
            node.start_child("root", child)
        analyst = node.ref("analyst")
        pids = list(node.status()["analyst"].pids)
        for number in range(TASKS):
            expect("result", analyst.call(Analyst.analyze, Report(path=f"{number}.txt")), Analysis(score=3))
        expect("requests", len(server.requests), len(script))
        expect("broken rules", server.violations, [])
        if budget:
            counted = node.ref("budget").call("report")["requests"]
            expect("the budget was asked", counted >= len(server.finished), True)
        expect("the process that did the work", [analyst.call("collect")], pids)
        return {"mb": psutil.Process(pids[0]).memory_full_info().uss / 1e6}
